import re
from datetime import timedelta
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt
from pydantic_settings import NoDecode

from fnplane_agent.gpus import CPU
from fnplane_core.artifacts import IDLE_TIMEOUT, MAX_BYTES, IdleTimeout
from fnplane_core.clients.agent_link import Willingness
from fnplane_core.cluster_options import Maintenance, Volumes
from fnplane_core.outbound import AllowedHosts, Outbound
from fnplane_core.service import ServiceSettings
from fnplane_core.settings import Settings, at_commas
from fnplane_core.wire import Duration
from fnplane_relay.worker import Function

_WILLINGNESS = {
    Maintenance.NONE: Willingness.READY,
    Maintenance.CORDON: Willingness.CORDON,
    Maintenance.DRAIN: Willingness.CORDON_AND_DRAIN,
}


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


class WorkerSettings(Settings):
    unhealthy_timeout: Duration = timedelta(minutes=30)
    progress_timeout: Duration = timedelta(minutes=5)
    max_result_bytes: PositiveInt = Function.max_result_bytes
    max_model_bytes: PositiveInt = MAX_BYTES
    allowed_hosts: AllowedHosts = ()

    @property
    def outbound(self) -> Outbound:
        return Outbound(self.allowed_hosts, " for the cluster's agent, or agentConfig.allowedHosts in an NVCFBackend")


class AgentSettings(WorkerSettings, ServiceSettings):
    """What holds for an agent of any runtime."""

    cluster_name: str = ""
    cluster_account: str = ""
    """These two only label its metrics."""
    maintenance: Maintenance = Maintenance.NONE
    volumes: Volumes = Field(default_factory=list)

    @property
    def willingness(self) -> Willingness:
        return _WILLINGNESS[self.maintenance]


class MachineSettings(AgentSettings):
    """How an agent treats the machine that it runs on."""

    fake_gpus: Annotated[dict[str, int] | None, NoDecode, BeforeValidator(_counts)] = None
    gpus: Annotated[frozenset[NonNegativeInt] | None, NoDecode, BeforeValidator(_listed)] = None
    keep_instances: bool = False
    denied_networks: Annotated[tuple[IPv4Network | IPv6Network, ...], NoDecode, BeforeValidator(at_commas)] = ()
    """What containers may not reach, besides their host and link-local addresses."""
    model_idle_timeout: IdleTimeout = IDLE_TIMEOUT
