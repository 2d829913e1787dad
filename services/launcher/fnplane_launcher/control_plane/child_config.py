"""What a supervisor tells the `invocation` replicas and the agent that it runs as child processes."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.services import CORE_SERVICES
from fnplane_core.bus import Bus
from fnplane_core.clients.transports import unix_transport
from fnplane_core.service import Wiring
from fnplane_core.settings import Settings
from fnplane_core.telemetry import TelemetrySettings
from fnplane_launcher.backends import Backends, BackendSettings
from fnplane_launcher.network import ListenSettings
from fnplane_launcher.processes.ports import SharedPort

if TYPE_CHECKING:
    from fnplane_agent.settings import HostAgentSettings

S = TypeVar("S", bound=Settings)

# The names of the apps that private sockets serve beside the services: two in the supervisor, and one in a replica.
GATEWAY, SUMMED_METRICS, OWN_METRICS = "gateway", "summed-metrics", "own-metrics"


class ChildSettings(ListenSettings, BackendSettings, TelemetrySettings):
    """The settings that a child takes from its supervisor."""


def narrowed(settings: Settings, kind: type[S]) -> S:
    """Return the part of `settings` that `kind` declares. It can be pickled, as it has no cached TLS contexts."""
    return cast(S, kind.model_construct(**{name: getattr(settings, name) for name in kind.model_fields}))


@dataclass(frozen=True)
class Environment:
    """How a child reaches the backends and the other services."""

    settings: ChildSettings
    supervisor: str
    """The path of the supervisor's private socket."""
    peers: Mapping[str, str] | None = None
    """The URLs of the other services, or None if the supervisor runs them, as under `fnplane up`."""
    data_dir: Path | None = None
    connect_bus: Callable[[], Bus] | None = None
    """Connects to a bus that the settings do not describe, because `fnplane up` runs it."""

    @asynccontextmanager
    async def wiring(self) -> AsyncIterator[Wiring]:
        """Yield the backends and the HTTP client for a child's service."""
        in_supervisor = dict.fromkeys(CORE_SERVICES, unix_transport(self.supervisor))
        async with (
            self.settings.http_client(self.peers or in_supervisor) as http,
            Backends(self.settings, "invocation" if self.peers else "up", self.data_dir) as backends,
        ):
            if self.connect_bus:
                backends.use_bus(self.connect_bus())
            yield backends.wiring(http)


@dataclass(frozen=True)
class ReplicaConfig:
    """The configuration of an `invocation` replica."""

    environment: Environment
    port: SharedPort
    grpc_port: SharedPort
    overrides: Mapping[str, Any]
    """The service's settings that do not come from the environment variables."""
    queue_seconds: float = 0
    lame_duck: int = 0


@dataclass(frozen=True)
class LocalAgent:
    """What is needed to start the agent of `fnplane up`."""

    settings: "HostAgentSettings"
    cluster_key: str = field(repr=False)
    data_dir: Path
    runtimes: set[RuntimeKind]
    disks: list[Path]


@dataclass(frozen=True)
class AgentConfig:
    """The configuration of the agent's process."""

    environment: Environment
    agent: LocalAgent
    bus_listener: int | None
    """The descriptor of the socket on which to serve the embedded bus, or None if the bus is NATS."""
