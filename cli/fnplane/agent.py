"""`fnplane agent`: runs a registered host's instances. It only dials out, unless it is given a port for its probes."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Self

import httpx
from pydantic import Field, PlainValidator, model_validator
from pydantic_settings import NoDecode

import fnplane_agent.app
from fnplane import datadir
from fnplane.hosts import HostIdentity
from fnplane.network import ClientSettings, Origins
from fnplane_agent.app import Membership
from fnplane_agent.settings import MachineSettings
from fnplane_core.bus import Bus, logins
from fnplane_core.bus.nats import NatsBus
from fnplane_core.clients.agent_link import AgentLink, Assignment, Purpose
from fnplane_core.clients.credentials import Renewing
from fnplane_core.hosts import is_loopback
from fnplane_core.loops import persist
from fnplane_core.service import Wiring
from fnplane_core.service.server import bind, serving, stop_requested
from fnplane_core.service.telemetry import TelemetrySettings, telemetry
from fnplane_core.settings import load
from fnplane_core.workloads import RuntimeKind

log = logging.getLogger(__name__)


class AgentSettings(MachineSettings, ClientSettings, TelemetrySettings):
    runtime: Literal["process"]
    server: Origins
    cluster_key: Annotated[HostIdentity, NoDecode, PlainValidator(HostIdentity.decode)] = Field(repr=False)
    data_dir: Path | None = None
    bus: str | None = None
    allow_process: bool = False
    host: str = "127.0.0.1"
    port: int | None = Field(None, ge=0, le=65535)

    @model_validator(mode="after")
    def _knows_what_it_allows(self) -> Self:
        if not (self.allow_process or all(is_loopback(httpx.URL(url).host) for url in self.server.split(","))):
            raise ValueError(
                "The process runtime lets the plane's admins run anything as this user. Add --allow-process."
            )
        return self


async def run(options: Mapping[str, Any]) -> None:
    settings = load(AgentSettings, **options)
    settings.require_private("--server", settings.server)
    identity, stop = settings.cluster_key, stop_requested()
    data_dir = settings.data_dir or datadir.default_data_dir().with_name("fnplane-agent") / str(identity.cluster_id)
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry("fnplane-agent", settings))
        stack.enter_context(datadir.holding(data_dir))
        listener = None if settings.port is None else stack.enter_context(closing(bind(settings.host, settings.port)))
        http = await stack.enter_async_context(settings.http_client({"icms": settings.server, "ess": settings.server}))
        link = AgentLink(http, identity.token)
        url = settings.bus or await persist(
            "Joining the plane", partial(link.bus_url, identity.cluster_id), unless=stop
        )
        if url is None:
            return
        settings.require_private("The plane's bus", url)
        connect = partial(_connection, settings, url)

        def worker_bus(assignment: Assignment) -> AbstractAsyncContextManager[Bus]:
            token = Renewing(partial(link.assertion, identity.cluster_id, assignment.instance_id, Purpose.BUS))
            return connect(logins.WORKER, token)

        bus = await stack.enter_async_context(connect(logins.AGENT, identity.token))
        wiring = Wiring(_not_for_agents, lambda: bus, _not_for_agents, http)
        membership = Membership(identity.cluster_id, identity.token, worker_bus)
        runtimes = {RuntimeKind(settings.runtime)}
        probes = await stack.enter_async_context(
            fnplane_agent.app.start(settings, wiring, membership, data_dir, runtimes)
        )
        if listener:
            await stack.enter_async_context(serving(probes, listener, None, grace=1))
        log.info("The agent of cluster %s has started", identity.cluster_id)
        await stop.wait()


@asynccontextmanager
async def _connection(
    settings: AgentSettings, url: str, role: str, credential: Callable[[], Awaitable[str]]
) -> AsyncIterator[Bus]:
    async def token() -> str:
        return role + await credential()

    bus = NatsBus(
        url, name=f"fnplane-{role.rstrip(':')}", token=token, tls=settings.trust if url.startswith("tls:") else None
    )
    try:
        yield bus
    finally:
        await bus.close()


def _not_for_agents() -> NoReturn:
    raise TypeError("An agent has no store and no vault.")
