"""Provides the current time, and computes how old a timestamp is.

The computed age stays correct when the wall clock steps, that is, jumps forward or back.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]

_MIN_STEP_SECONDS = 1.0
_MAX_SPANS = 64


@dataclass
class _SteadySpan:
    """A period, measured on the monotonic clock, during which the wall clock did not jump."""

    start: float
    end: float
    offset: float
    """The wall clock minus the monotonic clock, in seconds."""


class ClockStepLog:
    """Records each jump (or step) of the wall clock that this process observes.

    The record is used to compute a timestamp's true age. That age is `now - timestamp`, minus the jumps that have
    happened since the timestamp.
    """

    def __init__(self, wall: Callable[[], float] = time.time, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._wall, self._monotonic = wall, monotonic
        now = monotonic()
        self._spans = deque([_SteadySpan(-math.inf, now, wall() - now)], maxlen=_MAX_SPANS)

    def observe(self) -> float:
        """Return the wall time in Unix seconds. If the clock has jumped since the last call, record that jump."""
        before, wall, now = self._monotonic(), self._wall(), self._monotonic()
        last = self._spans[-1]
        seen_until, last.end = last.end, now
        if not before - _MIN_STEP_SECONDS < wall - last.offset < now + _MIN_STEP_SECONDS:
            self._spans.append(_SteadySpan(seen_until, now, wall - now))  # The step happened between two readings.
        return wall

    def stepped_since(self, timestamp: float) -> float:
        """Return the net seconds by which the wall clock has jumped since it last showed `timestamp`.

        Forward jumps count as positive. If this process never saw its clock at that time, as with a timestamp from
        before it started, the result is 0.
        """
        self.observe()
        for span in reversed(self._spans):
            if span.start - _MIN_STEP_SECONDS <= timestamp - span.offset <= span.end + _MIN_STEP_SECONDS:
                return self._spans[-1].offset - span.offset
        return 0.0  # This clock never showed that time, so assume it came from a machine with a correct clock.


_STEP_LOG = ClockStepLog()


def utc_now() -> datetime:
    """Return the current UTC time, truncated to milliseconds."""
    return as_stored(datetime.fromtimestamp(_STEP_LOG.observe(), UTC))


def age(timestamp: datetime, now: datetime | None = None) -> timedelta:
    """Return the real time elapsed since a timestamp, which may come from another process. Never negative.

    For a duration that must survive a restart, store a timestamp and use this function instead of `now - timestamp`. It
    subtracts any jumps of the wall clock that happened while this process ran. A jump before the process started cannot
    be detected, and counts as elapsed time.
    """
    return max(
        timedelta(), (now or utc_now()) - timestamp - timedelta(seconds=_STEP_LOG.stepped_since(timestamp.timestamp()))
    )


def as_stored(time: datetime) -> datetime:
    """Convert a time to UTC and truncate it to milliseconds, the precision that every store keeps."""
    return time.astimezone(UTC).replace(microsecond=time.microsecond // 1000 * 1000)
