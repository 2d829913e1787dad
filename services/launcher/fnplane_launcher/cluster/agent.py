"""Assembles the process of `fnplane agent`, which runs a registered cluster's instances.

The agent needs no inbound connections. It listens on a port only if one is configured for health probes and metrics.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self
from uuid import UUID

import httpx2 as httpx
from pydantic import Field, PlainValidator, model_validator
from pydantic_settings import NoDecode
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

import fnplane_agent.app
from fnplane_agent.control.heartbeat import explain_error
from fnplane_agent.runtimes.driver import ClusterDriver, ClusterMembership
from fnplane_agent.runtimes.host.driver import host_driver
from fnplane_agent.settings import AgentSettings, HostAgentSettings
from fnplane_contracts import local_paths
from fnplane_contracts.agents import AgentHealth
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import DomainError, Misconfigured, NotFound, Unavailable
from fnplane_contracts.hosts import is_loopback
from fnplane_core import datadir
from fnplane_core.bus import auth_callout
from fnplane_core.clients.credentials import Credential
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.loops import retry_while_unavailable
from fnplane_core.net.trust import ReloadingTrustContext
from fnplane_core.server.listeners import bind, serving, stop_requested
from fnplane_core.service import Wiring
from fnplane_core.service.metrics_routes import on_private_port
from fnplane_core.service.problems import as_problem
from fnplane_core.settings import load
from fnplane_core.telemetry import telemetry
from fnplane_core.warmup import warm_up_until
from fnplane_launcher.cluster.connection_settings import ConnectionSettings, no_backend, projected_token

log = logging.getLogger(__name__)


class AgentCommandSettings(AgentSettings, ConnectionSettings):
    """The settings of `fnplane agent` that apply whether it runs processes, containers or Kubernetes pods."""

    runtime: RuntimeKind
    """How instances run: `process`, `docker` or `kubernetes`."""
    host: str = "127.0.0.1"
    """The address on which to serve probes and metrics."""
    port: int | None = Field(None, ge=0, le=65535)
    """The port on which to serve probes and metrics. If unset, the agent does not listen."""


class HostCommandSettings(HostAgentSettings, AgentCommandSettings):
    """The settings of an agent that runs on a single host, without Kubernetes."""

    cluster_key: Annotated[HostIdentity, NoDecode, PlainValidator(HostIdentity.decode)] = Field(repr=False)
    """The cluster's id and private key, as `fnplane cluster register` prints them."""
    data_dir: Path | None = None
    """The directory for the agent's state. The default is under `~/.local/share/fnplane-agent`."""
    allow_process: bool = False
    """Allow a remote control plane's `process` instances. Its admins can then run anything as the agent's user."""

    @model_validator(mode="after")
    def _check_process_runtime_allowed(self) -> Self:
        is_local = all(is_loopback(httpx.URL(url).host) for url in self.server.split(","))
        if self.runtime == RuntimeKind.PROCESS and not (self.allow_process or is_local):
            raise ValueError(
                "The process runtime lets the control plane's admins run anything as this user. Add --allow-process."
            )
        return self


@dataclass(frozen=True)
class _ClusterSetup:
    """The parts of agent start-up that differ between a host and a Kubernetes cluster."""

    cluster_id: UUID
    token: Credential
    open_driver: Callable[[httpx.AsyncClient, ClusterMembership, str], AbstractAsyncContextManager[ClusterDriver]]
    """A function that opens the cluster driver, the object that starts and stops instances.

    Its arguments are an HTTP client for the control plane, the cluster's id and credentials, and the URL of the message
    bus.
    """
    exits_without_bus: bool = True
    """Whether the agent exits if the control plane has no message bus that agents can connect to.

    An agent on a single host exits, because the user who started it will see the error. An agent on Kubernetes keeps
    running and shows the error on its health endpoint, where fnplane's Kubernetes operator can read and report it.
    """
    disks: Sequence[Path] = ()


