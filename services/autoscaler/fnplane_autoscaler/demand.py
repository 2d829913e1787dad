"""What has been seen of one version's load. It lives in memory only: a restart holds every count for a while."""

from collections import deque

CALM_SECONDS = 60.0


class Demand:
    def __init__(self, now: float) -> None:
        self.calls = 0
        """Queued and running."""
        self._watched_since = now
        self._busy_at = now
        self._peaks: deque[tuple[float, int]] = deque()

    def observe(self, calls: int, now: float) -> None:
        self.calls = calls
        if calls:
            self._busy_at = now
        while self._peaks and self._peaks[-1][1] <= calls:
            self._peaks.pop()
        self._peaks.append((now, calls))
        while self._peaks[0][0] < now - CALM_SECONDS:
            self._peaks.popleft()

    def restart_clocks(self, now: float) -> None:
        """Time that could not be watched, or in which nothing could have been served, was not calm or idle."""
        self._watched_since = self._busy_at = now

    def peak_over(self, seconds: float, now: float) -> int | None:
        """None until that long has been watched."""
        if now - self._watched_since < seconds:
            return None
        return next((calls for seen_at, calls in self._peaks if seen_at >= now - seconds), self.calls)

    def idle_for(self, now: float) -> float:
        return now - self._busy_at
