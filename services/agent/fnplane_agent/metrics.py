"""The workers' metrics, under the names that NVCF's dashboards use."""

from collections.abc import Iterator, Mapping

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fnplane_agent.instance import Instance

_NAME = "nvcf_worker_service_"
_LABELS = ["function_id", "function_version_id", "instance_id"]


class WorkerMetrics(Collector):
    def __init__(self, instances: Mapping[str, Instance]) -> None:
        self._instances = instances

    def collect(self) -> Iterator[Metric]:
        slots = GaugeMetricFamily(_NAME + "worker_thread_count_total", "Slots", labels=_LABELS)
        busy = CounterMetricFamily(_NAME + "worker_thread_busy_seconds", "Slot time of ended calls", labels=_LABELS)
        begun = CounterMetricFamily(_NAME + "request", "Calls admitted", labels=_LABELS)
        ended = CounterMetricFamily(_NAME + "response", "Calls ended", labels=_LABELS)
        checks = CounterMetricFamily(_NAME + "healthcheck", "Health checks made", labels=_LABELS)
        latency = HistogramMetricFamily(_NAME + "inference_request_latency_seconds", "Time in a slot", labels=_LABELS)
        for id, instance in self._instances.items():
            if instance.worker and instance.health and not instance.has_ended:
                launch, latencies = instance.assignment.launch, instance.worker.latencies
                labels = [str(launch.function_id), str(launch.version_id), id]
                slots.add_metric(labels, launch.max_concurrency)
                busy.add_metric(labels, latencies.seconds)
                begun.add_metric(labels, latencies.count + instance.worker.calls)
                ended.add_metric(labels, latencies.count)
                checks.add_metric(labels, instance.health.checks)
                latency.add_metric(labels, latencies.buckets(), latencies.seconds)
        yield from (slots, busy, begun, ended, checks, latency)
