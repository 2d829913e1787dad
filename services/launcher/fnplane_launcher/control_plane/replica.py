"""One of the `invocation` replicas that `--workers` runs, each in a child process.

It takes its share of the connections to the public ports. Under `fnplane up`, it serves the calls among their requests
and forwards the rest to the supervisor, which runs the other services.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace

import httpx2 as httpx
from starlette.types import ASGIApp, Receive, Scope, Send

import fnplane_invocation.app
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.services import ALL_SERVICES
from fnplane_core.server.draining import DrainState
from fnplane_core.service.metrics_routes import METRICS_OVERRIDE, on_private_port
from fnplane_core.settings import load
from fnplane_core.telemetry import telemetry
from fnplane_launcher.control_plane.child_config import GATEWAY, OWN_METRICS, SUMMED_METRICS, ReplicaConfig
from fnplane_launcher.gateway.routing import ReadinessClient, create_router, is_readiness_probe, names_function
from fnplane_launcher.processes.forwarding import Forwarder, by_service, scrape, serving_privately
from fnplane_relay.protocol import subjects

_READY_SECONDS = 3
_SCRAPE_SECONDS = 30
_SHARED_PATHS = ("/metrics", "/ready", "/debug/")


@asynccontextmanager
async def running(config: ReplicaConfig, private: socket.socket) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Run the replica, and yield the function that drains it."""
    environment, settings = config.environment, config.environment.settings
    drain = DrainState(config.queue_seconds)
    async with AsyncExitStack() as stack:
        stack.enter_context(telemetry("fnplane-invocation", settings))
        wiring = replace(await stack.enter_async_context(environment.wiring()), drain=drain)
        service = fnplane_invocation.app.start(load(fnplane_invocation.app.Settings, **config.overrides), wiring)
        invocation = await stack.enter_async_context(service)
        private_app = by_service({"invocation": invocation, OWN_METRICS: on_private_port(invocation)})
        await stack.enter_async_context(serving_privately(private_app, private, settings.client_timeout_seconds))
        await _wait_until_ready(invocation)
        # Learn of the other replicas at once. Until then, this one would count every rate limit by itself.
        wiring.bus().publish(subjects.LOAD_REQUEST, b"")

        forwarders = {
            name: stack.enter_context(closing(Forwarder(environment.supervisor, name)))
            for name in {*ALL_SERVICES, "agent", GATEWAY}
        }
        public = _with_shared_routes(invocation, forwarders["invocation"])
        apps: dict[str, ASGIApp] = {**forwarders, "invocation": public}
        app = public if environment.peers else create_router(apps, forwarders[GATEWAY], settings.domain)
        listener, grpc_listener = (stack.enter_context(port.listen()) for port in (config.port, config.grpc_port))
        async with (
            settings.reloading_certificate(),
            settings.serving_ports(app, listener, (public, grpc_listener), drain, config.lame_duck) as drain_now,
        ):
            yield drain_now


async def _wait_until_ready(invocation: ASGIApp) -> None:
    """Wait briefly until the service is ready, so that a new replica does not refuse calls that the others could serve.

    If it takes longer, a backend is probably down for all replicas, and waiting would not help.
    """
    async with httpx.AsyncClient(transport=httpx.ASGITransport(invocation)) as http:
        with suppress(TimeoutError):
            async with asyncio.timeout(_READY_SECONDS):
                while await ReadinessClient(http, "invocation").check():  # noqa: ASYNC110  # It has no event.
                    await asyncio.sleep(0.01)


def _with_shared_routes(invocation: ASGIApp, supervisor: Forwarder) -> ASGIApp:
    """Wrap this replica's app so that `/metrics` and `/ready` cover all replicas, and `/debug` can select any one."""

    async def get_summed_metrics() -> str:
        if (text := await scrape(supervisor.path, SUMMED_METRICS, _SCRAPE_SECONDS)) is None:
            raise Unavailable("The replicas' metrics cannot be collected.")
        return text

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        path = scope["path"]
        if path.startswith(_SHARED_PATHS) and scope["method"] == "GET" and not names_function(scope):
            if is_readiness_probe(scope) or (path.startswith("/debug/") and b"replica=" in scope["query_string"]):
                return supervisor(scope, receive, send)
            scope[METRICS_OVERRIDE] = get_summed_metrics
        return invocation(scope, receive, send)

    return app
