import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt
from pydantic_settings import NoDecode

from fnplane_agent.gpus import CPU
from fnplane_core.service import ServiceSettings
from fnplane_core.wire import Duration
from fnplane_relay.worker import Function


def _counts(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    pairs = [re.fullmatch(r"([A-Z0-9_-]{1,22})=([1-9]\d{0,3})", part.strip().upper()) for part in given.split(",")]
    counts = {pair[1]: int(pair[2]) for pair in pairs if pair and pair[1] != CPU}
    if len(counts) != len(pairs):
        raise ValueError("--fake-gpus takes GPU names and counts, such as H100=8 or H100=4,L40S=2")
    return counts


def _listed(given: Any) -> Any:
    return given.split(",") if isinstance(given, str) else given


class MachineSettings(ServiceSettings):
    """How an agent treats the machine that it runs on."""

    fake_gpus: Annotated[dict[str, int] | None, NoDecode, BeforeValidator(_counts)] = None
    gpus: Annotated[frozenset[NonNegativeInt] | None, NoDecode, BeforeValidator(_listed)] = None
    keep_instances: bool = False
    unhealthy_timeout: Duration = timedelta(minutes=30)
    max_result_bytes: PositiveInt = Function.max_result_bytes
