"""The Prometheus metrics of workers, which relay calls to instances. The names match NVCF's dashboards."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fnplane_agent.instances.monitor import InstanceMonitor

_PREFIX = "nvcf_worker_service_"
_LABELS = ["function_id", "function_version_id", "instance_id"]


class CallbackCollector(Collector):
    """A Prometheus collector that calls a callback at each scrape to get its metrics."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()


def worker_metrics(monitors: Iterable[InstanceMonitor]) -> Iterator[Metric]:
    """Yield the Prometheus metrics of these function instances, with one series for each instance.

    The metrics cover the concurrency limit, the number of calls, their latency and the number of health checks.
    """
    slots = GaugeMetricFamily(
        _PREFIX + "worker_thread_count_total", "Calls that the instance can handle at once", labels=_LABELS
    )
    busy = CounterMetricFamily(
        _PREFIX + "worker_thread_busy_seconds", "Total time that finished calls held a slot", labels=_LABELS
    )
    started = CounterMetricFamily(_PREFIX + "request", "Calls admitted", labels=_LABELS)
    ended = CounterMetricFamily(_PREFIX + "response", "Calls ended", labels=_LABELS)
    checks = CounterMetricFamily(_PREFIX + "healthcheck", "Health checks made", labels=_LABELS)
    latency = HistogramMetricFamily(
        _PREFIX + "inference_request_latency_seconds", "Time that a call held a slot", labels=_LABELS
    )
    for monitor in monitors:
        launch, latencies = monitor.assignment.launch.as_function(), monitor.worker.latencies
        labels = [str(launch.function_id), str(launch.id), monitor.assignment.instance_id]
        slots.add_metric(labels, launch.max_concurrency)
        busy.add_metric(labels, latencies.seconds)
        started.add_metric(labels, latencies.count + monitor.worker.calls)
        ended.add_metric(labels, latencies.count)
        checks.add_metric(labels, monitor.health.checks)
        latency.add_metric(labels, latencies.buckets(), latencies.seconds)
    yield from (slots, busy, started, ended, checks, latency)
