"""Starts `fnplane agent`, which runs a registered cluster's instances.

The agent only makes outbound connections. It listens only if it is given a port for probes and metrics.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from uuid import UUID

import httpx
from pydantic import Field, PlainValidator, model_validator
from pydantic_settings import NoDecode
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

import fnplane_agent.app
from fnplane import datadir
from fnplane.dialing import DialingSettings, absent, projected
from fnplane.hosts import HostIdentity
from fnplane_agent.heartbeat import explained
from fnplane_agent.machine import machine
from fnplane_agent.settings import AgentSettings, MachineSettings
from fnplane_agent.site import Membership, Site
from fnplane_core.bus import logins
from fnplane_core.clients.agent_link import AgentHealth, AgentLink
from fnplane_core.clients.credentials import Credential
from fnplane_core.clients.server_clock import ServerClock
from fnplane_core.errors import DomainError, Misconfigured, NotFound, Unavailable
from fnplane_core.hosts import is_loopback
from fnplane_core.identity.clusters import host_token
from fnplane_core.loops import persist
from fnplane_core.service import Wiring
from fnplane_core.service.problems import as_problem
from fnplane_core.service.scraping import on_private_port
from fnplane_core.service.server import bind, serving, stop_requested
from fnplane_core.service.telemetry import telemetry
from fnplane_core.settings import load
from fnplane_core.trust import Trust
from fnplane_core.workloads import RuntimeKind

log = logging.getLogger(__name__)


class CommandSettings(AgentSettings, DialingSettings):
    """The settings of `fnplane agent` that apply to every runtime."""

    runtime: Literal["process", "docker", "kubernetes"]
    """How instances run: as processes, as containers on this host, or as Kubernetes pods."""
    host: str = "127.0.0.1"
    """The address on which to serve probes and metrics."""
    port: int | None = Field(None, ge=0, le=65535)
    """The port on which to serve probes and metrics. If unset, the agent does not listen."""


class HostSettings(MachineSettings, CommandSettings):
    """The settings of an agent that runs on a single host, without Kubernetes."""

    cluster_key: Annotated[HostIdentity, NoDecode, PlainValidator(HostIdentity.decode)] = Field(repr=False)
    """The cluster's id and private key, as `fnplane cluster register` prints them."""
    data_dir: Path | None = None
    """The directory for the agent's state. The default is under `~/.local/share/fnplane-agent`."""
    allow_process: bool = False
    """Allow the process runtime with a control plane on another machine, whose admins can then run anything as this
    user.
    """

    @model_validator(mode="after")
    def _knows_what_it_allows(self) -> Self:
        is_local = all(is_loopback(httpx.URL(url).host) for url in self.server.split(","))
        if self.runtime == "process" and not (self.allow_process or is_local):
            raise ValueError(
                "The process runtime lets the control plane's admins run anything as this user. Add --allow-process."
            )
        return self


@dataclass(frozen=True)
class _Member:
    """The parts of agent start-up that differ between a host and a Kubernetes cluster."""

    cluster_id: UUID
    token: Credential
    site: Callable[[httpx.AsyncClient, Membership, str], AbstractAsyncContextManager[Site]]
    """Opens the cluster driver, given the control plane's HTTP client, the membership and the bus URL."""
    is_watched: bool = True
    """Whether the agent exits if the control plane has no bus for agents.

    On a host, the user sees the exit. A pod keeps running, so that the Kubernetes operator can report the error.
    """
    disks: Sequence[Path] = ()


