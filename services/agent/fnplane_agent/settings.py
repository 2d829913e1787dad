"""The settings of the agent and of the workers that it runs."""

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
    """The settings of a worker, whether it runs inside the agent or as a pod's sidecar."""

    unhealthy_timeout: Duration = timedelta(minutes=30)
    """How long an instance that was once healthy may fail its health check before it is ended."""
    progress_timeout: Duration = timedelta(minutes=5)
    """How long `lastUpdatedAt` in a task's progress file may stay unchanged before the task fails."""
    max_result_bytes: PositiveInt = Function.max_result_bytes
    """The maximum size in bytes of a `pexec` or `exec` result with its files. A larger result gets a 502.

    A result above 5 MiB is held on disk.
    """
    max_model_bytes: PositiveInt = MAX_BYTES
    """The maximum size in bytes of one model or resource."""
    allowed_hosts: AllowedHosts = ()
    """The private hosts, `host:port` pairs and networks, separated by commas, that tenants may reach.

    This applies to the addresses that tenants supply, such as telemetry endpoints, and to containers' own traffic.
    """

    @property
    def outbound(self) -> Outbound:
        """The egress policy for addresses that tenants supply."""
        return Outbound(self.allowed_hosts, " for the cluster's agent, or agentConfig.allowedHosts in an NVCFBackend")


class AgentSettings(WorkerSettings, ServiceSettings):
    """The settings that an agent has on every runtime."""

    cluster_name: str = ""
    """The cluster's name. It is used only as a label of the agent's metrics."""
    cluster_account: str = ""
    """The account that owns the cluster. It is used only as a label of the agent's metrics."""
    maintenance: Maintenance = Maintenance.NONE
    """The maintenance mode. `cordon` takes no new instances, and `drain` also gives up the existing ones."""
    volumes: Volumes = Field(default_factory=list)
    """The named volumes that instances may mount, as JSON."""

    @property
    def willingness(self) -> Willingness:
        """The `maintenance` setting as the status that heartbeats report."""
        return _WILLINGNESS[self.maintenance]


class MachineSettings(AgentSettings):
    """The settings of an agent that runs instances on its own host."""

    fake_gpus: Annotated[dict[str, int] | None, NoDecode, BeforeValidator(_counts)] = None
    """Simulated GPUs to offer in place of real ones, such as `H100=8` or `H100=4,L40S=2`."""
    gpus: Annotated[frozenset[NonNegativeInt] | None, NoDecode, BeforeValidator(_listed)] = None
    """The indexes of the GPUs to use, such as `0,1`. The default is all the GPUs that NVML finds."""
    keep_instances: bool = False
    """Whether to leave functions running when the agent exits, for the next agent to adopt."""
    denied_networks: Annotated[tuple[IPv4Network | IPv6Network, ...], NoDecode, BeforeValidator(at_commas)] = ()
    """The networks, separated by commas, that containers may not reach.

    Their host and link-local addresses are blocked in any case.
    """
    model_idle_timeout: IdleTimeout = IDLE_TIMEOUT
    """How long a model or resource may go unused before it is evicted from the host's cache."""
