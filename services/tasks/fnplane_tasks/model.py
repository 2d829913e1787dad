"""How a task's status follows its worker, its instance and the clock. A final status never changes."""

from datetime import datetime, timedelta

from fnplane_core.clients.icms import WorkloadView
from fnplane_core.clients.tasks import Progress
from fnplane_core.workloads import InstanceState
from fnplane_tasks.definition import in_hours
from fnplane_tasks.store import Change, Status, Task

MOST_RESULTS = 10_000


def moved(task: Task, status: Status, now: datetime, error: str | None = None) -> Task:
    if task.status.is_final or task.status is status:
        return task
    # Replicas' clocks differ, and the order of events must not.
    at = max(now, task.changes[-1].at + timedelta(milliseconds=1) if task.changes else task.created_at)
    return task.changed(changes=[*task.changes, Change(status=status, at=at, error=error)], updated_at=at, waiting=None)


def launched(task: Task, now: datetime) -> Task:
    return moved(task, Status.LAUNCHED, now) if task.status is Status.QUEUED else task


def adds_result(task: Task, progress: Progress) -> bool:
    """Anything else is a heartbeat."""
    latest = task.latest or Progress(percent=0)
    return (progress.name, progress.percent) != (latest.name, latest.percent) or progress.archive not in (
        None,
        latest.archive,
    )


def progressed(task: Task, progress: Progress, now: datetime) -> Task:
    """For a task that has not ended."""
    task = moved(launched(task, now), Status.RUNNING, now)
    if not adds_result(task, progress):
        return task
    if task.latest and progress.percent < task.latest.percent:
        fall = f"percentComplete has fallen from {task.latest.percent} to {progress.percent}"
        return moved(task, Status.ERRORED, now, f"The progress file is broken: {fall}.")
    if task.results >= MOST_RESULTS:
        return moved(task, Status.ERRORED, now, f"A task can have {MOST_RESULTS} results.")
    return task.changed(latest=progress.changed(metadata={}), results=task.results + 1, updated_at=now)


def followed(task: Task, workload: WorkloadView, now: datetime) -> Task:
    if task.status.is_final:
        return task
    if workload.count(InstanceState.RUNNING) or workload.completed:
        task = launched(task, now)
    if workload.completed:
        return moved(task, Status.COMPLETED, now)
    if workload.all_failed:
        return moved(task, Status.ERRORED, now, str(workload.failure))
    for deadline, status, error in _deadlines(task):
        if deadline <= now:
            return moved(task, status, now, error)
    return task.changed(waiting=workload.failure.cause if workload.failure else None)


def next_deadline(task: Task) -> datetime | None:
    return min((deadline for deadline, _, _ in _deadlines(task)), default=None)


def _deadlines(task: Task) -> list[tuple[datetime, Status, str | None]]:
    queued, runtime = task.definition.max_queued_duration, task.definition.max_runtime_duration
    if task.status is Status.QUEUED:
        error = f"It was not launched within its maxQueuedDuration of {in_hours(queued)}. {task.waiting or ''}"
        return [(task.created_at + queued, Status.EXCEEDED_MAX_QUEUED_DURATION, error.strip())]
    if runtime:  # From its progress file's appearance or, while it has none, from its launch.
        error = f"It ran for longer than its maxRuntimeDuration of {in_hours(runtime)}."
        return [(task.changes[-1].at + runtime, Status.EXCEEDED_MAX_RUNTIME_DURATION, error)]
    return []
