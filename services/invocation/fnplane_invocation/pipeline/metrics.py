"""Records each finished request once, and derives three things from the records.

The first is the Prometheus metrics, which have the names that NVCF's dashboards use. The second is the statistics of
recent latency and errors that are kept for each function version. The third is the usage counts of the caller's
account, which include a call only if an instance responded to it.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from http import HTTPMethod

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
_METHODS = frozenset(HTTPMethod.__members__)


@dataclass
class _VersionMetrics:
    function_id: str
    owner: str
    calls: Counter[str] = field(default_factory=Counter)
    errors: Counter[int] = field(default_factory=Counter)
    latencies: LatencyHistogram = field(default_factory=LatencyHistogram)
    used_at: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class _Batch:
    """The durations of finished requests that agree in everything else that is counted."""

    endpoint: tuple[str, str]
    status: int
    outcome: Outcome | None
    """None for a call that has returned 202, whose outcome is counted when its result is stored."""
    route: Route | None
    first_route: Route | None
    account: str
    generation: int
    is_billed: bool
    seconds: list[float] = field(default_factory=list)

    @classmethod
    def like(cls, context: RequestContext, endpoint: str) -> "_Batch":
        outcome = Outcome.ERROR if context.failed else _outcome(context.status, context.instance_responded)
        return cls(
            _endpoint_labels(context, endpoint),
            context.status,
            None if context.is_pending else outcome,
            context.route,
            context.first_route,
            context.account,
            context.generation,
            context.instance_responded and context.is_billed,
        )


class CallMetrics(Collector):
    """A Prometheus collector of function calls, by function version and by endpoint.

    A call only appends its duration to a batch. The batches are added to the metrics, the statistics and the usage
    whenever one of those is read.
    """

    def __init__(self, dispatcher: Dispatcher, meter: UsageMeter) -> None:
        self.open: dict[RequestContext, str] = {}
        """The requests in progress, each with the name of its endpoint."""
        self._meter = meter
        self._dispatcher = dispatcher
        self._batches: dict[tuple[object, ...], _Batch] = {}
        self._stats: defaultdict[str, CallStats] = defaultdict(CallStats)
        self._versions: dict[str, _VersionMetrics] = {}
        self._endpoints: defaultdict[tuple[str, str, int], LatencyHistogram] = defaultdict(LatencyHistogram)
        meter.before_save = self._add_batches

    def record(self, context: RequestContext) -> None:
        """Record that a request in `open` has ended."""
        endpoint = self.open.pop(context)
        key = (
            endpoint,
            context.scope["method"],
            context.status,
            id(context.route),  # The batch refers to both routes, so their ids are not reused while it exists.
            id(context.first_route),
            context.account,
            context.generation,
            context.instance_responded,
            context.failed,
            context.is_pending,
        )
        batch = self._batches.get(key) or self._batches.setdefault(key, _Batch.like(context, endpoint))
        batch.seconds.append(time.monotonic() - context.arrived)

    def _add_batches(self) -> None:
        batches, self._batches = self._batches, {}
        for batch in batches.values():
            self._endpoints[*batch.endpoint, batch.status].observe_all(batch.seconds)
            if batch.first_route:
                self._for_route(batch.first_route).calls[batch.account] += len(batch.seconds)
            if (route := batch.route) and batch.outcome:
                self._count_ends(route.version, self._for_route(route), batch.status, batch.seconds, batch.outcome)
            if route and batch.is_billed:
                self._meter.counter(batch.account, route, batch.generation).requests += len(batch.seconds)

    def end_pending(self, pending_call: PendingCall, status: int, seconds: float) -> None:
        """Record the final outcome of a slow call, whose client got a 202 response while the call was still running.

        The replica that records the outcome need not be the one that received the call.
        """
        version_id = str(pending_call.version_id)
        version = self._versions.setdefault(
            version_id, _VersionMetrics(str(pending_call.function_id), pending_call.owner or pending_call.account)
        )
        self._count_ends(version_id, version, status, [seconds], _outcome(status, instance_responded=True))

    def _count_ends(
        self, version_id: str, version: _VersionMetrics, status: int, seconds: list[float], outcome: Outcome
    ) -> None:
        version.used_at = time.monotonic()
        version.latencies.observe_all(seconds)
        if status >= 400:
            version.errors[status] += len(seconds)
        self._stats[version_id].record(seconds, outcome)

    def take_stats(self) -> dict[str, CallStats]:
        """Return each function version's call statistics since this method last ran, and reset them.

        The result is keyed by version id.
        """
        self._add_batches()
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
        self._add_batches()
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
        open_calls: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for context in self.open:
            if route := context.first_route:
                self._for_route(route)
                open_calls[route.version][context.account] += 1
        for version_id, version in self._versions.items():
            labels, pool = [version.function_id, version_id], self._dispatcher.pools.get(version_id)
            for account, count in (version.calls + open_calls[version_id]).items():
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
        in_progress = Counter(_endpoint_labels(context, endpoint) for context, endpoint in self.open.items())
        for (method, endpoint, status), latencies in self._endpoints.items():
            in_progress.setdefault((method, endpoint), 0)
            total.add_metric([method, endpoint, str(status)], latencies.count)
            duration.add_metric([method, endpoint, str(status)], latencies.buckets(), latencies.seconds)
        for key, count in in_progress.items():
            pending.add_metric(key, count)
        yield from (pending, total, duration)


def _endpoint_labels(context: RequestContext, endpoint: str) -> tuple[str, str]:
    # A client can invent methods, and each would add series for good.
    method = context.scope["method"]
    return method if method in _METHODS else "OTHER", endpoint


def _outcome(status: int, instance_responded: bool) -> Outcome:
    if status < 400:
        return Outcome.OK
    if status == 429:
        return Outcome.ERROR if instance_responded else Outcome.RATE_LIMITED
    if status >= 500:
        return Outcome.ERROR
    return Outcome.CLIENT_ERROR if instance_responded and status != CLIENT_CLOSED_REQUEST else Outcome.OK
