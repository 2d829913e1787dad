"""The task state machine: pure functions that update a task from worker reports, its instance and its time limits.

A final status never changes.
"""

from datetime import datetime, timedelta

from fnplane_core.clients.icms import WorkloadView
from fnplane_core.clients.tasks import News, Progress
from fnplane_core.workloads import InstanceState
from fnplane_tasks.definition import in_hours
from fnplane_tasks.store import Change, Status, Task

MOST_RESULTS = 10_000
MOST_RESULTS_WITH_LAST_FILES = 2 * MOST_RESULTS
"""The hard limit on results. A task is failed at MAX_RESULTS, and then still needs room for its remaining files."""

_LOST = "Its instance ended before all of its files had been stored."


def moved(task: Task, status: Status, now: datetime, error: str | None = None) -> Task:
    """Return the task with a new status. It is returned unchanged if it has ended or already has that status."""
    if task.status.is_final or task.status is status:
        return task
    # Keep the events in order even if the replicas' clocks differ.
    at = max(now, task.changes[-1].at + timedelta(milliseconds=1) if task.changes else task.created_at)
    changes, awaits_files = [*task.changes, Change(status=status, at=at, error=error)], task.definition.uploads
    return task.changed(changes=changes, updated_at=at, waiting=None, awaits_files=awaits_files and status.is_final)


def launched(task: Task, now: datetime) -> Task:
    """Return the task as LAUNCHED if it is still QUEUED, and unchanged otherwise."""
    return moved(task, Status.LAUNCHED, now) if task.status is Status.QUEUED else task


def heard(task: Task, news: News, now: datetime) -> Task:
    """Return the task updated with a worker's report.

    If the task's count of results has risen, the caller must store the report's progress as the new result.
    """
    if not task.status.is_final:
        task = launched(task, now).changed(heard_at=now, has_exited=task.has_exited or news.has_exited)
    if news.storage_error:
        task = task.changed(storage_error=news.storage_error)
    if news.has_unstored_files is not None:
        task = task.changed(has_unstored_files=news.has_unstored_files, storage_error=None)
    if news.problem:
        return moved(task, Status.ERRORED, now, news.problem)
    if news.lingers:
        return moved(task, Status.COMPLETED, now)
    return _progressed(task, news.progress, now) if news.progress else task


def percent_of(task: Task, progress: Progress) -> int:
    """Return the percentage to record with a result.

    The upload of a task's leftover files keeps the last reported one.
    """
    return _latest(task).percent if progress.is_rest else progress.percent


def _latest(task: Task) -> Progress:
    return task.latest or Progress(percent=0)


def _progressed(task: Task, progress: Progress, now: datetime) -> Task:
    """Return the task updated with a progress report, counting a new result if the report makes one.

    The task fails if its percentage falls or it has too many results. After its end, only uploads count as results.
    """
    latest, percent = _latest(task), percent_of(task, progress)
    has_files = progress.archive is not None and task.definition.uploads
    if not progress.is_rest:
        task = moved(task, Status.RUNNING, now)
        if not has_files and (progress.name, percent) == (latest.name, latest.percent):
            return task  # Nothing has changed, so the report is only a heartbeat.
        if percent < latest.percent:
            fall = f"percentComplete has fallen from {latest.percent} to {percent}"
            task = moved(task, Status.ERRORED, now, f"The progress file is broken: {fall}.")
        elif task.results >= MOST_RESULTS:
            task = moved(task, Status.ERRORED, now, f"A task can have {MOST_RESULTS} results.")
    if task.status.is_final and not (has_files and task.results < MOST_RESULTS_WITH_LAST_FILES):
        return task
    if not (task.status.is_final or progress.is_rest):
        task = task.changed(latest=progress.changed(metadata={}))
    return task.changed(results=task.results + 1, updated_at=now, storage_error=None)


def followed(task: Task, workload: WorkloadView, now: datetime) -> Task:
    """Return an unfinished task updated with the state of its workload in `icms`."""
    if workload.count(InstanceState.RUNNING) or workload.completed:
        task = launched(task, now)
    if workload.completed:
        task = moved(task, Status.COMPLETED, now)
    elif workload.all_failed:
        task = moved(task, Status.ERRORED, now, str(workload.failure))
    else:
        return task.changed(waiting=workload.failure.cause if workload.failure else None)
    return task if workload.instances else without_instance(task)


def without_instance(task: Task) -> Task:
    """Return an ended task marked as expecting no more files, with an error if some were never stored."""
    error = f"{_LOST} {task.storage_error or ''}".strip() if task.has_unstored_files else task.storage_error
    return task.changed(awaits_files=False, has_unstored_files=False, storage_error=error)


def time_limit(task: Task) -> timedelta | None:
    """Return how long a task may stay in its current status, or None if there is no limit.

    The limit applies to each status separately, so the runtime restarts when the first progress report makes the task
    RUNNING.
    """
    if task.status is Status.QUEUED:
        return task.definition.max_queued_duration
    return None if task.status.is_final or task.has_exited else task.definition.max_runtime_duration


def timed_out(task: Task, limit: timedelta, now: datetime) -> Task:
    """Return the task ended for exceeding its time limit in the queue or at run time."""
    if task.status is Status.QUEUED:
        error = f"It was not launched within its maxQueuedDuration of {in_hours(limit)}. {task.waiting or ''}"
        return moved(task, Status.EXCEEDED_MAX_QUEUED_DURATION, now, error.strip())
    error = f"It ran for longer than its maxRuntimeDuration of {in_hours(limit)}."
    return moved(task, Status.EXCEEDED_MAX_RUNTIME_DURATION, now, error)
