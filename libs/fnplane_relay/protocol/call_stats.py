"""Latency and error statistics of finished calls, which each `invocation` replica publishes once a second."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from itertools import islice

import msgspec

from fnplane_core.bus import Bus, Subscription

_SUBJECT = "relay.v1.figures"
_VERSIONS_PER_MESSAGE = 500
_BUCKET_RATIO = 1.1
_BUCKET_BOUNDS = [0.0001 * _BUCKET_RATIO**power for power in range(220)]
"""The upper bounds of the latency histogram's buckets, in seconds. The largest is more than a day.

Processes exchange counts by bucket index, so all releases must use the same bounds.
"""


class Outcome(Enum):
    """How a call ended."""

    OK = auto()
    ERROR = auto()
    """Its status was 5xx, or 429 from the function, or it failed after its response had started."""
    RATE_LIMITED = auto()
    """It got 429 without reaching an instance."""
    CLIENT_ERROR = auto()
    """The function answered with a 4xx status other than 429."""


class CallStats(msgspec.Struct, gc=False):
    """The error counts and the latency histogram of one function version's finished calls."""

    errors: int = 0
    """The number of calls whose outcome is `ERROR` or `RATE_LIMITED`."""
    latencies: dict[int, int] = {}
    """The number of calls in each latency bucket, by bucket index.

    Counts are kept instead of percentiles, because the counts of several processes can be added together.
    """
    rate_limited: int = 0
    client_errors: int = 0

    @property
    def calls(self) -> int:
        return sum(self.latencies.values())

    def record(self, seconds: list[float], outcome: Outcome) -> None:
        """Count calls that had the same outcome, given the duration of each."""
        for bucket, calls in Counter(map(partial(bisect_left, _BUCKET_BOUNDS), seconds)).items():
            self.latencies[bucket] = self.latencies.get(bucket, 0) + calls
        self.errors += len(seconds) * (outcome in (Outcome.ERROR, Outcome.RATE_LIMITED))
        self.rate_limited += len(seconds) * (outcome is Outcome.RATE_LIMITED)
        self.client_errors += len(seconds) * (outcome is Outcome.CLIENT_ERROR)

    def merge(self, other: "CallStats") -> None:
        self.errors += other.errors
        self.rate_limited += other.rate_limited
        self.client_errors += other.client_errors
        for bucket, calls in other.latencies.items():
            self.latencies[bucket] = self.latencies.get(bucket, 0) + calls

    def calls_slower_than(self, milliseconds: float) -> int:
        return sum(calls for bucket, calls in self.latencies.items() if _middle_ms(bucket) > milliseconds)

    def percentile_ms(self, percentile: int) -> float | None:
        """Return a latency percentile in milliseconds, accurate to 5%, or None if there were no calls."""
        remaining = self.calls * percentile
        for bucket, calls in sorted(self.latencies.items()):
            if (remaining := remaining - 100 * calls) <= 0:
                return _middle_ms(bucket)
        return None


def _middle_ms(bucket: int) -> float:
    return float(f"{1000 * _BUCKET_BOUNDS[0] * _BUCKET_RATIO ** (bucket - 0.5):.3g}")


def publish(bus: Bus, by_version: dict[str, CallStats]) -> None:
    """Publish each function version's error count and latency histogram on the bus.

    If there are many versions, they are split over several messages.
    """
    items = iter(by_version.items())
    while batch := dict(islice(items, _VERSIONS_PER_MESSAGE)):
        bus.publish(_SUBJECT, msgspec.msgpack.encode(batch))


def listen(bus: Bus, on_stats: Callable[[dict[str, CallStats]], None]) -> Subscription:
    """Subscribe to the latency and error statistics that the `invocation` replicas publish.

    `on_stats` is called for each message, with a dictionary from function version id to statistics.
    """
    return bus.subscribe(_SUBJECT, lambda it: on_stats(msgspec.msgpack.decode(it.data, type=dict[str, CallStats])))
