"""Provides the current time, and the ages of timestamps, which stay correct when the wall clock steps (jumps)."""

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
    """A span of monotonic time in which the wall clock did not step."""

    start: float
    end: float
    offset: float
    """The wall clock minus the monotonic clock, in seconds."""


class ClockStepLog:
    """Records the wall clock steps that this process observes, so that it can compute a timestamp's true age."""

    def __init__(self, wall: Callable[[], float] = time.time, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._wall, self._monotonic = wall, monotonic
        now = monotonic()
        self._spans = deque([_SteadySpan(-math.inf, now, wall() - now)], maxlen=_MAX_SPANS)

    def observe(self) -> float:
        """Return the wall time in Unix seconds, and record a step if the clock has jumped since the last reading."""
        before, wall, now = self._monotonic(), self._wall(), self._monotonic()
        last = self._spans[-1]
        seen_until, last.end = last.end, now
        if not before - _MIN_STEP_SECONDS < wall - last.offset < now + _MIN_STEP_SECONDS:
            self._spans.append(_SteadySpan(seen_until, now, wall - now))  # The step happened between two readings.
        return wall

    def stepped_since(self, timestamp: float) -> float:
        """Return the sum of the clock's steps since it last showed `timestamp`, in seconds."""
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

    Use this instead of `now - timestamp` for a duration that must survive a restart. It corrects for wall clock steps
    that happened while this process ran. A step before the process started counts as elapsed time.
    """
    return max(
        timedelta(), (now or utc_now()) - timestamp - timedelta(seconds=_STEP_LOG.stepped_since(timestamp.timestamp()))
    )


def as_stored(time: datetime) -> datetime:
    """Convert a time to UTC and truncate it to milliseconds, the precision that every store keeps."""
    return time.astimezone(UTC).replace(microsecond=time.microsecond // 1000 * 1000)
