"""Starts `fnplane up`, which runs every service and an agent: in one process, unless `--workers` is given."""

import asyncio
import os
import secrets
import shlex
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import httpx2 as httpx
from pydantic import Field, SecretStr, model_validator
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_agent.settings import HostAgentSettings
from fnplane_contracts import local_paths
from fnplane_contracts.accounts import DEFAULT_ACCOUNT
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.hosts import is_loopback
from fnplane_contracts.services import SERVICE_SCOPES, services_using
from fnplane_core import datadir
from fnplane_core.bus import Bus
from fnplane_core.clients import registration
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.credentials import fixed_credential
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.transports import InProcessTransport
from fnplane_core.clock import utc_now
from fnplane_core.loops import background, retry_while_unavailable
from fnplane_core.server.draining import DrainState
from fnplane_core.server.listeners import stop_requested
from fnplane_core.server.loopback import listening_as_localhost
from fnplane_core.service import Wiring
from fnplane_core.service.problems import as_problem
from fnplane_core.settings import load
from fnplane_core.store import Keyspace
from fnplane_core.telemetry import TelemetrySettings, telemetry
from fnplane_core.warmup import warm_up_until
from fnplane_ess.envelope import EnvelopeCipher
from fnplane_launcher import catalog
from fnplane_launcher.backends import Backends, BackendSettings
from fnplane_launcher.control_plane.child_config import LocalAgent, narrowed
from fnplane_launcher.control_plane.integrity import require_intact
from fnplane_launcher.demo import tour
from fnplane_launcher.gateway.routing import ReadinessClient, create_gateway
from fnplane_launcher.network import ListenSettings
from fnplane_ui.settings import Settings as ConsoleSettings

_COMPONENTS = (*catalog.SERVICES, "agent")
_LOCAL_CLUSTER = "local"
_SESSION_SECRET_FILE = "session-secret"


class UpSettings(HostAgentSettings, ListenSettings, BackendSettings, TelemetrySettings):
    """The settings of `fnplane up`."""

    data_dir: Path = Field(default_factory=lambda: local_paths.default_data_dir(os.environ))
    """The directory for the embedded store, vault and blobs. The default is `~/.local/share/fnplane`."""
    demo: bool = False
    """Deploy an example function and call it."""
    allow_process: bool = False
    """Run `process://` functions, which are not isolated, even when listening on an address other than loopback."""
    open_to: registration.OpenTo = None
    """Other accounts whose instances this host may run, comma-separated (`*` means all).

    Defaults to the last list given.
    """
    open_admin: bool = True
    """Give you and root an admin token without a credential. It applies only when listening on loopback."""
    bootstrap_secret: SecretStr | None = None
    """The admin password, which is exchanged for an admin token.

    By default one is generated and kept in the data directory.
    """
    blobs: str | None = None
    """Where large results, assets and task results are kept. The default is `blobs` in the data directory."""
    bus_port: int = Field(4222, ge=0, le=65535)
    """The port of the NATS server that `FNPLANE_BUS=spawn` runs."""
    log_format: Literal["json", "text"] = "text"
    """The format of the logs, which go to standard error."""

    @property
    def admin_is_open(self) -> bool:
        return self.open_admin and is_loopback(self.host)

    @property
    def disks(self) -> list[Path]:
        """The local directories that `up` writes to."""
        blobs = [Path(self.blobs)] if self.blobs and Path(self.blobs).is_dir() else []
        return [self.data_dir, *blobs]

    @property
    def runtimes(self) -> set[RuntimeKind]:
        return {RuntimeKind.PROCESS} if self.allow_process or is_loopback(self.host) else set()

    @model_validator(mode="after")
    def _check_demo_can_run(self) -> Self:
        if self.demo and not self.runtimes:
            raise ValueError("--demo runs a process, which needs --allow-process unless --host is loopback.")
        return self


