"""The settings of the agent."""

import re
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt
from pydantic_settings import NoDecode

from fnplane_agent.gpus import CPU
from fnplane_agent.worker_settings import WorkerSettings
from fnplane_contracts.agents import MaintenanceMode
from fnplane_contracts.artifacts import IDLE_TIMEOUT
from fnplane_contracts.cluster_options import Maintenance, Volumes
from fnplane_contracts.workloads import Timeout
from fnplane_core.service import ServiceSettings
from fnplane_core.settings import split_commas

_MAINTENANCE_MODES = {
    Maintenance.NONE: MaintenanceMode.READY,
    Maintenance.CORDON: MaintenanceMode.CORDON,
    Maintenance.DRAIN: MaintenanceMode.CORDON_AND_DRAIN,
}


def _parse_gpu_counts(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [re.fullmatch(r"([A-Z0-9_-]{1,22})=([1-9]\d{0,3})", part.strip().upper()) for part in value.split(",")]
    counts = {pair[1]: int(pair[2]) for pair in pairs if pair and pair[1] != CPU}
    if len(counts) != len(pairs):
        raise ValueError("--fake-gpus takes GPU names and counts, such as H100=8 or H100=4,L40S=2")
    return counts


def _split_commas(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


class AgentSettings(WorkerSettings, ServiceSettings):
    """The settings that an agent has on every runtime."""

    cluster_name: str = ""
    """The cluster's name. It is used only as a label of the agent's metrics."""
    cluster_account: str = ""
    """The account that owns the cluster. It is used only as a label of the agent's metrics."""
    maintenance: Maintenance = Maintenance.NONE
    """The maintenance mode. With `cordon`, the cluster takes no new instances. `drain` also removes existing ones."""
    volumes: Volumes = Field(default_factory=list)
    """The named volumes that instances may mount, as JSON."""

    @property
    def maintenance_mode(self) -> MaintenanceMode:
        """The `maintenance` setting, converted to the value that the agent's heartbeats report to the control plane."""
        return _MAINTENANCE_MODES[self.maintenance]


class HostAgentSettings(AgentSettings):
    """The settings of an agent that runs instances on its own host."""

    fake_gpus: Annotated[dict[str, int] | None, NoDecode, BeforeValidator(_parse_gpu_counts)] = None
    """Simulated GPUs to offer in place of real ones, such as `H100=8` or `H100=4,L40S=2`."""
    gpus: Annotated[frozenset[NonNegativeInt] | None, NoDecode, BeforeValidator(_split_commas)] = None
    """The indexes of the GPUs to use, such as `0,1`. The default is all the GPUs that NVML finds."""
    keep_instances: bool = False
    """Whether functions keep running when the agent exits, so that it can resume them after restarting."""
    denied_networks: Annotated[tuple[IPv4Network | IPv6Network, ...], NoDecode, BeforeValidator(split_commas)] = ()
    """Extra comma-separated networks that containers may not reach.

    Link-local addresses and the host's own are blocked unless explicitly allowed.
    """
    bundle_cache_dir: Path | None = None
    """A directory for this agent's cache of bundles and Python environments. The default is in its data directory."""
    model_idle_timeout: Timeout = IDLE_TIMEOUT
    """How long a model, resource, bundle or Python environment may go unused before the host evicts it."""
