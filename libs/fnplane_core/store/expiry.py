"""The clock that decides when expired data may be destroyed."""

import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from fnplane_core.clock import as_stored

_HOLD_SECONDS = 86400
_DRIFT_SECONDS = 1


def _uptime() -> float:
    """Return monotonic seconds. On Linux they include the time that the machine was suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class ExpiryClock:
    """A wall clock that follows a forward step only after the step has lasted for a day.

    So a clock that jumps ahead and is then corrected destroys no data. A backward step is followed at once.
    """

    def __init__(self, wall: Callable[[], float] = time.time, uptime: Callable[[], float] = _uptime) -> None:
        self._wall = wall
        self._uptime = uptime
        self._offsets: deque[tuple[float, float]] = deque()
        """Pairs of the wall clock's offset from the uptime, and the uptime when it was last seen. Both ascend."""
        self.now()

    def now(self) -> datetime:
        """Return the wall time, without any forward step of the last day."""
        wall, uptime = self._wall(), self._uptime()
        offset, offsets = wall - uptime, self._offsets
        while offsets and offsets[-1][0] > offset - _DRIFT_SECONDS:
            offsets.pop()
        offsets.append((offset, uptime))
        while offsets[0][1] < uptime - _HOLD_SECONDS:
            offsets.popleft()
        return as_stored(datetime.fromtimestamp(wall - (offset - offsets[0][0]), UTC))

    def for_reuse(self) -> datetime:
        """Return the time by which a row must have expired for a new row to take its key.

        Unlike `now`, this follows up to one day of a forward step at once. Otherwise a clock that was rightly set
        forward would block writes.
        """
        wall = as_stored(datetime.fromtimestamp(self._wall(), UTC))
        return min(wall, self.now() + timedelta(seconds=_HOLD_SECONDS))