async def run(options: Mapping[str, Any]) -> None:
    """Run the control plane and a local agent until the process receives a stop signal."""
    settings = load(UpSettings, **options)
    stop = stop_requested()
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry("fnplane", settings))
        lock = stack.enter_context(datadir.lock_data_dir(settings.data_dir))
        leave_message = stack.enter_context(datadir.publish_process(settings.data_dir))
        listener = stack.enter_context(listening_as_localhost(settings.host, settings.port, "--port"))
        grpc_listener = stack.enter_context(settings.listening_for_grpc(listening_as_localhost))
        backends = await stack.enter_async_context(Backends(settings, "up", settings.data_dir))
        await require_intact(settings.data_dir, backends.store, backends.vault)
        bootstrap_secret = _bootstrap_secret(settings)
        service_settings = _service_settings(settings, bootstrap_secret)
        console_settings = _console_settings(settings)
        connect_bus = None
        if settings.bus and settings.bus.get_secret_value() == "spawn":
            connect_bus = await _spawn_bus(settings, backends, stack, service_settings["icms"])

        transport = InProcessTransport()
        http = await stack.enter_async_context(settings.http_client(dict.fromkeys(_COMPONENTS, transport)))
        # The components start after the port opens (it responds with 503 meanwhile), but must also stop after the port
        # closes. So their exit stack is entered first.
        components = await stack.enter_async_context(AsyncExitStack())
        gateway_app = create_gateway(transport.apps, http, _COMPONENTS, settings.domain)
        url, grpc_url = settings.url_of(listener), settings.url_of(grpc_listener, grpc=True)
        drain, children = DrainState(), None
        if settings.workers:
            from fnplane_launcher.control_plane.up_children import UpChildren

            children = UpChildren(
                settings, settings.data_dir, backends, transport.apps, service_settings.pop("invocation")
            )
            await stack.enter_async_context(children.running(gateway_app, (listener, grpc_listener), lock, connect_bus))
        else:
            grpc = (_invocation_app(transport), grpc_listener)
            drain_now = await stack.enter_async_context(settings.serving(gateway_app, listener, grpc, drain))

        # Retry only external backends: a server may recover, but an unusable file will not.
        prepare, embedded = partial(_prepare_backends, backends), settings.store is None and settings.vault is None
        await (prepare() if embedded else retry_while_unavailable("Starting", prepare, unless=stop))
        if stop.is_set():
            return
        wiring = replace(backends.wiring(http), drain=drain)
        _start_console_lazily(transport.apps, components, console_settings, wiring, gateway_app)
        for name, overrides in service_settings.items():
            transport.apps[name] = await components.enter_async_context(catalog.start(name, wiring, **overrides))
        registered = await retry_while_unavailable(
            "Starting", partial(_register_local_cluster, http, bootstrap_secret, settings.open_to), unless=stop
        )
        if registered is None:
            return
        admin_token, identity = registered
        agent_settings = narrowed(settings, HostAgentSettings)
        agent = LocalAgent(agent_settings, identity.encode(), settings.data_dir, settings.runtimes, settings.disks)
        report_left_running = partial(_report_left_running, leave_message)
        # Shutdown runs in reverse order: open requests end, the agent finishes the calls that got a 202, and then the
        # ports close.
        if children:
            stack.push_async_callback(children.drain, wiring.control_plane_stopping, report_left_running)
            if not await children.start(agent, unless=stop):
                return
        else:
            from fnplane_launcher.control_plane.local_agent import run_agent

            transport.apps["agent"] = await stack.enter_async_context(run_agent(agent, wiring, report_left_running))
            stack.push_async_callback(drain_now)
        # Wait until the agent is ready. It has no event for that, so poll its readiness probe.
        while not stop.is_set() and await ReadinessClient(http, "agent").check():  # noqa: ASYNC110
            await asyncio.sleep(0.01)

        components.enter_context(datadir.publish_url(settings.data_dir, url, settings.tls_cert))
        token_command = _print_banner(settings, url, grpc_url)
        async with background(
            *([tour.run_demo(gateway_app, admin_token, url, token_command)] if settings.demo else [])
        ):
            await warm_up_until(stop)
        print("Stopping once the calls under way have ended. Ctrl-C leaves at once.", flush=True)


def _report_left_running(leave_message: Callable[[str], None], names: list[str] | None) -> None:
    """Name the tasks and functions whose instances outlive this process, on standard output and to `fnplane down`.

    `names` is None if they are unknown, because the agent's process died.
    """
    if names is None:
        message = "The agent failed. Instances may still be running, for the next `fnplane up` to take over."
    elif names:
        message = f"Still running, for the next `fnplane up` to take over: {', '.join(names)}."
    else:
        return
    leave_message(message)
    with suppress(OSError):  # The terminal may have closed.
        print(message, flush=True)


def _invocation_app(transport: InProcessTransport) -> ASGIApp:
    """Return an app that forwards to the `invocation` service, and responds with 503 until that has started."""

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        target = transport.apps.get("invocation") or as_problem(Unavailable("fnplane is starting."), scope["path"])
        return target(scope, receive, send)

    return app


def _start_console_lazily(
    apps: dict[str, ASGIApp],
    components: AsyncExitStack,
    settings: ConsoleSettings,
    wiring: Wiring,
    gateway_app: ASGIApp,
) -> None:
    """Add a placeholder app for the web console, which imports and starts the console on the first request."""

    async def first_request(scope: Scope, receive: Receive, send: Send) -> None:
        from fnplane_ui.app import start
        from fnplane_ui.control_plane import ControlPlaneApi

        apps["ui"] = await components.enter_async_context(
            start(settings, wiring, ControlPlaneApi(gateway_app, "localhost"))
        )
        await apps["ui"](scope, receive, send)

    apps["ui"] = first_request


