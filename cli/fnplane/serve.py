"""`fnplane serve` and `fnplane migrate`: one service at a time."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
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
from fnplane_core.service.problems import as_problem
from fnplane_core.service.server import bind, stop_requested
from fnplane_core.service.telemetry import TelemetrySettings, telemetry
from fnplane_core.settings import load
from fnplane_core.store import Keyspace

log = logging.getLogger(__name__)

_ROUTED = ("ess", "apikeys", "icms", "api", "invocation")
_CALLS = {
    "ess": ("apikeys",),
    "apikeys": (),
    "icms": ("apikeys",),
    "api": ("apikeys", "icms", "ess"),
    "autoscaler": ("apikeys", "icms"),
    "invocation": ("apikeys", "api"),
    "gateway": _ROUTED,
}
_PROBE_SECONDS = 1
_LAME_DUCK_SECONDS = 3  # Time for a gateway's probe to see that this replica is leaving.


class ServeSettings(ListenSettings, BackendSettings, TelemetrySettings):
    """By default the other services are where NVCF has them in Kubernetes."""

    apikeys_url: Origins = "http://api-keys.api-keys.svc.cluster.local:8080"
    api_url: Origins = "http://api.nvcf.svc.cluster.local:8080"
    icms_url: Origins = "http://api.sis.svc.cluster.local:8080"
    ess_url: Origins = "http://ess-api.ess.svc.cluster.local:8080"
    invocation_url: Origins = "http://invocation.nvcf.svc.cluster.local:8080"


async def serve(service: str, options: Mapping[str, Any]) -> None:
    _require_one_of(service, list(_CALLS))
    settings = load(ServeSettings, **options)
    peers: dict[str, str] = {name: getattr(settings, f"{name}_url") for name in _CALLS[service]}
    stop = stop_requested()
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry(f"fnplane-{service}", settings))
        for name, urls in peers.items():
            settings.require_private(f"FNPLANE_{name.upper()}_URL", urls)
        listener = stack.enter_context(closing(bind(settings.host, settings.port)))
        http = await stack.enter_async_context(settings.http_client(peers))
        if service == "gateway":
            app = await stack.enter_async_context(_gateway(settings, peers, http))
        else:
            wiring = (await stack.enter_async_context(Backends(settings, service))).wiring(http)
            app = await stack.enter_async_context(
                catalog.start(service, wiring, allow_plaintext=settings.allow_plaintext)
            )
        await stack.enter_async_context(
            settings.serving(_unready_after(stop, app), listener, lame_duck=_LAME_DUCK_SECONDS)
        )
        log.info("%s is up at %s", service, settings.url_of(listener))
        await stop.wait()


class MigrateSettings(BackendSettings):
    data_dir: Path | None = None


async def migrate(service: str | None, options: Mapping[str, Any]) -> None:
    if service:
        _require_one_of(service, list(catalog.STORING))
    settings = load(MigrateSettings, **options)
    with telemetry("fnplane-migrate", load(TelemetrySettings)):
        async with Backends(settings, "migrate", settings.data_dir) as backends:
            for name in [service] if service else catalog.STORING:
                schema = catalog.schema_of(name)
                await Keyspace(backends.store, schema).migrate()
                print(f"{name}: the store has schema {schema.version}")


def _require_one_of(service: str, services: list[str]) -> None:
    if service not in services:
        raise Misconfigured(f"SERVICE must be one of {', '.join(sorted(services))}.")


@asynccontextmanager
async def _gateway(
    settings: ServeSettings, peers: Mapping[str, str], http: httpx.AsyncClient
) -> AsyncIterator[ASGIApp]:
    proxies = {name: Proxy(name, urls, settings.trust) for name, urls in peers.items()}
    probes = (repeat(f"Probing {name}", partial(it.probe, http), every=_PROBE_SECONDS) for name, it in proxies.items())
    async with background(*probes):
        yield gateway(proxies, http, list(proxies), settings.domain)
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
