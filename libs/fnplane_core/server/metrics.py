"""Request metrics: a cheap histogram for function calls, and middleware that times a service's routes."""

import logging
import time
from bisect import bisect_left
from collections import Counter
from functools import partial
from itertools import accumulate

from prometheus_client import CollectorRegistry, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnplane_core.server.problem_details import problem_response

log = logging.getLogger(__name__)

_BUCKET_BOUNDS = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    120.0,
    300.0,
    1200.0,
)


class LatencyHistogram:
    """A latency histogram that is cheap enough to update on every function call.

    The histogram of prometheus_client is too slow for that, because of its locks and label lookups.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._counts = [0] * (len(_BUCKET_BOUNDS) + 1)

    @property
    def count(self) -> int:
        return sum(self._counts)

    def observe(self, seconds: float) -> None:
        self.seconds += seconds
        self._counts[bisect_left(_BUCKET_BOUNDS, seconds)] += 1

    def observe_all(self, seconds: list[float]) -> None:
        self.seconds += sum(seconds)
        for bucket, count in Counter(map(partial(bisect_left, _BUCKET_BOUNDS), seconds)).items():
            self._counts[bucket] += count

    def buckets(self) -> list[tuple[str, float]]:
        """Return the cumulative buckets in the form that `HistogramMetricFamily` takes."""
        return list(zip([*map(str, _BUCKET_BOUNDS), "+Inf"], accumulate(self._counts), strict=True))


class MetricsMiddleware:
    """ASGI middleware that times each request by route and status, and turns unhandled errors into a 500."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "fnplane_http_request_seconds",
            "Time to respond to an API request",
            ["operation", "status"],
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at, status = time.monotonic(), 0

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        except Exception:
            log.exception("A request failed", extra={"path": scope["path"]})
            if not status:
                await problem_response(500, "Something went wrong.", scope["path"], source=None)(
                    scope, receive, send_and_record_status
                )
        operation = getattr(scope.get("route"), "name", "unknown")
        self._seconds.labels(operation, status).observe(time.monotonic() - started_at)
