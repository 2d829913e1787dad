"""What has been seen of one version's load. It lives in memory only: a restart holds every count for a while."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from typing import Self

from fnplane_relay.load import Load

CALM_SECONDS = 60.0
_HISTORY_SECONDS = 3600.0  # The longest stickiness.
_MARKS_PER_SAMPLE = 12


@dataclass(frozen=True)
class Reading:
    """A version's calls, queued or running."""

    calls: int = 0
    """How many are surely there at once. It is at least 1 if there has been any."""
    mean: float = 0.0

    @classmethod
    def of(cls, load: Load) -> Self:
        # Without a queue every call has a slot, and a sum over dispatchers may count one caller several times.
        pressing = load.queued + load.running if load.queued else 0
        return cls(max(pressing, load.sure_peak, min(load.peak, 1)), load.average)


class Demand:
    def __init__(self, now: float, sample_seconds: float) -> None:
        self.reading = Reading()
        self.sample_seconds = sample_seconds
        self._peaks: deque[tuple[float, int]] = deque()
        self._marks: list[tuple[float, float]] = []
        """Times, each with the call-seconds up to it."""
        self.restart_clocks(now)

    @property
    def calls(self) -> int:
        return self.reading.calls

    def observe(self, reading: Reading, now: float) -> None:
        then, total = self._marks[-1]
        if len(self._marks) > 1 and then - self._marks[-2][0] < self.sample_seconds / _MARKS_PER_SAMPLE:
            self._marks.pop()
        self._marks.append((now, total + self.reading.mean * (now - then)))
        while self._marks[1][0] < now - _HISTORY_SECONDS:
            del self._marks[0]

        self.reading = reading
        if reading.calls:
            self._busy_at = now
        calls = max(reading.calls, round(reading.mean))
        while self._peaks and self._peaks[-1][1] <= calls:
            self._peaks.pop()
        self._peaks.append((now, calls))
        while self._peaks[0][0] < now - CALM_SECONDS:
            self._peaks.popleft()

    def restart_clocks(self, now: float) -> None:
        """Time that could not be watched, or in which nothing could have been served, was not calm or idle."""
        self._watched_since = self._busy_at = now
        self._marks = [(now, 0.0)]

    def watched_for(self, now: float) -> float:
        return now - self._watched_since

    def idle_for(self, now: float) -> float:
        return now - self._busy_at

    def peak_over(self, seconds: float, now: float) -> int | None:
        """None until that long has been watched."""
        if self.watched_for(now) < seconds:
            return None
        return next((calls for seen_at, calls in self._peaks if seen_at >= now - seconds), self.calls)

    def sample(self, now: float, *, ago: int = 0) -> float:
        """The mean calls during the newest sample, or one that many before. Unwatched time counts as idle."""
        end = now - ago * self.sample_seconds
        return (self._call_seconds(end) - self._call_seconds(end - self.sample_seconds)) / self.sample_seconds

    def _call_seconds(self, until: float) -> float:
        index = bisect_right(self._marks, until, key=lambda mark: mark[0])
        if index in (0, len(self._marks)):
            return self._marks[max(0, index - 1)][1]
        (start, before), (end, after) = self._marks[index - 1 : index + 1]
        return before + (after - before) * (until - start) / (end - start)
