"""Measures how long each task has had its current status, on the monotonic clock and across restarts."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from uuid import UUID, uuid4

from fnplane_tasks.store import Task, Timer

_CATCH_UP_SECONDS = 10
_SAVES_PER_LIMIT = 100


@dataclass(frozen=True)
class _Running:
    changes: int
    started: float
    not_before: float


class Timers:
    """Keeps a timer for each task that has a time limit.

    The task's row holds the timer's start, which any process on the same machine can use until that machine reboots.
    The row also holds the seconds counted so far, from which any other machine continues. Either method can only
    underestimate the elapsed time.
    """

    def __init__(self) -> None:
        self._boot = _boot_id()
        self._running: dict[UUID, _Running] = {}

    def check(self, task: Task, limit: timedelta, now: datetime) -> tuple[Task, float]:
        """Return the task, with an updated timer if one is due to be saved, and the seconds left until its limit."""
        reading, changes, seconds = time.monotonic(), len(task.changes), limit.total_seconds()
        saved = task.timer if task.timer and task.timer.changes == changes else None
        if saved:
            started = saved.started if saved.boot == self._boot else reading - saved.seconds
        elif task.timer:
            started = reading
        else:  # An earlier release launched this task, and stored only wall-clock times.
            since = task.changes[-1].at if task.changes else task.created_at
            started = reading - max(0, (now - since).total_seconds())
        known = self._running.get(task.id)
        if known is None or known.changes != changes:
            # After an outage, give the agent time to report that the task started or exited within its limit.
            is_resumed = saved is not None or task.timer is None
            known = _Running(changes, started, reading + _CATCH_UP_SECONDS * is_resumed)
        started = min(started, known.started)
        self._running[task.id] = _Running(changes, started, known.not_before)
        if saved is None or reading - started - saved.seconds >= max(1, seconds / _SAVES_PER_LIMIT):
            timer = Timer(changes=changes, seconds=reading - started, boot=self._boot, started=started)
            task = task.changed(timer=timer)
        return task, max(started + seconds, known.not_before) - reading

    def interrupt(self, task_id: UUID) -> None:
        """Forget a task's running timer after an outage, so that its agent gets time to catch up as after a restart."""
        self._running.pop(task_id, None)

    def keep_only(self, task_ids: Iterable[UUID]) -> None:
        """Forget the running timers of all tasks except these."""
        for id in self._running.keys() - set(task_ids):
            del self._running[id]


def _boot_id() -> str:
    """Return the kernel's boot id, which identifies the monotonic clock, or a random id if it cannot be read."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
    return str(uuid4())
