"""The LLM frontend's Prometheus metrics, under the names that NVCF's dashboards use."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fnplane_core.service.metrics import Latencies
from fnplane_invocation.llm.prompts import Endpoint

_FORGET_SECONDS = 3600


@dataclass(slots=True)
class Tally:
    """The metrics of one function's calls to one OpenAI endpoint."""

    by_status: defaultdict[int, Latencies] = field(default_factory=lambda: defaultdict(Latencies))
    first_tokens: Latencies = field(default_factory=Latencies)
    tokens: defaultdict[tuple[str, bool], int] = field(default_factory=lambda: defaultdict(int))
    """Token counts, by token type (`prompt` or `completion`) and by whether the caller streamed."""
    used_at: float = 0.0


class LlmMetrics(Collector):
    def __init__(self) -> None:
        self._tallies: defaultdict[tuple[Endpoint, str], Tally] = defaultdict(Tally)

    def of(self, endpoint: Endpoint, function_id: str) -> Tally:
        tally = self._tallies[endpoint, function_id]
        tally.used_at = time.monotonic()
        return tally

    def forget_unused(self) -> None:
        since = time.monotonic() - _FORGET_SECONDS
        for key in [key for key, tally in self._tallies.items() if tally.used_at < since]:
            del self._tallies[key]

    def collect(self) -> Iterator[Metric]:
        name, http, model = "llm_api_gateway", ["route", "function_id", "method", "status"], ["endpoint", "function_id"]
        total = CounterMetricFamily(f"{name}_http_requests", "Completed requests", labels=http)
        duration = HistogramMetricFamily(f"{name}_http_request_duration_seconds", "Request duration", labels=http)
        tokens = CounterMetricFamily(
            f"{name}_llm_tokens", "Tokens reported by model servers", labels=[*model, "token_type", "stream"]
        )
        first = HistogramMetricFamily(
            f"{name}_stream_first_token_seconds", "Time to first token, including queue time", labels=model
        )
        for (endpoint, function_id), tally in self._tallies.items():
            key = [endpoint.value, function_id]
            for status, latencies in tally.by_status.items():
                total.add_metric([*key, "POST", str(status)], latencies.count)
                duration.add_metric([*key, "POST", str(status)], latencies.buckets(), latencies.seconds)
            for (kind, streamed), count in tally.tokens.items():
                tokens.add_metric([*key, kind, str(streamed).lower()], count)
            if tally.first_tokens.count:
                first.add_metric(key, tally.first_tokens.buckets(), tally.first_tokens.seconds)
        yield from (total, duration, tokens, first)
