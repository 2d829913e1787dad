"""Records function calls in three places.

The first is the Prometheus metrics, which have the names that NVCF's dashboards use. The second is the statistics of
recent latency and errors that are kept for each function version. The third is the usage counts of the caller's
account, which include a call only if an instance responded to it.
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

from fnplane_contracts.routing import Route
from fnplane_core.server.metrics import LatencyHistogram
from fnplane_invocation.pipeline.context import CLIENT_CLOSED_REQUEST, RequestContext
from fnplane_invocation.pipeline.meter import UsageMeter
from fnplane_invocation.store import PendingCall
from fnplane_relay.dispatcher import Dispatcher
from fnplane_relay.protocol.call_stats import CallStats, Outcome

_VERSION_LABELS = ["function_id", "function_version_id"]
_IDLE_TTL_SECONDS = 3600


@dataclass
class _VersionMetrics:
    function_id: str
    owner: str
    calls: Counter[str] = field(default_factory=Counter)
    errors: Counter[int] = field(default_factory=Counter)
    latencies: LatencyHistogram = field(default_factory=LatencyHistogram)
    used_at: float = field(default_factory=time.monotonic)


@dataclass
class HandlerMetrics:
    """The metrics of one request handler and HTTP method: the requests in progress, and latencies by status."""

    pending: int = 0
    by_status: defaultdict[int, LatencyHistogram] = field(default_factory=lambda: defaultdict(LatencyHistogram))


class CallMetrics(Collector):
    """A Prometheus collector of function calls, by function version and by HTTP handler.

    It also adds each call to its version's statistics of recent latency and errors. If an instance responded to the
    call and the call is billed, it adds the call to the usage of the caller's account.
    """

    def __init__(self, dispatcher: Dispatcher, meter: UsageMeter) -> None:
        self._meter = meter
        self._stats: defaultdict[str, CallStats] = defaultdict(CallStats)
        self._dispatcher = dispatcher
        self._versions: dict[str, _VersionMetrics] = {}
        self._endpoints: defaultdict[tuple[str, str], HandlerMetrics] = defaultdict(HandlerMetrics)

    def begin(self, handler_name: str, method: str) -> HandlerMetrics:
        endpoint = self._endpoints[method, handler_name]
        endpoint.pending += 1
        return endpoint

    def count_call(self, route: Route, account: str) -> None:
        self._for_route(route).calls[account] += 1

    def end(self, endpoint: HandlerMetrics, context: RequestContext) -> None:
        now = time.monotonic()
        endpoint.pending -= 1
        endpoint.by_status[context.status].observe(now - context.arrived)
        if route := context.route:
            if not context.is_pending:
                outcome = Outcome.ERROR if context.failed else _outcome(context.status, context.instance_responded)
                self._count_end(route.version, self._for_route(route), context.status, now - context.arrived, outcome)
            if context.instance_responded and context.is_billed:
                self._meter.counter(context.account, route, context.generation).requests += 1

    def end_pending(self, pending_call: PendingCall, status: int, seconds: float) -> None:
        """Record the final outcome of a slow call, whose client got a 202 response while the call was still running.

        The replica that records the outcome need not be the one that received the call.
        """
        version_id = str(pending_call.version_id)
        version = self._versions.setdefault(
            version_id, _VersionMetrics(str(pending_call.function_id), pending_call.owner or pending_call.account)
        )
        self._count_end(version_id, version, status, seconds, _outcome(status, instance_responded=True))

    def _count_end(
        self, version_id: str, version: _VersionMetrics, status: int, seconds: float, outcome: Outcome
    ) -> None:
        version.used_at = time.monotonic()
        version.latencies.observe(seconds)
        if status >= 400:
            version.errors[status] += 1
        self._stats[version_id].record(seconds, outcome)

    def take_stats(self) -> dict[str, CallStats]:
        """Return each function version's call statistics since this method last ran, and reset them.

        The result is keyed by version id.
        """
        stats, self._stats = self._stats, defaultdict(CallStats)
        return stats

    async def remove_unused(self) -> None:
        since, pools = time.monotonic() - _IDLE_TTL_SECONDS, self._dispatcher.pools
        self._versions = {
            version_id: version
            for version_id, version in self._versions.items()
            if version.used_at > since or version_id in pools
        }

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("fnplane_dispatcher_up", "Always 1, to distinguish zero load from missing data", 1)
        yield from self._collect_versions()
        yield from self._collect_endpoints()

    def _for_route(self, route: Route) -> _VersionMetrics:
        version = self._versions.get(route.version)
        if version is None:
            version = self._versions[route.version] = _VersionMetrics(str(route.function_id), route.account)
        return version

    def _collect_versions(self) -> Iterator[Metric]:
        # A counter would get the suffix _total, which these two metrics do not have in NVCF.
        calls = UnknownMetricFamily(
            "function_request", "Calls, by the caller's account", labels=[*_VERSION_LABELS, "nca_id"]
        )
        errors = UnknownMetricFamily(
            "app_invocation_error", "Failed calls", labels=[*_VERSION_LABELS, "http_status_code"]
        )
        latency = HistogramMetricFamily(
            "function_request_latency", "Seconds to the end of the response", labels=_VERSION_LABELS
        )
        queued = GaugeMetricFamily(
            "nvcf_function_queue_depth", "Calls queued at this replica", labels=[*_VERSION_LABELS, "nca_id"]
        )
        running = GaugeMetricFamily(
            "fnplane_function_running_calls", "Calls running through this replica", labels=_VERSION_LABELS
        )
        for version_id, version in self._versions.items():
            labels, pool = [version.function_id, version_id], self._dispatcher.pools.get(version_id)
            for account, count in version.calls.items():
                calls.add_metric([*labels, account], count)
            for status, count in version.errors.items():
                errors.add_metric([*labels, str(status)], count)
            latency.add_metric(labels, version.latencies.buckets(), version.latencies.seconds)
            queued.add_metric([*labels, version.owner], len(pool.queue.calls) if pool else 0)
            running.add_metric(labels, len(pool.calls) - len(pool.queue.calls) if pool else 0)
        yield from (calls, errors, latency, queued, running)

    def _collect_endpoints(self) -> Iterator[Metric]:
        name, labels = "axum_http_requests", ["method", "endpoint"]
        pending = GaugeMetricFamily(f"{name}_pending", "Requests in progress at any frontend", labels=labels)
        total = CounterMetricFamily(name, "Completed requests at any frontend", labels=[*labels, "status"])
        duration = HistogramMetricFamily(
            f"{name}_duration_seconds", "Duration of requests at any frontend", labels=[*labels, "status"]
        )
        for key, endpoint in self._endpoints.items():
            pending.add_metric(key, endpoint.pending)
            for status, latencies in endpoint.by_status.items():
                total.add_metric([*key, str(status)], latencies.count)
                duration.add_metric([*key, str(status)], latencies.buckets(), latencies.seconds)
        yield from (pending, total, duration)


def _outcome(status: int, instance_responded: bool) -> Outcome:
    if status < 400:
        return Outcome.OK
    if status == 429:
        return Outcome.ERROR if instance_responded else Outcome.RATE_LIMITED
    if status >= 500:
        return Outcome.ERROR
    return Outcome.CLIENT_ERROR if instance_responded and status != CLIENT_CLOSED_REQUEST else Outcome.OK
