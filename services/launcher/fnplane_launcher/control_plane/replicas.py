"""The supervisor's side of `--workers`: it runs the `invocation` replicas, and presents them as one service."""

import asyncio
import random
import socket
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx2 as httpx
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import QueryParams
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.errors import Invalid, Unavailable
from fnplane_core.server.draining import DrainState
from fnplane_core.service.metrics_routes import PRIVATE_PORT
from fnplane_core.service.problems import as_problem
from fnplane_launcher.control_plane.child_config import OWN_METRICS, Environment, ReplicaConfig
from fnplane_launcher.gateway.routing import ReadinessClient, names_function
from fnplane_launcher.network import ListenSettings
from fnplane_launcher.processes import ports
from fnplane_launcher.processes.forwarding import scrape
from fnplane_launcher.processes.metrics import MetricsSum
from fnplane_launcher.processes.supervision import Child

_SCRAPE_SECONDS = 5


class Replicas:
    """Runs `invocation` replicas as child processes. They take over the ports of the two listeners.

    It is also the ASGI app through which the supervisor reaches the service. The children inherit `descriptors`.
    """

    def __init__(
        self,
        settings: ListenSettings,
        listener: socket.socket,
        grpc_listener: socket.socket,
        descriptors: Sequence[int],
    ) -> None:
        self._settings = settings
        self._listeners = listener, grpc_listener
        self._children = {
            str(number): Child(
                f"invocation replica {number}", "invocation", "fnplane_launcher.control_plane.replica", descriptors
            )
            for number in range(1, (settings.workers or 0) + 1)
        }
        self._unready: str | None = "The replicas are starting."
        self._placeholder = AsyncExitStack()
        self._metrics = MetricsSum()
        self._scraping = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the processes, which wait for `start`. Until they serve, respond to every request with 503."""
        async with AsyncExitStack() as stack:
            for listener in self._listeners:
                stack.enter_context(ports.share(listener))
            for child in self._children.values():
                await stack.enter_async_context(child.running())
            stack.push_async_callback(self.stop)  # Stop the children concurrently.
            await stack.enter_async_context(self._placeholder)
            listener, grpc_listener = map(self._placeholder.enter_context, self._listeners)
            serving = self._settings.serving_ports(_starting, listener, (_starting, grpc_listener), DrainState())
            await self._placeholder.enter_async_context(serving)
            yield

    async def start(self, environment: Environment, overrides: Mapping[str, Any], **options: Any) -> None:
        """Start the service in every process, and wait until all serve. `options` are fields of `ReplicaConfig`."""
        port, grpc_port = (ports.SharedPort(it.family, it.getsockname()) for it in self._listeners)
        config = ReplicaConfig(environment, port, grpc_port, overrides, **options)
        await asyncio.gather(*(child.start(config) for child in self._children.values()))
        await self._placeholder.aclose()
        self._unready = None

    async def drain(self) -> None:
        """Have every replica refuse new calls and finish its open requests. Their ports stay open."""
        self._unready = "fnplane is stopping."
        await asyncio.gather(*(child.drain() for child in self._children.values()))

    async def stop(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._children.values()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = await self._route(scope)
        await app(scope, receive, send)

    async def _route(self, scope: Scope) -> ASGIApp:
        """Return the app for a request. Any replica will do, except for `/metrics`, `/ready` and `/debug`."""
        path, children = scope["path"], list(self._children.values())
        candidates = [child for child in children if child.forwarder] or children
        if path == "/metrics" and PRIVATE_PORT in scope:
            return self.summed_metrics
        if names_function(scope):  # The console's calls come this way, and may have any path.
            return random.choice(candidates)
        if path == "/ready":
            error = self._unready or next(filter(None, await asyncio.gather(*map(_check, candidates))), None)
            return as_problem(Unavailable(error), path) if error else JSONResponse({"status": "OK"})
        if path.startswith("/debug/") and (number := QueryParams(scope["query_string"]).get("replica")) is not None:
            invalid = Invalid(f"replica must be a number from 1 to {len(self._children)}.")
            return self._children.get(number) or as_problem(invalid, path)
        return random.choice(candidates)

    async def summed_metrics(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Respond with the sum of the replicas' metrics. This ASGI app checks no credential."""
        # A scrape that overtook an earlier one would make that one's lower values look like a reset.
        async with self._scraping:
            processes = [child.forwarder for child in self._children.values() if child.forwarder]
            scrapes = await asyncio.gather(*(scrape(it.path, OWN_METRICS, _SCRAPE_SECONDS) for it in processes))
            text = await asyncio.to_thread(self._metrics.add, dict(zip(processes, scrapes, strict=True)))
        await Response(text, media_type=CONTENT_TYPE_LATEST)(scope, receive, send)


def _starting(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
    return as_problem(Unavailable("fnplane is starting."), scope["path"])(scope, receive, send)


async def _check(replica: ASGIApp) -> str | None:
    async with httpx.AsyncClient(transport=httpx.ASGITransport(replica)) as http:
        return await ReadinessClient(http, "invocation").check()
