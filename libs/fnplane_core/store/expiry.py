"""The time by which expired data is destroyed."""

import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from fnplane_core.clock import as_stored

_HOLD_SECONDS = 86400
_DRIFT_SECONDS = 1


def _uptime() -> float:
    """Monotonic seconds. On Linux they include those for which the machine was suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class ExpiryClock:
    """Tells the wall time, but follows a forward step only once it has lasted for a day.

    A clock that jumps ahead and is then corrected therefore destroys nothing. A backward step is followed at once.
    """

    def __init__(self, wall: Callable[[], float] = time.time, uptime: Callable[[], float] = _uptime) -> None:
        self._wall = wall
        self._uptime = uptime
        self._offsets: deque[tuple[float, float]] = deque()
        """How far the wall clock was ahead of the uptime, and when that was last seen. Both rise along the queue."""
        self.now()

    def now(self) -> datetime:
        wall, uptime = self._wall(), self._uptime()
        offset, offsets = wall - uptime, self._offsets
        while offsets and offsets[-1][0] > offset - _DRIFT_SECONDS:
            offsets.pop()
        offsets.append((offset, uptime))
        while offsets[0][1] < uptime - _HOLD_SECONDS:
            offsets.popleft()
        return as_stored(datetime.fromtimestamp(wall - (offset - offsets[0][0]), UTC))

    def for_reuse(self) -> datetime:
        """The time by which a row must have expired for a new one to take its key.

        It follows the first day of a step at once, or a clock that was rightly put forward would hold up writes.
        """
        wall = as_stored(datetime.fromtimestamp(self._wall(), UTC))
        return min(wall, self.now() + timedelta(seconds=_HOLD_SECONDS))
