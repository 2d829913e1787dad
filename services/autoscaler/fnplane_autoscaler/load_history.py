"""Keeps the recent load of one function version, for the scaling policies.

The history is in memory only, so after a restart nothing is scaled down until enough load has been observed again.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from typing import Self

from fnplane_relay.protocol.load import Load

SCALE_DOWN_WINDOW_SECONDS = 60.0
_HISTORY_SECONDS = 3600.0  # The longest stickiness window that a policy can have.
_CHECKPOINTS_PER_SAMPLE = 12


@dataclass(frozen=True)
class LoadReading:
    """One measurement of a function version's load, which is its queued and running calls."""

    calls: int = 0
    """The estimated number of calls that were queued or running at once when the load was measured.

    It is at least 1 if the measurement saw any call.
    """
    mean: float = 0.0
    """The mean number of calls that were queued or running at once, over the period of the measurement."""
    age: float = 0.0
    """The seconds since the load was measured. Nothing is known about the calls in that time."""

    @classmethod
    def of(cls, load: Load, age: float = 0.0) -> Self:
        # Use the sum over dispatchers only if calls are queued. Without a queue every call has a slot, and the sum may
        # count one caller several times.
        backlog = load.queued + load.running if load.queued else 0
        return cls(max(backlog, load.sure_peak, min(load.peak, 1)), load.average, age)


class LoadHistory:
    """The recent load of one function version: its peak and mean numbers of concurrent calls, and its idle time."""

    def __init__(self, now: float, sample_seconds: float) -> None:
        self.reading = LoadReading()
        self.sample_seconds = sample_seconds
        self._peaks: deque[tuple[float, int]] = deque()
        self._checkpoints: list[tuple[float, float]] = []
        """Pairs of a time and the total call-seconds up to that time, from which mean load is computed.

        Call-seconds are the sum of the time that all calls have spent queued or running. Two calls of 3 seconds each
        add 6.
        """
        self.reset_windows(now)

    @property
    def calls(self) -> int:
        return self.reading.calls

    def observe(self, reading: LoadReading, now: float) -> None:
        """Record a new measurement of the load, and discard history that is too old for any scaling policy to use."""
        previous_time, total = self._checkpoints[-1]
        if (
            len(self._checkpoints) > 1
            and previous_time - self._checkpoints[-2][0] < self.sample_seconds / _CHECKPOINTS_PER_SAMPLE
        ):
            self._checkpoints.pop()
        self._checkpoints.append((now, total + self.reading.mean * (now - previous_time)))
        while self._checkpoints[1][0] < now - _HISTORY_SECONDS:
            del self._checkpoints[0]

        self.reading = reading
        if reading.calls:
            self._last_busy_at = now
        calls = max(reading.calls, round(reading.mean))
        while self._peaks and self._peaks[-1][1] <= calls:
            self._peaks.pop()
        self._peaks.append((now, calls))
        while self._peaks[0][0] < self.known_until(now) - SCALE_DOWN_WINDOW_SECONDS:
            self._peaks.popleft()

    def reset_windows(self, now: float) -> None:
        """Forget the load that has been observed so far, so that it cannot justify scaling down.

        Three measurements start again from `now`: the time since the last call, the time for which load has been
        observed, and the mean load. Call this while there is no load data, or while no instance is ready, because such
        a period must not count as low load.
        """
        self._observed_since = self._last_busy_at = now
        self._checkpoints = [(now, 0.0)]

    def observed_for(self, now: float) -> float:
        return self.known_until(now) - self._observed_since

    def idle_for(self, now: float) -> float:
        return self.known_until(now) - self._last_busy_at

    def peak_over(self, seconds: float, now: float) -> int | None:
        """Return the highest number of concurrent calls in the last `seconds` for which the load is known.

        Return None if load has been observed for less than `seconds`. Peaks are kept only for
        `SCALE_DOWN_WINDOW_SECONDS`, so a larger `seconds` finds no older peak.
        """
        if self.observed_for(now) < seconds:
            return None
        start = self.known_until(now) - seconds
        return next((calls for seen_at, calls in self._peaks if seen_at >= start), self.calls)

    def sample(self, now: float, *, ago: int = 0) -> float:
        """Return the mean number of concurrent calls over one period of `sample_seconds`.

        The period ends now, or `ago` periods before now. Time that was not observed counts as having no calls.
        """
        end = now - ago * self.sample_seconds
        return (self._call_seconds(end) - self._call_seconds(end - self.sample_seconds)) / self.sample_seconds

    def known_until(self, now: float) -> float:
        """Return the time at which the latest reading was measured.

        The periods that justify scaling down end at this time. A source of load data that has failed keeps its last
        value for some seconds, and those must not count as low load.
        """
        return now - self.reading.age

    def _call_seconds(self, until: float) -> float:
        """Return the total time that all calls have spent queued or running up to `until`, in seconds.

        The total is stored only at certain times, so a value between two of them is interpolated.
        """
        index = bisect_right(self._checkpoints, until, key=lambda checkpoint: checkpoint[0])
        if index in (0, len(self._checkpoints)):
            return self._checkpoints[max(0, index - 1)][1]
        (start, before), (end, after) = self._checkpoints[index - 1 : index + 1]
        return before + (after - before) * (until - start) / (end - start)
