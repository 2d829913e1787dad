"""Reads each function's load from a PromQL store, such as Prometheus, that scrapes the `invocation` service.

This is an alternative to the load reports that `invocation` publishes on the message bus.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from math import ceil, inf
from uuid import UUID

from prometheus_client import Counter

from fnplane_autoscaler.load_history import LoadReading
from fnplane_autoscaler.settings import Settings
from fnplane_autoscaler.timeseries import Series, TimeseriesClient
from fnplane_contracts.errors import Unavailable

_MAX_TOLERATED_FAILURES = 2
_STALE_AFTER_POLLS = 3


def build_query(labels: Mapping[str, str], window: int) -> str:
    """Return one PromQL query for the load of all function versions.

    The label `signal` says what each series measures.
    """
    selector = "{" + ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items()) + "}"
    range_selector = f"{selector}[{window}s]"
    per_version = {
        "queued": f"nvcf_function_queue_depth{selector}",
        "running": f"fnplane_function_running_calls{selector}",
        "mean_queued": f"avg_over_time(nvcf_function_queue_depth{range_selector})",
        "mean_running": f"avg_over_time(fnplane_function_running_calls{range_selector})",
        "busy": f"rate(function_request_latency_sum{range_selector})",
        # A counter's first sample is already 1, so `increase` alone would miss a version's first call.
        "arrivals": f"(function_request{selector} unless function_request{selector} offset {window}s)"
        f" or increase(function_request{range_selector})",
    }
    signals = {name: f"sum by (function_version_id) ({series})" for name, series in per_version.items()}
    # Count the dispatchers that are being scraped now, and have enough samples for a rate.
    signals["live"] = (
        f"count(fnplane_dispatcher_up{selector} and count_over_time(fnplane_dispatcher_up{range_selector}) > 1)"
    )
    return " or ".join(f'label_replace({query}, "signal", "{name}", "", "")' for name, query in signals.items())


def parse_readings(results: list[Series]) -> dict[UUID, LoadReading] | None:
    """Return each function version's load from the result of the PromQL query.

    Return None if the result shows that no `invocation` replica is being scraped. The load is then unknown, and the
    functions must not be treated as idle.
    """
    if not any(series.metric.get("signal") == "live" for series in results):
        return None
    versions: defaultdict[UUID, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for series in results:
        with suppress(KeyError, ValueError):
            versions[UUID(series.metric["function_version_id"])][series.metric["signal"]] = series.latest
    return {id: _reading_from_signals(signals) for id, signals in versions.items()}


def _reading_from_signals(signals: Mapping[str, float]) -> LoadReading:
    # The gauges miss calls that fit between two scrapes, but the latency sum includes them. That sum adds a long call's
    # whole duration when the call ends, so it is capped at the number of arrivals.
    mean = max(signals["mean_queued"] + signals["mean_running"], min(signals["busy"], signals["arrivals"]))
    return LoadReading(max(ceil(signals["queued"] + signals["running"]), int(signals["arrivals"] > 0)), mean)


class PromqlSource:
    """Polls a Prometheus-compatible server, and keeps the latest load of every function version."""

    def __init__(self, settings: Settings, client: TimeseriesClient, queries: Counter) -> None:
        self._query = build_query(settings.timeseries_db_labels, settings.timeseries_db_window_seconds)
        self._fresh_seconds = _STALE_AFTER_POLLS * settings.timeseries_db_poll_seconds
        self._client = client
        self._queries = queries
        self._readings: dict[UUID, LoadReading] = {}
        self._read_at = -inf
        self._failures = 0

    def read(self, version_id: UUID) -> LoadReading | None:
        """Return a function version's latest load, or None if the metrics server has returned no recent data.

        If there is recent data but the version is not in it, the version's load is zero.
        """
        age = time.monotonic() - self._read_at
        return replace(self._readings.get(version_id, LoadReading()), age=age) if age < self._fresh_seconds else None

    async def poll(self, on_load: Callable[[UUID], None]) -> None:
        """Read the current load with a PromQL query, and call `on_load` for each function version that has calls."""
        try:
            readings = parse_readings(await self._client.query(self._query))
        except Exception:
            self._queries.labels("failed").inc()
            self._failures += 1
            # Tolerate a brief outage, which would otherwise reset the idle time.
            if self._failures > _MAX_TOLERATED_FAILURES:
                self._read_at = -inf
            raise
        self._failures = 0
        self._queries.labels("empty" if readings is None else "ok").inc()
        if readings is None:
            self._read_at = -inf
            raise Unavailable(
                "The PromQL store has no recent fnplane_dispatcher_up, so every count is held at its current value."
            )
        self._readings, self._read_at = readings, time.monotonic()
        for version_id, reading in readings.items():
            if reading.calls:
                on_load(version_id)
