"""Starts `fnplane serve`, which runs one service of the control plane in its own process."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import Any

import httpx2 as httpx
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_contracts.services import ALL_SERVICES
from fnplane_core.clients.settings import Origins
from fnplane_core.loops import background, repeat
from fnplane_core.server.draining import DrainState
from fnplane_core.server.listeners import bind, stop_requested
from fnplane_core.service import Wiring
from fnplane_core.service.problems import as_problem
from fnplane_core.settings import load
from fnplane_core.telemetry import TelemetrySettings, telemetry
from fnplane_core.warmup import warm_up_until
from fnplane_launcher import catalog
from fnplane_launcher.backends import Backends, BackendSettings
from fnplane_launcher.gateway.proxy import ServiceProxy
from fnplane_launcher.gateway.routing import create_gateway, is_readiness_probe
from fnplane_launcher.network import ListenSettings

log = logging.getLogger(__name__)

_PROBE_SECONDS = 1
_LAME_DUCK_SECONDS = 3  # Time for a gateway's probe to notice that this replica is stopping.


class ServeSettings(ListenSettings, BackendSettings, TelemetrySettings):
    """The settings of `fnplane serve`.

    The URL of each other service, except `ui` and the gateway, defaults to the in-cluster DNS name that NVCF uses for
    that service on Kubernetes.
    """

    apikeys_url: Origins = ALL_SERVICES["apikeys"].cluster_url
    """The URL of the `apikeys` service, or the comma-separated URLs of its replicas."""
    api_url: Origins = ALL_SERVICES["api"].cluster_url
    """The URL of the `api` service, or the comma-separated URLs of its replicas."""
    icms_url: Origins = ALL_SERVICES["icms"].cluster_url
    """The URL of the `icms` service, or the comma-separated URLs of its replicas."""
    ess_url: Origins = ALL_SERVICES["ess"].cluster_url
    """The URL of the `ess` service, or the comma-separated URLs of its replicas."""
    reval_url: Origins = ALL_SERVICES["reval"].cluster_url
    """The URL of the `reval` service, or the comma-separated URLs of its replicas."""
    tasks_url: Origins = ALL_SERVICES["tasks"].cluster_url
    """The URL of the `tasks` service, or the comma-separated URLs of its replicas."""
    invocation_url: Origins = ALL_SERVICES["invocation"].cluster_url
    """The URL of the `invocation` service, or the comma-separated URLs of its replicas."""
    ui_url: Origins | None = None
    """For the gateway: the URLs of the `ui` service's replicas. If unset, `/ui` responds with 503."""
    server: Origins | None = None
    """The gateway's URL. Required by `ui` (the web console)."""


async def serve(service: str, options: Mapping[str, Any]) -> None:
    """Run one service, or the gateway, until the process receives a stop signal."""
    catalog.require_one_of(service, ALL_SERVICES)
    settings = load(ServeSettings, **options)
    peers: dict[str, str] = {name: getattr(settings, f"{name}_url") for name in ALL_SERVICES[service].peers}
    if service == "gateway" and settings.ui_url:
        peers["ui"] = settings.ui_url
    if service == "gateway" and settings.metrics_port:
        raise Misconfigured("FNPLANE_METRICS_PORT: the gateway has no metrics of its own.")
    if settings.workers and service != "invocation":
        raise Misconfigured(f"--workers (FNPLANE_WORKERS) is only for `invocation`. Run more replicas of {service}.")
    if service == "ui" and settings.server:
        peers["apikeys"] = settings.server  # For the public keys that verify an admin's token on /metrics.
        settings.require_tls("FNPLANE_SERVER", settings.server)
    stop = stop_requested()
    # Instances outlive this replica, so its queued calls can still run. They get half of the shutdown time to start,
    # which leaves the other half for the last of them to finish.
    drain = DrainState(queue_seconds=settings.shutdown_seconds / 2)
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry(f"fnplane-{service}", settings))
        for name, urls in peers.items():
            settings.require_tls(f"FNPLANE_{name.upper()}_URL", urls)
        listener = stack.enter_context(closing(bind(settings.host, settings.port)))
        grpc_listener = stack.enter_context(settings.listening_for_grpc()) if service == "invocation" else None
        if settings.workers and grpc_listener:
            await _supervise_replicas(settings, peers, (listener, grpc_listener), drain.queue_seconds, stop)
            return
        http = await stack.enter_async_context(settings.http_client({**peers, **_optional_peers(service, settings)}))
        if service == "gateway":
            app = await stack.enter_async_context(_run_gateway(settings, peers, http, drain))
        else:
            backends = await stack.enter_async_context(Backends(settings, service))
            wiring = replace(backends.wiring(http), drain=drain)
            app = await stack.enter_async_context(
                _run_console(settings, wiring)
                if service == "ui"
                else catalog.start(service, wiring, allow_plaintext=settings.allow_plaintext)
            )
        grpc = (app, grpc_listener) if grpc_listener else None
        await stack.enter_async_context(
            settings.serving(_unready_after(stop, app), listener, grpc, drain, lame_duck=_LAME_DUCK_SECONDS)
        )
        if grpc_listener:
            log.info("gRPC and WebSocket are at %s", settings.url_of(grpc_listener, grpc=True))
        log.info("%s is up at %s", service, settings.url_of(listener))
        await warm_up_until(stop)


