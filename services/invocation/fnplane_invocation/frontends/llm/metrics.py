"""The LLM frontend's Prometheus metrics, under the names that NVCF's dashboards use."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fnplane_core.server.metrics import LatencyHistogram
from fnplane_invocation.frontends.llm.prompts import OpenAiEndpoint

_IDLE_TTL_SECONDS = 3600


@dataclass(slots=True)
class EndpointMetrics:
    """The metrics of one function's calls to one OpenAI endpoint."""

    by_status: defaultdict[int, LatencyHistogram] = field(default_factory=lambda: defaultdict(LatencyHistogram))
    time_to_first_token: LatencyHistogram = field(default_factory=LatencyHistogram)
    tokens: defaultdict[tuple[str, bool], int] = field(default_factory=lambda: defaultdict(int))
    """Token counts, by token type (`prompt` or `completion`) and by whether the caller streamed."""
    used_at: float = 0.0


class LlmMetrics(Collector):
    """A Prometheus collector of LLM requests, tokens and times to first token, by endpoint and function."""

    def __init__(self) -> None:
        self._by_endpoint: defaultdict[tuple[OpenAiEndpoint, str], EndpointMetrics] = defaultdict(EndpointMetrics)

    def for_endpoint(self, endpoint: OpenAiEndpoint, function_id: str) -> EndpointMetrics:
        metrics = self._by_endpoint[endpoint, function_id]
        metrics.used_at = time.monotonic()
        return metrics

    def remove_unused(self) -> None:
        since = time.monotonic() - _IDLE_TTL_SECONDS
        for key in [key for key, metrics in self._by_endpoint.items() if metrics.used_at < since]:
            del self._by_endpoint[key]

    def collect(self) -> Iterator[Metric]:
        name = "llm_api_gateway"
        http_labels, model_labels = ["route", "function_id", "method", "status"], ["endpoint", "function_id"]
        total = CounterMetricFamily(f"{name}_http_requests", "Completed LLM requests", labels=http_labels)
        duration = HistogramMetricFamily(
            f"{name}_http_request_duration_seconds", "Duration of LLM requests", labels=http_labels
        )
        tokens = CounterMetricFamily(
            f"{name}_llm_tokens", "Tokens reported by model servers", labels=[*model_labels, "token_type", "stream"]
        )
        first = HistogramMetricFamily(
            f"{name}_stream_first_token_seconds", "Time to first token, including queue time", labels=model_labels
        )
        for (endpoint, function_id), metrics in self._by_endpoint.items():
            key = [endpoint.value, function_id]
            for status, latencies in metrics.by_status.items():
                total.add_metric([*key, "POST", str(status)], latencies.count)
                duration.add_metric([*key, "POST", str(status)], latencies.buckets(), latencies.seconds)
            for (token_type, streamed), count in metrics.tokens.items():
                tokens.add_metric([*key, token_type, str(streamed).lower()], count)
            if metrics.time_to_first_token.count:
                first.add_metric(key, metrics.time_to_first_token.buckets(), metrics.time_to_first_token.seconds)
        yield from (total, duration, tokens, first)