async def run(options: Mapping[str, Any], on_started: Callable[[], None]) -> None:
    """Run the agent until it receives a stop signal. Call `on_started` once the agent sends its own heartbeats."""
    common_options = {name: value for name, value in options.items() if name in AgentCommandSettings.model_fields}
    settings, stop = load(AgentCommandSettings, **common_options), stop_requested()
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry("fnplane-agent", settings))
        http = await stack.enter_async_context(settings.control_plane_client())
        setup = (
            _kubernetes_setup(settings, options)
            if settings.runtime == RuntimeKind.KUBERNETES
            else _host_setup(options, settings.host_token, stack)
        )
        icms, probes = IcmsAgentClient(http, setup.token), _ProbeApp()
        if settings.port is not None:
            listener = stack.enter_context(closing(bind(settings.host, settings.port)))
            # A pod's port is private, as callers cannot reach it. A host's is not, as every local user can.
            probe_app = on_private_port(probes) if settings.runtime == RuntimeKind.KUBERNETES else probes
            await stack.enter_async_context(serving(probe_app, listener, None, grace=1))
        bus_url = settings.bus or await retry_while_unavailable(
            "Connecting to the control plane", lambda: probes.fetch_bus_url(icms, setup), unless=stop
        )
        if bus_url is None:
            return
        bus = await stack.enter_async_context(settings.connect_bus(bus_url, auth_callout.AGENT, setup.token))
        membership = ClusterMembership(
            setup.cluster_id, setup.token, settings.worker_bus_factory(bus_url, icms, setup.cluster_id)
        )
        driver = await stack.enter_async_context(setup.open_driver(http, membership, bus_url))
        wiring = Wiring(no_backend, lambda: bus, no_backend, http, disks=setup.disks)
        agent = fnplane_agent.app.start(settings, wiring, membership, driver)
        probes.app = await stack.enter_async_context(agent)
        on_started()
        log.info("The agent of cluster %s has started", setup.cluster_id)
        await warm_up_until(stop)


def _host_setup(
    options: Mapping[str, Any], token_of: Callable[[HostIdentity], Credential], stack: AsyncExitStack
) -> _ClusterSetup:
    """Prepare an agent that runs on a single host, without Kubernetes.

    The agent's data directory stays locked until the exit stack `stack` closes.
    """
    settings = load(HostCommandSettings, **options)
    identity, runtimes = settings.cluster_key, {settings.runtime}
    data_dir = settings.data_dir or local_paths.default_data_dir(os.environ).with_name("fnplane-agent") / str(
        identity.cluster_id
    )
    stack.enter_context(datadir.lock_data_dir(data_dir))
    return _ClusterSetup(
        identity.cluster_id,
        token_of(identity),
        lambda http, membership, _: host_driver(settings, http, membership, data_dir, runtimes),
        disks=[data_dir],
    )


def _kubernetes_setup(command_settings: AgentCommandSettings, options: Mapping[str, Any]) -> _ClusterSetup:
    """Prepare an agent that runs on Kubernetes.

    Raise `Misconfigured` if the user gave an option that applies only to an agent on a single host.
    """
    from fnplane_agent.runtimes.kubernetes.driver import kubernetes_driver
    from fnplane_agent.runtimes.kubernetes.prerequisites import ControlPlaneEndpoints
    from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings

    if host_options := [
        name for name, value in options.items() if value is not None and name not in AgentCommandSettings.model_fields
    ]:
        raise Misconfigured(f"--{host_options[0].replace('_', '-')} is not for the kubernetes runtime.")
    settings = load(KubernetesSettings, allow_plaintext=command_settings.allow_plaintext)

    def open_driver(
        http: httpx.AsyncClient, membership: ClusterMembership, bus: str
    ) -> AbstractAsyncContextManager[ClusterDriver]:
        endpoints = ControlPlaneEndpoints(
            command_settings.server,
            command_settings.ess_server or command_settings.server,
            command_settings.tasks_server or command_settings.server,
            bus,
            command_settings.trust if isinstance(command_settings.trust, ReloadingTrustContext) else None,
        )
        return kubernetes_driver(settings, http, membership, endpoints)

    return _ClusterSetup(
        settings.cluster_id, projected_token(settings.cluster_token_file), open_driver, exits_without_bus=False
    )


class _ProbeApp:
    """The ASGI app that serves the agent's health probes and metrics.

    Until the agent has started, this app responds itself, and reports what is delaying start-up. After that it forwards
    requests to the agent's own app.
    """

    def __init__(self) -> None:
        self.app: ASGIApp | None = None
        self._error = "The agent is starting."

    async def fetch_bus_url(self, icms: IcmsAgentClient, setup: _ClusterSetup) -> str:
        """Ask the control plane for the message bus's URL.

        If that fails, save the error, so that the agent's health endpoint can report it.
        """
        try:
            return await icms.bus_url(setup.cluster_id)
        except DomainError as error:
            if isinstance(error, NotFound) and setup.exits_without_bus:
                raise  # The control plane has no bus for agents, and retrying will not fix that.
            self._error = explain_error(error)
            raise Unavailable(self._error) from error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        health = AgentHealth(status="unhealthy", message=self._error).model_dump(exclude_none=True)
        startup_responses = {"/health": JSONResponse({"status": "UP"}), "/healthz": JSONResponse(health)}
        app = self.app or startup_responses.get(scope["path"]) or as_problem(Unavailable(self._error), scope["path"])
        await app(scope, receive, send)