async def run(options: Mapping[str, Any]) -> None:
    """Run the agent until it receives a stop signal."""
    common = {name: value for name, value in options.items() if name in CommandSettings.model_fields}
    settings, stop = load(CommandSettings, **common), stop_requested()
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry("fnplane-agent", settings))
        http = await stack.enter_async_context(settings.plane_client())
        member = (
            _in_kubernetes(settings, options)
            if settings.runtime == "kubernetes"
            else _on_host(options, settings.plane_clock, stack)
        )
        link, probes = AgentLink(http, member.token), _Probes()
        if settings.port is not None:
            listener = stack.enter_context(closing(bind(settings.host, settings.port)))
            # Callers cannot reach a pod's port, so it is treated as private. On a host, every local user can reach the
            # agent's port.
            served = on_private_port(probes) if settings.runtime == "kubernetes" else probes
            await stack.enter_async_context(serving(served, listener, None, grace=1))
        url = settings.bus or await persist(
            "Connecting to the control plane", lambda: probes.join(link, member), unless=stop
        )
        if url is None:
            return
        bus = await stack.enter_async_context(settings.connection(url, logins.AGENT, member.token))
        membership = Membership(member.cluster_id, member.token, settings.worker_bus(url, link, member.cluster_id))
        site = await stack.enter_async_context(member.site(http, membership, url))
        wiring = Wiring(absent, lambda: bus, absent, http, disks=member.disks)
        agent = fnplane_agent.app.start(settings, wiring, membership, site)
        probes.app = await stack.enter_async_context(agent)
        log.info("The agent of cluster %s has started", member.cluster_id)
        await stop.wait()


def _on_host(options: Mapping[str, Any], plane_clock: ServerClock, stack: AsyncExitStack) -> _Member:
    """Prepare an agent for a host, and lock its data directory until `stack` closes."""
    settings = load(HostSettings, **options)
    identity, kinds = settings.cluster_key, {RuntimeKind(settings.runtime)}
    data_dir = settings.data_dir or datadir.default_data_dir().with_name("fnplane-agent") / str(identity.cluster_id)
    stack.enter_context(datadir.holding(data_dir))

    async def token() -> str:
        return host_token(identity.key, identity.cluster_id, plane_clock.now())

    return _Member(
        identity.cluster_id,
        token,
        lambda http, joined, _: machine(settings, http, joined, data_dir, kinds),
        disks=[data_dir],
    )


def _in_kubernetes(command: CommandSettings, options: Mapping[str, Any]) -> _Member:
    """Prepare an agent for Kubernetes. Raise `Misconfigured` if a host-only option was given."""
    from fnplane_agent.kubernetes.settings import KubernetesSettings
    from fnplane_agent.kubernetes.site import kubernetes_site
    from fnplane_agent.kubernetes.upkeep import Plane

    if given := [name for name, it in options.items() if it is not None and name not in CommandSettings.model_fields]:
        raise Misconfigured(f"--{given[0].replace('_', '-')} is not for the kubernetes runtime.")
    settings = load(KubernetesSettings, allow_plaintext=command.allow_plaintext)

    def site(http: httpx.AsyncClient, membership: Membership, bus: str) -> AbstractAsyncContextManager[Site]:
        plane = Plane(
            command.server,
            command.ess_server or command.server,
            command.tasks_server or command.server,
            bus,
            command.trust if isinstance(command.trust, Trust) else None,
        )
        return kubernetes_site(settings, http, membership, plane)

    return _Member(settings.cluster_id, projected(settings.cluster_token_file), site, is_watched=False)


class _Probes:
    """The ASGI app on the agent's port. Until the agent has started, it reports what is delaying start-up."""

    def __init__(self) -> None:
        self.app: ASGIApp | None = None
        self._trouble = "The agent is starting."

    async def join(self, link: AgentLink, member: _Member) -> str:
        """Ask the control plane for the bus URL, and record any error for the probes to report."""
        try:
            return await link.bus_url(member.cluster_id)
        except DomainError as error:
            if isinstance(error, NotFound) and member.is_watched:
                raise  # The control plane has no bus for agents, and retrying will not fix that.
            self._trouble = explained(error)
            raise Unavailable(self._trouble) from error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        health = AgentHealth(status="unhealthy", message=self._trouble).model_dump(exclude_none=True)
        early = {"/health": JSONResponse({"status": "UP"}), "/healthz": JSONResponse(health)}
        app = self.app or early.get(scope["path"]) or as_problem(Unavailable(self._trouble), scope["path"])
        await app(scope, receive, send)
