"""How the processes on a cluster connect to the control plane. All their connections are outbound."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn
from uuid import UUID

import httpx2 as httpx

from fnplane_contracts.agents import AssertionPurpose, Assignment
from fnplane_contracts.errors import Unavailable
from fnplane_core.bus import Bus, auth_callout
from fnplane_core.bus.nats import NatsBus
from fnplane_core.clients.credentials import Credential, RenewingCredential, ServerClock
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.clients.settings import ClientSettings, Origins
from fnplane_core.service.telemetry import TelemetrySettings


class ConnectionSettings(ClientSettings, TelemetrySettings):
    """The control plane's addresses, as the agent and the pods that it starts use them."""

    server: Origins
    """The control plane's URL, or the comma-separated URLs of its replicas."""
    ess_server: Origins | None = None
    """The URL of the `ess` service, if it has an address of its own. The default is `SERVER`."""
    tasks_server: Origins | None = None
    """The URL of the `tasks` service, if it has an address of its own. The default is `SERVER`."""
    reval_server: Origins | None = None
    """The URL of the `reval` service, if it has an address of its own. The default is `SERVER`."""
    bus: str | None = None
    """The bus URL. The default is the one that the control plane announces."""

    @cached_property
    def server_clock(self) -> ServerClock:
        """An estimate of the control plane's time, updated from the responses to `control_plane_client`."""
        return ServerClock()

    def control_plane_client(self) -> httpx.AsyncClient:
        """Return an HTTP client that reaches each control plane service at `http://<service name>`."""
        overrides = {"ess": self.ess_server, "tasks": self.tasks_server, "reval": self.reval_server}
        peers = {name: origins or self.server for name, origins in overrides.items()}
        self.require_tls("--server", self.server)
        for name, origins in peers.items():
            self.require_tls(f"FNPLANE_{name.upper()}_SERVER", origins)
        http = self.http_client({"icms": self.server, "apikeys": self.server} | peers)
        http.event_hooks["response"].append(self.server_clock.observe)
        return http

    @asynccontextmanager
    async def connect_bus(self, url: str, role: str, credential: Credential) -> AsyncIterator[Bus]:
        """Connect to the bus with a token that is the `role` prefix followed by the credential."""

        async def token() -> str:
            return role + await credential()

        self.require_tls("The control plane's bus", url)
        tls = self.trust if url.startswith("tls:") else None
        bus = NatsBus(url, name=f"fnplane-{role.rstrip(':')}", token=token, tls=tls)
        try:
            yield bus
        finally:
            await bus.close()

    def worker_bus_factory(
        self, url: str, icms: IcmsAgentClient, cluster_id: UUID
    ) -> Callable[[Assignment], AbstractAsyncContextManager[Bus]]:
        """Return a function that connects to the bus as the worker of a given assignment."""

        def connect(assignment: Assignment) -> AbstractAsyncContextManager[Bus]:
            token = RenewingCredential(
                partial(icms.assertion, cluster_id, assignment.instance_id, AssertionPurpose.BUS), self.server_clock.now
            )
            return self.connect_bus(url, auth_callout.WORKER, token)

        return connect


def projected_token(file: Path) -> Credential:
    """Return a credential that reads a projected service account token on each use, as the kubelet rotates it."""

    async def read() -> str:
        try:
            return file.read_text(encoding="ascii").strip()
        except OSError as error:
            raise Unavailable(f"The token in {file} cannot be read: {error.strerror}.") from error

    return read


def no_backend() -> NoReturn:
    """Stand in for the store, vault or bus in a process that has none, and raise if it is used."""
    raise TypeError("Only the control plane has this backend.")
