"""Measures how long each task has had its current status, on the monotonic clock and across restarts."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from uuid import UUID, uuid4

from fnplane_tasks.store import StatusTimer, Task

_CATCH_UP_SECONDS = 10
_SAVES_PER_LIMIT = 100


@dataclass(frozen=True)
class _RunningTimer:
    changes: int
    started: float
    not_before: float


class StatusTimers:
    """Measures how long each task has had its current status, to enforce the task's time limits.

    Two values are saved with the task, so that a timer survives a restart. The first is the timer's start on the
    monotonic clock, which any process on the same machine can use until a reboot. The second is the seconds counted so
    far, from which a process on another machine continues. Neither can overestimate the elapsed time, so a task is
    never stopped early.
    """

    def __init__(self) -> None:
        self._boot_id = _boot_id()
        self._running: dict[UUID, _RunningTimer] = {}

    def check(self, task: Task, limit: timedelta, now: datetime) -> tuple[Task, float]:
        """Return the task, and the seconds that it may still stay in its current status before it exceeds `limit`.

        The elapsed time is saved with the task now and then, so that it survives a restart. When a save is due, the
        returned task has an updated `timer` field, and the caller must store the task.
        """
        monotonic_now, changes, seconds = time.monotonic(), len(task.changes), limit.total_seconds()
        saved = task.timer if task.timer and task.timer.changes == changes else None
        if saved:
            started = saved.started if saved.boot == self._boot_id else monotonic_now - saved.seconds
        elif task.timer:
            started = monotonic_now
        else:  # An earlier release launched this task, and stored only wall-clock times.
            since = task.changes[-1].at if task.changes else task.created_at
            started = monotonic_now - max(0, (now - since).total_seconds())
        running = self._running.get(task.id)
        if running is None or running.changes != changes:
            # After an outage, give the agent time to report that the task started or exited within its limit.
            is_resumed = saved is not None or task.timer is None
            running = _RunningTimer(changes, started, monotonic_now + _CATCH_UP_SECONDS * is_resumed)
        started = min(started, running.started)
        self._running[task.id] = _RunningTimer(changes, started, running.not_before)
        if saved is None or monotonic_now - started - saved.seconds >= max(1, seconds / _SAVES_PER_LIMIT):
            timer = StatusTimer(changes=changes, seconds=monotonic_now - started, boot=self._boot_id, started=started)
            task = task.changed(timer=timer)
        return task, max(started + seconds, running.not_before) - monotonic_now

    def interrupt(self, task_id: UUID) -> None:
        """Discard the in-memory timer that enforces a task's time limit.

        Call this when an outage of another service hides the task's real state. The next call of `check` resumes from
        the elapsed time that was saved with the task, and allows the task at least 10 more seconds. The task may have
        started or exited within its limit during the outage, and the delay lets the cluster's agent report that.
        """
        self._running.pop(task_id, None)

    def keep_only(self, task_ids: Iterable[UUID]) -> None:
        """Forget the in-memory timer of every task that is not in `task_ids`.

        A timer measures how long a task has had its current status.
        """
        for id in self._running.keys() - set(task_ids):
            del self._running[id]


def _boot_id() -> str:
    """Return the kernel's boot id, or a random id if it cannot be read.

    Two readings of the monotonic clock can be compared only if they were taken under the same boot id.
    """
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
    return str(uuid4())
