"""Wall-clock time, as something that can be passed in, and ages that a step of that clock does not change."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]

_LEAST_STEP_SECONDS = 1.0
_STEPS_KEPT = 64


@dataclass
class _Stretch:
    """A span of monotonic time in which the wall clock did not step."""

    start: float
    end: float
    offset: float
    """The wall clock less the monotonic one."""


class StepLog:
    """Records the steps of the wall clock that this process sees, so that it can tell how old a wall-clock stamp is."""

    def __init__(self, wall: Callable[[], float] = time.time, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._wall, self._monotonic = wall, monotonic
        now = monotonic()
        self._stretches = deque([_Stretch(-math.inf, now, wall() - now)], maxlen=_STEPS_KEPT)

    def observe(self) -> float:
        """Read the wall clock, in seconds."""
        before, wall, now = self._monotonic(), self._wall(), self._monotonic()
        last = self._stretches[-1]
        seen_until, last.end = last.end, now
        if not before - _LEAST_STEP_SECONDS < wall - last.offset < now + _LEAST_STEP_SECONDS:
            self._stretches.append(_Stretch(seen_until, now, wall - now))  # The step came between two readings.
        return wall

    def stepped_since(self, stamp: float) -> float:
        """Return the sum of the steps since the wall clock last showed `stamp`, in seconds."""
        self.observe()
        for stretch in reversed(self._stretches):
            if stretch.start - _LEAST_STEP_SECONDS <= stamp - stretch.offset <= stretch.end + _LEAST_STEP_SECONDS:
                return self._stretches[-1].offset - stretch.offset
        return 0.0  # This clock never showed it, so it is from a machine whose clock was right.


_STEPS = StepLog()


def utc_now() -> datetime:
    return as_stored(datetime.fromtimestamp(_STEPS.observe(), UTC))


def age(stamp: datetime, now: datetime | None = None) -> timedelta:
    """Return the time that has really passed since a stamp, which may be another process's. It is never negative.

    Use it in place of `now - stamp` for a duration that must survive a restart. It corrects for the steps that
    the wall clock has made while this process ran. One made before it started looks like time that has passed.
    """
    return max(timedelta(), (now or utc_now()) - stamp - timedelta(seconds=_STEPS.stepped_since(stamp.timestamp())))


def as_stored(time: datetime) -> datetime:
    """In UTC and to the millisecond, which is what every store can keep."""
    return time.astimezone(UTC).replace(microsecond=time.microsecond // 1000 * 1000)
