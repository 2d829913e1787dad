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
from fnplane_core.clients.credentials import Credential, RenewingCredential, ServerClock
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.clients.settings import ClientSettings, Origins
from fnplane_core.identity.clusters import sign_host_token
from fnplane_core.telemetry import TelemetrySettings


class ConnectionSettings(ClientSettings, TelemetrySettings):
    """The settings by which an agent, and the pods that it starts, reach the control plane."""

    server: Origins
    """The control plane's URL, or the comma-separated URLs of its replicas."""
    ess_server: Origins | None = None
    """The URL of the `ess` (secrets) service, if it differs from `FNPLANE_SERVER`."""
    tasks_server: Origins | None = None
    """The URL of the `tasks` service, if it differs from `FNPLANE_SERVER`."""
    reval_server: Origins | None = None
    """The URL of the `reval` (Helm chart validation) service, if it differs from `FNPLANE_SERVER`."""
    bus: str | None = None
    """The message bus's URL. By default, the control plane supplies it."""

    @cached_property
    def server_clock(self) -> ServerClock:
        """An estimate of the time on the control plane's clock, which may differ from this machine's.

        The HTTP client that `control_plane_client` returns updates the estimate from the `Date` header of each
        response.
        """
        return ServerClock()

    def host_token(self, identity: HostIdentity) -> Credential:
        """Return an async function that signs a token for a host's agent, dated by the control plane's clock."""

        async def sign() -> str:
            return sign_host_token(identity.key, identity.cluster_id, self.server_clock.now())

        return sign

    def control_plane_client(self) -> httpx.AsyncClient:
        """Return an HTTP client for the control plane's services.

        Callers address a service as `http://<service name>`, and the client sends the request to that service's
        configured URL.
        """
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
        """Connect to the message bus, and yield the connection.

        The login token consists of the prefix `role`, followed by the token that `credential()` returns. The prefix
        tells the control plane whether an agent or a worker is connecting.
        """
        from fnplane_core.bus.nats import NatsBus  # It is slow to import, and an agent's first report does not need it.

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
        """Return a function that opens a message bus connection for one instance's worker.

        The worker is the proxy that relays calls to the instance. The returned function takes the instance's
        `Assignment`, and logs in with a token that the control plane issues for that instance.
        """

        def connect(assignment: Assignment) -> AbstractAsyncContextManager[Bus]:
            token = RenewingCredential(
                partial(icms.assertion, cluster_id, assignment.instance_id, AssertionPurpose.BUS), self.server_clock.now
            )
            return self.connect_bus(url, auth_callout.WORKER, token)

        return connect


def projected_token(file: Path) -> Credential:
    """Return an async function that reads a Kubernetes projected service account token from `file`.

    It reads the file again on every call, because the kubelet rotates the token.
    """

    async def read() -> str:
        try:
            return file.read_text(encoding="ascii").strip()
        except OSError as error:
            raise Unavailable(f"The token in {file} cannot be read: {error.strerror}.") from error

    return read


def no_backend() -> NoReturn:
    """Raise `TypeError`. This is a placeholder for a function that returns a store, a vault or a message bus.

    The agent, for example, has no store or vault, but must supply functions that return them. It supplies this one,
    which is never meant to be called.
    """
    raise TypeError("Only the control plane has this backend.")
