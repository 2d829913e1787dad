"""Records each call in Prometheus metrics, in recent call statistics and in the usage meter.

The metrics have the names that NVCF's dashboards use.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector

from fnplane_core.clients.api import Route
from fnplane_core.service.metrics import Latencies
from fnplane_invocation.meter import Meter
from fnplane_invocation.relay import Relay
from fnplane_invocation.store import Ticket
from fnplane_relay.dispatcher import Dispatcher
from fnplane_relay.figures import Figures

_VERSION = ["function_id", "function_version_id"]
_FORGET_SECONDS = 3600


@dataclass
class _Version:
    function_id: str
    owner: str
    calls: Counter[str] = field(default_factory=Counter)
    errors: Counter[int] = field(default_factory=Counter)
    latencies: Latencies = field(default_factory=Latencies)
    used_at: float = field(default_factory=time.monotonic)


@dataclass
class Endpoint:
    """The in-flight count and the latencies of one handler and HTTP method."""

    pending: int = 0
    by_status: defaultdict[int, Latencies] = field(default_factory=lambda: defaultdict(Latencies))


class Metrics(Collector):
    def __init__(self, dispatcher: Dispatcher, meter: Meter) -> None:
        self._meter = meter
        self._figures: defaultdict[str, Figures] = defaultdict(Figures)
        self._dispatcher = dispatcher
        self._versions: dict[str, _Version] = {}
        self._endpoints: defaultdict[tuple[str, str], Endpoint] = defaultdict(Endpoint)

    def begin(self, form: str, method: str) -> Endpoint:
        endpoint = self._endpoints[method, form]
        endpoint.pending += 1
        return endpoint

    def count_call(self, route: Route, account: str) -> None:
        self._of(route).calls[account] += 1

    def end(self, endpoint: Endpoint, relay: Relay) -> None:
        now = time.monotonic()
        endpoint.pending -= 1
        endpoint.by_status[relay.status].observe(now - relay.arrived)
        if route := relay.route:
            if not relay.is_pending:
                self._count_end(route.version, self._of(route), relay.status, now - relay.arrived, failed=relay.failed)
            if relay.answered and relay.is_billed:
                self._meter.of(relay.account, route, relay.generation).requests += 1

    def end_pending(self, ticket: Ticket, status: int, seconds: float) -> None:
        """Record the outcome of a call that returned 202, which may have entered through another replica."""
        id = str(ticket.version_id)
        version = self._versions.setdefault(id, _Version(str(ticket.function_id), ticket.owner or ticket.account))
        self._count_end(id, version, status, seconds, failed=False)

    def _count_end(self, id: str, version: _Version, status: int, seconds: float, *, failed: bool) -> None:
        version.used_at = time.monotonic()
        version.latencies.observe(seconds)
        if status >= 400:
            version.errors[status] += 1
        self._figures[id].count(seconds, failed or status >= 500 or status == 429)

    def take_figures(self) -> dict[str, Figures]:
        """Return the statistics gathered since the previous call, by version id, and reset them."""
        figures, self._figures = self._figures, defaultdict(Figures)
        return figures

    async def forget_unused(self) -> None:
        since, lanes = time.monotonic() - _FORGET_SECONDS, self._dispatcher.lanes
        self._versions = {id: it for id, it in self._versions.items() if it.used_at > since or id in lanes}

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("fnplane_dispatcher_up", "Always 1, to distinguish zero load from missing data", 1)
        yield from self._of_versions()
        yield from self._of_endpoints()

    def _of(self, route: Route) -> _Version:
        version = self._versions.get(route.version)
        if version is None:
            version = self._versions[route.version] = _Version(str(route.function_id), route.account)
        return version

    def _of_versions(self) -> Iterator[Metric]:
        # A counter would get the suffix _total, which these two metrics do not have in NVCF.
        calls = UnknownMetricFamily("function_request", "Calls, by the caller's account", labels=[*_VERSION, "nca_id"])
        errors = UnknownMetricFamily("app_invocation_error", "Failed calls", labels=[*_VERSION, "http_status_code"])
        latency = HistogramMetricFamily(
            "function_request_latency", "Seconds to the end of the response", labels=_VERSION
        )
        queued = GaugeMetricFamily(
            "nvcf_function_queue_depth", "Calls queued at this replica", labels=[*_VERSION, "nca_id"]
        )
        running = GaugeMetricFamily(
            "fnplane_function_running_calls", "Calls running through this replica", labels=_VERSION
        )
        for id, version in self._versions.items():
            labels, lane = [version.function_id, id], self._dispatcher.lanes.get(id)
            for account, count in version.calls.items():
                calls.add_metric([*labels, account], count)
            for status, count in version.errors.items():
                errors.add_metric([*labels, str(status)], count)
            latency.add_metric(labels, version.latencies.buckets(), version.latencies.seconds)
            queued.add_metric([*labels, version.owner], len(lane.queue.calls) if lane else 0)
            running.add_metric(labels, len(lane.calls) - len(lane.queue.calls) if lane else 0)
        yield from (calls, errors, latency, queued, running)

    def _of_endpoints(self) -> Iterator[Metric]:
        name, labels = "axum_http_requests", ["method", "endpoint"]
        pending = GaugeMetricFamily(f"{name}_pending", "Requests in progress", labels=labels)
        total = CounterMetricFamily(name, "Completed requests", labels=[*labels, "status"])
        duration = HistogramMetricFamily(f"{name}_duration_seconds", "Request duration", labels=[*labels, "status"])
        for key, endpoint in self._endpoints.items():
            pending.add_metric(key, endpoint.pending)
            for status, latencies in endpoint.by_status.items():
                total.add_metric([*key, str(status)], latencies.count)
                duration.add_metric([*key, str(status)], latencies.buckets(), latencies.seconds)
        yield from (pending, total, duration)
