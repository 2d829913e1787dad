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
    """A wall clock for expiring data, which ignores a forward jump of the system's clock for one day.

    So if the system's clock jumps ahead by mistake and is corrected within a day, no clean-up destroys data early. An
    insert may still overwrite a row that only seems expired: see `for_reuse`. A backward jump takes effect at once.
    """

    def __init__(self, wall: Callable[[], float] = time.time, uptime: Callable[[], float] = _uptime) -> None:
        self._wall = wall
        self._uptime = uptime
        self._offsets: deque[tuple[float, float]] = deque()
        """The last day's readings of the wall clock's offset from the machine's uptime.

        The offset is the wall time minus the uptime, so it changes only when the wall clock jumps or drifts. Each item
        is a pair: an offset, and the uptime at which it was last seen. A new reading removes all larger offsets, so the
        first item holds the smallest offset of the last day. Using that offset cancels any forward jump since then.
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

        This is the system's wall time, but at most one day ahead of the `now` method.

        `now` itself is unsuitable, because it lags for a day after the system's clock jumps forward, even if the jump
        was a correction. Readers use the system's clock. They would see a row as expired and absent, while an insert
        with that row's key would still fail.
        """
        wall = as_stored(datetime.fromtimestamp(self._wall(), UTC))
        return min(wall, self.now() + timedelta(seconds=_HOLD_SECONDS))