async def _supervise_replicas(
    settings: ServeSettings,
    peers: Mapping[str, str],
    listeners: tuple[socket.socket, socket.socket],
    queue_seconds: float,
    stop: asyncio.Event,
) -> None:
    """Run replicas of `invocation` as child processes, until `stop` is set."""
    from fnplane_launcher.control_plane.child_config import SUMMED_METRICS, ChildSettings, Environment, narrowed
    from fnplane_launcher.control_plane.replicas import Replicas
    from fnplane_launcher.processes.forwarding import PrivateSocket, by_service, serving_privately
    from fnplane_launcher.processes.supervision import unless_stopped

    url, grpc_url = settings.url_of(listeners[0]), settings.url_of(listeners[1], grpc=True)
    with closing(PrivateSocket()) as private:
        replicas = Replicas(settings, *listeners, [private.descriptor])
        private_app = by_service({"invocation": replicas, SUMMED_METRICS: replicas.summed_metrics})
        async with (
            serving_privately(private_app, private.listener, settings.client_timeout_seconds),
            settings.serving_metrics(replicas),
            replicas.running(),
        ):
            environment = Environment(narrowed(settings, ChildSettings), private.path, peers)
            overrides = {"allow_plaintext": settings.allow_plaintext}
            starting = replicas.start(environment, overrides, queue_seconds=queue_seconds, lame_duck=_LAME_DUCK_SECONDS)
            if await unless_stopped(starting, stop):
                log.info("gRPC and WebSocket are at %s", grpc_url)
                log.info("invocation is up at %s", url)
                await warm_up_until(stop)
            await replicas.drain()


class _FailingTransport(httpx.AsyncBaseTransport):
    """A transport that fails every request with the given reason."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        raise httpx.ConnectError(self._reason)


def _optional_peers(service: str, settings: ServeSettings) -> dict[str, str | httpx.AsyncBaseTransport]:
    """Return the URL of each other service that `service` may call but can run without, by service name.

    A URL that is plaintext where TLS is required is replaced with an HTTP transport that fails every request. So
    `service` still starts, and only its requests to that other service fail.
    """
    targets: dict[str, str | httpx.AsyncBaseTransport] = {}
    for name in ALL_SERVICES[service].optional_peers:
        try:
            settings.require_tls(f"FNPLANE_{name.upper()}_URL", urls := getattr(settings, f"{name}_url"))
            targets[name] = urls
        except Misconfigured as error:
            targets[name] = _FailingTransport(str(error).rstrip("."))
    return targets


@asynccontextmanager
async def _run_gateway(
    settings: ServeSettings, peers: Mapping[str, str], http: httpx.AsyncClient, drain: DrainState
) -> AsyncIterator[ASGIApp]:
    """Run the gateway, the proxy that puts all services behind one port.

    The gateway's health check does not include the web console, because the console is optional.
    """
    from fnplane_launcher.gateway.drain import with_drain_handling

    async with _run_proxies(settings, peers, http) as proxies:
        yield with_drain_handling(create_gateway(proxies, http, ALL_SERVICES["gateway"].peers, settings.domain), drain)


@asynccontextmanager
async def _run_console(settings: ServeSettings, wiring: Wiring) -> AsyncIterator[ASGIApp]:
    from fnplane_ui.app import start
    from fnplane_ui.control_plane import ControlPlaneApi
    from fnplane_ui.settings import Settings

    if settings.server is None:
        raise Misconfigured("FNPLANE_SERVER: the console needs the control plane's address.")
    console_settings = load(Settings, allow_plaintext=settings.allow_plaintext)
    host = httpx.URL(settings.server.partition(",")[0]).netloc.decode()
    async with (
        _run_proxies(settings, {"gateway": settings.server}, wiring.http) as proxies,
        start(console_settings, wiring, ControlPlaneApi(proxies["gateway"], host)) as app,
    ):
        yield app


@asynccontextmanager
async def _run_proxies(
    settings: ServeSettings, peers: Mapping[str, str], http: httpx.AsyncClient
) -> AsyncIterator[Mapping[str, ServiceProxy]]:
    """Yield a reverse proxy for each service in `peers`, by service name.

    In the background, keep checking which replicas of those services are ready.
    """
    proxies = {name: ServiceProxy(name, urls, settings.trust) for name, urls in peers.items()}
    probes = (
        repeat(f"Probing {name}", partial(proxy.probe, http), every=_PROBE_SECONDS) for name, proxy in proxies.items()
    )
    async with background(*probes):
        yield proxies
    for proxy in proxies.values():
        proxy.close()


def _unready_after(stop: asyncio.Event, app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that its readiness probe fails once `stop` is set."""

    def wrapped(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if stop.is_set() and is_readiness_probe(scope):
            return as_problem(Unavailable("This replica is stopping."), "/ready")(scope, receive, send)
        return app(scope, receive, send)

    return wrapped
