"""How what runs on a cluster reaches the plane. It only ever dials out."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn
from uuid import UUID

import httpx

from fnplane.network import ClientSettings, Origins
from fnplane_core.bus import Bus, logins
from fnplane_core.bus.nats import NatsBus
from fnplane_core.clients.agent_link import AgentLink, Assignment, Purpose
from fnplane_core.clients.credentials import Credential, Renewing
from fnplane_core.clients.server_clock import ServerClock
from fnplane_core.errors import Unavailable
from fnplane_core.service.telemetry import TelemetrySettings


class DialingSettings(ClientSettings, TelemetrySettings):
    server: Origins
    ess_server: Origins | None = None
    tasks_server: Origins | None = None
    reval_server: Origins | None = None
    """Where those services are, if not behind the same address as `icms`."""
    bus: str | None = None

    @cached_property
    def plane_clock(self) -> ServerClock:
        """Follows the responses that `plane_client` gets."""
        return ServerClock()

    def plane_client(self) -> httpx.AsyncClient:
        apart = {"ess": self.ess_server, "tasks": self.tasks_server, "reval": self.reval_server}
        peers = {name: origins or self.server for name, origins in apart.items()}
        self.require_private("--server", self.server)
        for name, origins in peers.items():
            self.require_private(f"FNPLANE_{name.upper()}_SERVER", origins)
        http = self.http_client({"icms": self.server, "apikeys": self.server} | peers)
        http.event_hooks["response"].append(self.plane_clock.observe)
        return http

    @asynccontextmanager
    async def connection(self, url: str, role: str, credential: Credential) -> AsyncIterator[Bus]:
        async def token() -> str:
            return role + await credential()

        self.require_private("The plane's bus", url)
        tls = self.trust if url.startswith("tls:") else None
        bus = NatsBus(url, name=f"fnplane-{role.rstrip(':')}", token=token, tls=tls)
        try:
            yield bus
        finally:
            await bus.close()

    def worker_bus(
        self, url: str, link: AgentLink, cluster_id: UUID
    ) -> Callable[[Assignment], AbstractAsyncContextManager[Bus]]:
        def connect(assignment: Assignment) -> AbstractAsyncContextManager[Bus]:
            token = Renewing(
                partial(link.assertion, cluster_id, assignment.instance_id, Purpose.BUS), self.plane_clock.now
            )
            return self.connection(url, logins.WORKER, token)

        return connect


def projected(file: Path) -> Credential:
    """A token that the kubelet keeps fresh."""

    async def read() -> str:
        try:
            return file.read_text(encoding="ascii").strip()
        except OSError as error:
            raise Unavailable(f"The token in {file} cannot be read: {error.strerror}.") from error

    return read


def absent() -> NoReturn:
    raise TypeError("Only the control plane has this port.")
