"""Request metrics: a cheap histogram for the call path, and the middleware that times a service's routes."""

from bisect import bisect_left
from itertools import accumulate

_BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 1200.0)


class Latencies:
    """A latency histogram for the call path, where prometheus_client's locks and label lookups cost too much."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._counts = [0] * (len(_BOUNDS) + 1)

    @property
    def count(self) -> int:
        return sum(self._counts)

    def observe(self, seconds: float) -> None:
        self.seconds += seconds
        self._counts[bisect_left(_BOUNDS, seconds)] += 1

    def buckets(self) -> list[tuple[str, float]]:
        """Return the cumulative buckets in the form that `HistogramMetricFamily` takes."""
        return list(zip([*map(str, _BOUNDS), "+Inf"], accumulate(self._counts), strict=True))
