"""Adds up the Prometheus metrics of several processes, so that they read as those of one process."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

_RETENTION_SECONDS = 3600  # As long as a process keeps an idle series.
_NOT_ADDITIVE = ("_created", "process_start_time_seconds", "fnplane_dispatcher_up")
"""The endings of the names of gauges whose sum would mean nothing. The lowest value is reported."""

_Samples = dict[str, dict[str, float]]
"""One process's values, by metric name and then by series."""


@dataclass
class _Metric:
    comments: str
    is_gauge: bool
    totals: dict[str, float] = field(default_factory=dict)
    seen_at: dict[str, float] = field(default_factory=dict)


class MetricsSum:
    """Sums scrapes of a changing set of processes, in Prometheus's text format.

    A gauge is the sum over the live processes. Every other series grows by what it has grown in each process since the
    previous scrape. So it never falls when a process ends or drops the series, which Prometheus would take for a reset.

    The text is split by hand, because the parser of prometheus_client is many times slower. That works because all the
    processes write a series in the same way.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._metrics: dict[str, _Metric] = {}
        self._previous: dict[Hashable, _Samples] = {}

    def add(self, scrapes: Mapping[Hashable, str | None]) -> str:
        """Take a scrape of each live process, and return the sums. None stands for a process that did not respond."""
        now, previous = self._clock(), self._previous
        self._previous = {
            process: previous.get(process, {}) if text is None else self._parse(text)
            for process, text in scrapes.items()
        }
        lines = []
        for name, metric in self._metrics.items():
            if metric.is_gauge:
                metric.totals = {}
            for process, samples in self._previous.items():
                before = previous.get(process, {}).get(name, {})
                for series, value in samples.get(name, {}).items():
                    total, metric.seen_at[series] = metric.totals.get(series), now
                    if not metric.is_gauge and value >= before.get(series, 0):
                        value -= before.get(series, 0)
                    if total is not None:
                        value = min(total, value) if name.endswith(_NOT_ADDITIVE) else total + value
                    metric.totals[series] = value
            metric.seen_at = {series: at for series, at in metric.seen_at.items() if now - at < _RETENTION_SECONDS}
            metric.totals = {series: total for series, total in metric.totals.items() if series in metric.seen_at}
            lines.append(metric.comments)
            lines += (f"{series} {total}\n" for series, total in metric.totals.items())
        return "".join(lines)

    def _parse(self, text: str) -> _Samples:
        samples: _Samples = {}
        values: dict[str, float] = {}
        description = ""
        for line in text.split("\n"):
            if line.startswith("# HELP "):
                description = line
            elif line.startswith("# TYPE "):
                name, _, kind = line.removeprefix("# TYPE ").rpartition(" ")
                self._metrics.setdefault(name, _Metric(f"{description}\n{line}\n", kind == "gauge"))
                values = samples.setdefault(name, {})
            elif line:
                series, _, value = line.rpartition(" ")
                values[series] = float(value)
        return samples