def _console_settings(settings: UpSettings) -> ConsoleSettings:
    return load(
        ConsoleSettings,
        session_secret=datadir.read_or_create_secret(settings.data_dir / _SESSION_SECRET_FILE, secrets.token_urlsafe),
        open_admin=settings.admin_is_open,
        allow_plaintext=settings.allow_plaintext,
    )


async def _spawn_bus(
    settings: UpSettings, backends: Backends, stack: AsyncExitStack, icms_settings: dict[str, Any]
) -> Callable[[], Bus]:
    """Start a NATS server as the message bus, and return a function with which a child process can connect to it.

    Add to `icms_settings` what `icms`, the service that manages clusters, needs to let agents connect to that server.
    """
    from fnplane_launcher.control_plane.nats_server import SpawnedNats

    nats = SpawnedNats(settings.data_dir, settings.host, settings.bus_port, settings.certificate)
    backends.bus = await stack.enter_async_context(nats.running())
    icms_settings.update(bus_login_seed=nats.seed, agent_bus=nats.url_at(settings.public_host))
    return nats.connector()


async def _prepare_backends(backends: Backends) -> None:
    """Migrate the store to this release's schema, and check the vault.

    Raise `Misconfigured` if a newer release has upgraded the store, or if the vault lacks the master key that decrypts
    the store's secrets.
    """
    keyspaces = {service: Keyspace(backends.store, catalog.schema_of(service)) for service in catalog.STATEFUL_SERVICES}
    for keyspace in keyspaces.values():
        await keyspace.migrate()
    await EnvelopeCipher(keyspaces["ess"], backends.vault, utc_now).check()


async def _register_local_cluster(
    http: httpx.AsyncClient, bootstrap_secret: str, open_to: list[str] | None
) -> tuple[str, registration.HostIdentity]:
    """Register this machine as the cluster `local`, and return an admin token and the cluster's identity.

    The cluster gets a new key at each start, but keeps its id.
    """
    token = await ApiKeysClient(http, fixed_credential(bootstrap_secret)).admin_token()
    icms = IcmsClient(http, fixed_credential(token))
    # The old key never left the previous process, so the instances that it left running can stay.
    registration_options = registration.RegistrationOptions(
        region=_LOCAL_CLUSTER, provider="NCP", replace_key=True, open_to=open_to, keep_instances=True
    )
    return token, await registration.register_host(icms, DEFAULT_ACCOUNT, _LOCAL_CLUSTER, registration_options)


def _bootstrap_secret(settings: UpSettings) -> str:
    if settings.bootstrap_secret:
        return settings.bootstrap_secret.get_secret_value()
    return datadir.read_or_create_secret(settings.data_dir / local_paths.BOOTSTRAP_SECRET_FILE, secrets.token_urlsafe)


def _service_settings(settings: UpSettings, bootstrap_secret: str) -> dict[str, dict[str, Any]]:
    """Return the settings that `fnplane up` chooses for each service, by service name.

    They include the secrets with which the services authenticate to each other. This function generates those secrets,
    and they reach only this process and its children. When the services run separately instead, an admin must supply
    these settings.
    """
    client_secrets = {name: secrets.token_urlsafe() for name in SERVICE_SCOPES}
    overrides: dict[str, dict[str, Any]] = {
        name: {"client_secret": client_secrets.get(name), "allow_plaintext": settings.allow_plaintext}
        for name in catalog.SERVICES
    }
    for name in services_using("blobs"):
        overrides[name]["blobs"] = settings.blobs or str(settings.data_dir / "blobs")
    overrides["apikeys"] |= {
        "bootstrap_secret": bootstrap_secret,
        "client_secrets": client_secrets,
        "open_admin": settings.admin_is_open,
        "behind_gateway": False,
    }
    return overrides


def _print_banner(settings: UpSettings, url: str, grpc_url: str) -> str:
    """Print the control plane's URLs and how to authenticate.

    Return the shell command that fetches an admin token.
    """
    secret_file = shlex.quote(str(settings.data_dir / local_paths.BOOTSTRAP_SECRET_FILE))
    secret = "$FNPLANE_BOOTSTRAP_SECRET" if settings.bootstrap_secret else f"$(cat {secret_file})"
    command = f"curl -s -X POST {url}/v1/admin/keys"
    print(f"fnplane is up at {url}, with its data in {settings.data_dir}.")
    print(f"The console is at {url}/ui.")
    print(f"gRPC and WebSocket are at {grpc_url}.")
    if settings.admin_is_open:
        print("Open admin is on: on this machine, you and root need no credential for an admin token.", flush=True)
    if not (settings.admin_is_open and is_loopback(httpx.URL(url).host)):
        command += f' -H "Authorization: Bearer {secret}"'
        print(f"For an admin token: {command}", flush=True)
    return command
