"""Request metrics: a cheap histogram for the call path, and the middleware that times a service's routes."""

import logging
import time

from prometheus_client import CollectorRegistry, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnplane_core.service.problems import problem

log = logging.getLogger(__name__)


class Observed:
    """ASGI middleware that times each request by route and status, and turns unhandled errors into a 500."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "fnplane_http_request_seconds", "Time to answer a route", ["operation", "status"], registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 0

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            log.exception("A request failed", extra={"path": scope["path"]})
            if not status:
                await problem(500, "Something went wrong.", scope["path"], source=None)(scope, receive, note_status)
        operation = getattr(scope.get("route"), "name", "unknown")
        self._seconds.labels(operation, status).observe(time.monotonic() - began)
