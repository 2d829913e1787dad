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
    """A wall clock for deciding when data has expired.

    It follows a forward jump of the system's clock only after a day. So if the system's clock jumps ahead by mistake
    and is corrected within a day, no clean-up deletes data early. A backward jump takes effect at once.

    Inserts use a less cautious time, from the method `for_reuse`. After a mistaken jump, an insert may therefore still
    overwrite a row that has not really expired.
    """

    def __init__(self, wall: Callable[[], float] = time.time, uptime: Callable[[], float] = _uptime) -> None:
        self._wall = wall
        self._uptime = uptime
        self._offsets: deque[tuple[float, float]] = deque()
        """Recent readings of the wall time minus the machine's uptime, used to undo forward jumps of the clock.

        This difference, the offset, changes only when the wall clock jumps or drifts. Each item is a pair: an offset,
        and the uptime at which it was last seen. The items are in ascending order, and the first holds the smallest
        offset of the last 24 hours. `now` adds that offset to the uptime, which gives the time without any later
        forward jump.
        """
        self.now()

    def now(self) -> datetime:
        """Return the wall time, minus any forward jumps of the system's clock that this object saw in the last day."""
        wall, uptime = self._wall(), self._uptime()
        offset, offsets = wall - uptime, self._offsets
        while offsets and offsets[-1][0] > offset - _DRIFT_SECONDS:
            offsets.pop()
        offsets.append((offset, uptime))
        while offsets[0][1] < uptime - _HOLD_SECONDS:
            offsets.popleft()
        return as_stored(datetime.fromtimestamp(wall - (offset - offsets[0][0]), UTC))

    def for_reuse(self) -> datetime:
        """Return the current time for deciding whether an insert may overwrite an expired row with the same key.

        The result is the system's wall time, capped at one day ahead of the `now` method. That method ignores a forward
        jump of the system's clock for a day, so it can lag behind. Reads use the system's clock. If inserts used `now`,
        a row could be expired for reads and yet still block an insert with its key.
        """
        wall = as_stored(datetime.fromtimestamp(self._wall(), UTC))
        return min(wall, self.now() + timedelta(seconds=_HOLD_SECONDS))
