"""`fnplane serve`: one service at a time."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import Any

import httpx
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane import catalog
from fnplane.backends import Backends, BackendSettings
from fnplane.gateway import gateway
from fnplane.network import ListenSettings, Origins
from fnplane.proxy import Proxy
from fnplane_core.errors import Misconfigured, Unavailable
from fnplane_core.loops import background, repeat
from fnplane_core.service import Wiring
from fnplane_core.service.draining import Drain
from fnplane_core.service.problems import as_problem
from fnplane_core.service.server import bind, stop_requested
from fnplane_core.service.telemetry import TelemetrySettings, telemetry
from fnplane_core.settings import load

log = logging.getLogger(__name__)

_ROUTED = ("ess", "apikeys", "icms", "reval", "api", "tasks", "invocation")
_CALLS = {
    "ess": ("apikeys", "icms"),
    "apikeys": (),
    "icms": ("apikeys",),
    "reval": ("apikeys",),
    "api": ("apikeys", "icms", "ess"),
    "tasks": ("apikeys", "api", "icms", "ess"),
    "autoscaler": ("apikeys", "icms"),
    "invocation": ("apikeys", "api", "icms"),
    "ui": (),
    "gateway": _ROUTED,
}
_MAY_CALL = {"apikeys": ("api",), "icms": ("api",), "api": ("tasks", "reval", "invocation"), "tasks": ("reval",)}
"""For outside tokens, the audit record, usage and charts. Only those requests fail if the address cannot be used."""
_PROBE_SECONDS = 1
_LAME_DUCK_SECONDS = 3  # Time for a gateway's probe to see that this replica is leaving.


class ServeSettings(ListenSettings, BackendSettings, TelemetrySettings):
    """By default the other services are where NVCF has them in Kubernetes."""

    apikeys_url: Origins = "http://api-keys.api-keys.svc.cluster.local:8080"
    api_url: Origins = "http://api.nvcf.svc.cluster.local:8080"
    icms_url: Origins = "http://api.sis.svc.cluster.local:8080"
    ess_url: Origins = "http://ess-api.ess.svc.cluster.local:8080"
    reval_url: Origins = "http://reval.nvcf.svc.cluster.local:8080"
    tasks_url: Origins = "http://nvct-api.nvcf.svc.cluster.local:8080"
    invocation_url: Origins = "http://invocation.nvcf.svc.cluster.local:8080"
    ui_url: Origins | None = None
    server: Origins | None = None
    """The plane's gateway, which is all that the console calls."""


async def serve(service: str, options: Mapping[str, Any]) -> None:
    catalog.require_one_of(service, _CALLS)
    settings = load(ServeSettings, **options)
    peers: dict[str, str] = {name: getattr(settings, f"{name}_url") for name in _CALLS[service]}
    if service == "gateway" and settings.ui_url:
        peers["ui"] = settings.ui_url
    if service == "gateway" and settings.metrics_port:
        raise Misconfigured("FNPLANE_METRICS_PORT: the gateway has no metrics of its own.")
    if service == "ui" and settings.server:
        peers["apikeys"] = settings.server  # For the public keys with which it checks an admin's scrape.
        settings.require_private("FNPLANE_SERVER", settings.server)
    stop = stop_requested()
    # The instances outlive a replica, so its queued calls can still run. They leave the last ones time to finish.
    drain = Drain(queue_seconds=settings.shutdown_seconds / 2)
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry(f"fnplane-{service}", settings))
        for name, urls in peers.items():
            settings.require_private(f"FNPLANE_{name.upper()}_URL", urls)
        listener = stack.enter_context(closing(bind(settings.host, settings.port)))
        grpc_listener = stack.enter_context(closing(settings.grpc_listener())) if service == "invocation" else None
        http = await stack.enter_async_context(settings.http_client({**peers, **_occasional(service, settings)}))
        if service == "gateway":
            app = await stack.enter_async_context(_gateway(settings, peers, http, drain))
        else:
            backends = await stack.enter_async_context(Backends(settings, service))
            wiring = replace(backends.wiring(http), drain=drain)
            app = await stack.enter_async_context(
                _console(settings, wiring)
                if service == "ui"
                else catalog.start(service, wiring, allow_plaintext=settings.allow_plaintext)
            )
        grpc = (app, grpc_listener) if grpc_listener else None
        await stack.enter_async_context(
            settings.serving(_unready_after(stop, app), listener, grpc, drain, lame_duck=_LAME_DUCK_SECONDS)
        )
        if grpc_listener:
            log.info("gRPC and WebSocket are at %s", settings.url_of(grpc_listener))
        log.info("%s is up at %s", service, settings.url_of(listener))
        await stop.wait()


class _Unusable(httpx.AsyncBaseTransport):
    def __init__(self, why: str) -> None:
        self._why = why

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        raise httpx.ConnectError(self._why)


def _occasional(service: str, settings: ServeSettings) -> dict[str, str | httpx.AsyncBaseTransport]:
    ways: dict[str, str | httpx.AsyncBaseTransport] = {}
    for name in _MAY_CALL.get(service, ()):
        try:
            settings.require_private(f"FNPLANE_{name.upper()}_URL", urls := getattr(settings, f"{name}_url"))
            ways[name] = urls
        except Misconfigured as error:
            ways[name] = _Unusable(str(error).rstrip("."))
    return ways


@asynccontextmanager
async def _gateway(
    settings: ServeSettings, peers: Mapping[str, str], http: httpx.AsyncClient, drain: Drain
) -> AsyncIterator[ASGIApp]:
    """The plane is healthy without its console."""
    from fnplane.gateway_drain import draining

    async with _proxies(settings, peers, http) as proxies:
        yield draining(gateway(proxies, http, _ROUTED, settings.domain), drain)


@asynccontextmanager
async def _console(settings: ServeSettings, wiring: Wiring) -> AsyncIterator[ASGIApp]:
    from fnplane_ui.app import start
    from fnplane_ui.plane import Plane
    from fnplane_ui.settings import Settings

    if settings.server is None:
        raise Misconfigured("FNPLANE_SERVER: the console needs the plane's address.")
    own = load(Settings, allow_plaintext=settings.allow_plaintext)
    host = httpx.URL(settings.server.partition(",")[0]).netloc.decode()
    async with (
        _proxies(settings, {"gateway": settings.server}, wiring.http) as proxies,
        start(own, wiring, Plane(proxies["gateway"], host)) as app,
    ):
        yield app


@asynccontextmanager
async def _proxies(
    settings: ServeSettings, peers: Mapping[str, str], http: httpx.AsyncClient
) -> AsyncIterator[Mapping[str, Proxy]]:
    proxies = {name: Proxy(name, urls, settings.trust) for name, urls in peers.items()}
    probes = (repeat(f"Probing {name}", partial(it.probe, http), every=_PROBE_SECONDS) for name, it in proxies.items())
    async with background(*probes):
        yield proxies
    for proxy in proxies.values():
        proxy.close()


def _unready_after(stop: asyncio.Event, app: ASGIApp) -> ASGIApp:
    async def leaving(scope: Scope, receive: Receive, send: Send) -> None:
        # A call to a function's own /ready carries a credential, and a probe does not.
        if stop.is_set() and scope["path"] == "/ready" and b"authorization" not in dict(scope["headers"]):
            await as_problem(Unavailable("This replica is stopping."), "/ready")(scope, receive, send)
        else:
            await app(scope, receive, send)

    return leaving
