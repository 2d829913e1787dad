"""Encodes logs, metrics and spans as OTLP protobuf. Import this only when needed, as protobuf is slow to load."""

import time
from collections.abc import Iterable, Mapping

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1 import metrics_pb2
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status, TracesData
from prometheus_client.metrics_core import Metric
from prometheus_client.samples import Sample

from fnplane_agent.logs.reading import LogLine
from fnplane_relay.protocol.tracing import OwnerSpan

_SCOPE = InstrumentationScope(name="fnplane")
_CUMULATIVE = metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE


class OtlpEncoder:
    """Builds the bodies of OTLP export requests for one instance.

    It serialises OTLP's data messages, such as `LogsData`, instead of its request messages, such as
    `ExportLogsServiceRequest`. The two have the same wire format.
    """

    def __init__(self, resource: Mapping[str, str]) -> None:
        self._resource = Resource(attributes=_attributes(resource))
        self._start_time_ns = time.time_ns()

    def logs(self, lines: Iterable[LogLine]) -> bytes:
        data = LogsData()
        records = data.resource_logs.add(resource=self._resource).scope_logs.add(scope=_SCOPE).log_records
        for line in lines:
            records.add(time_unix_nano=line.time_ns).body.string_value = line.text
        return bytes(data.SerializeToString())

    def spans(self, spans: Iterable[OwnerSpan]) -> bytes:
        data = TracesData()
        records = data.resource_spans.add(resource=self._resource).scope_spans.add(scope=_SCOPE).spans
        for span in spans:
            records.add(
                name=span.name,
                kind=Span.SPAN_KIND_SERVER,
                trace_id=span.trace_id,
                span_id=span.id,
                parent_span_id=span.parent_id,
                start_time_unix_nano=span.started_ns,
                end_time_unix_nano=span.ended_ns,
                attributes=_attributes(span.attributes),
                status=Status(code=Status.STATUS_CODE_ERROR) if span.failed else None,
            )
        return bytes(data.SerializeToString())

    def metrics(self, families: Iterable[Metric]) -> bytes:
        """Encode Prometheus metric families as an OTLP request body. Each family must have exactly one time series."""
        data = metrics_pb2.MetricsData()
        records = data.resource_metrics.add(resource=self._resource).scope_metrics.add(scope=_SCOPE).metrics
        for family in families:
            metric, last = records.add(name=family.name, description=family.documentation), family.samples[-1]
            point = {
                "attributes": _attributes(last.labels),
                "start_time_unix_nano": self._start_time_ns,
                "time_unix_nano": time.time_ns(),
            }
            if family.type == "histogram":
                metric.histogram.aggregation_temporality = _CUMULATIVE
                metric.histogram.data_points.add(**point, **_histogram_fields(family.samples))
            elif family.type == "counter":
                metric.sum.aggregation_temporality, metric.sum.is_monotonic = _CUMULATIVE, True
                metric.sum.data_points.add(**point, as_double=last.value)
            else:
                metric.gauge.data_points.add(**point, as_double=last.value)
        return bytes(data.SerializeToString())


def _histogram_fields(samples: list[Sample]) -> dict[str, object]:
    """Convert a Prometheus histogram, whose buckets are cumulative, to OTLP's fields, whose buckets are not."""
    buckets = {float(sample.labels["le"]): int(sample.value) for sample in samples if "le" in sample.labels}
    cumulative = list(buckets.values())
    return {
        "explicit_bounds": list(buckets)[:-1],
        "bucket_counts": [count - previous for previous, count in zip([0, *cumulative], cumulative, strict=False)],
        "count": cumulative[-1],
        "sum": next(sample.value for sample in samples if sample.name.endswith("_sum")),
    }


def _attributes(values: Mapping[str, str | int]) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=AnyValue(int_value=value) if isinstance(value, int) else AnyValue(string_value=value))
        for key, value in values.items()
    ]
