"""Reports the progress of a slow step as an instance's events."""

import time
from collections.abc import Callable
from uuid import uuid4

from fnplane_contracts.agents import RuntimeEvent
from fnplane_core.clock import utc_now

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 2, 300


class StepProgress:
    """Records events about one step. Updates become rarer as it goes on, since an instance can store only so many."""

    def __init__(self, record_event: Callable[[RuntimeEvent], None]) -> None:
        self._record_event = record_event
        self._started_at = self._updated_at = time.monotonic()
        self._pause: float = _FIRST_PAUSE_SECONDS

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def announce(self, reason: str, message: str) -> None:
        self._record_event(RuntimeEvent(key=str(uuid4()), time=utc_now(), reason=reason, message=message[:2000]))

    def update(self, reason: str, message: str) -> None:
        """Record an event, unless the previous update was too recent."""
        if (now := time.monotonic()) - self._updated_at >= self._pause:
            self._updated_at, self._pause = now, min(self._pause * 1.6, _MAX_PAUSE_SECONDS)
            self.announce(reason, message)
