"""Pure functions that update a task's status from its worker's reports, its instance and its time limits.

Once a task has ended, its status never changes.
"""

from datetime import datetime, timedelta

from fnplane_contracts.fleet import WorkloadView
from fnplane_contracts.task_definition import format_duration
from fnplane_contracts.task_reports import TaskProgress, TaskReport
from fnplane_contracts.workloads import InstanceState
from fnplane_tasks.store import StatusChange, Task, TaskStatus

MAX_RESULTS = 10_000
MAX_RESULTS_WITH_FINAL_FILES = 2 * MAX_RESULTS
"""The hard limit on the number of results (progress reports, with their output files) of one task.

A task already fails when it exceeds a smaller limit, MAX_RESULTS. The room between the two limits lets the failed
task's remaining files still be stored as results.
"""

_FILES_LOST = "Its instance ended before all of its files had been stored."


def with_status(task: Task, status: TaskStatus, now: datetime, error: str | None = None) -> Task:
    """Return the task with a new status. It is returned unchanged if it has ended or already has that status."""
    if task.status.is_final or task.status is status:
        return task
    # Keep the events in order even if the replicas' clocks differ.
    at = max(now, task.changes[-1].at + timedelta(milliseconds=1) if task.changes else task.created_at)
    changes, awaits_files = [*task.changes, StatusChange(status=status, at=at, error=error)], task.definition.uploads
    return task.changed(changes=changes, updated_at=at, waiting=None, awaits_files=awaits_files and status.is_final)


def mark_launched(task: Task, now: datetime) -> Task:
    """Return a copy of a QUEUED task with the status LAUNCHED. A task in any other status is returned unchanged."""
    return with_status(task, TaskStatus.LAUNCHED, now) if task.status is TaskStatus.QUEUED else task


def apply_report(task: Task, report: TaskReport, now: datetime) -> Task:
    """Return the task updated with a report from its worker, which may change the task's status.

    If the report has new progress or output files, this function increases the task's count of results, `results`. A
    result is a stored progress report. This function stores nothing, so if the count has increased, the caller must
    store `report.progress` as the new result.
    """
    if not task.status.is_final:
        task = mark_launched(task, now).changed(heard_at=now, has_exited=task.has_exited or report.has_exited)
    if report.storage_error:
        task = task.changed(storage_error=report.storage_error)
    if report.has_unstored_files is not None:
        task = task.changed(has_unstored_files=report.has_unstored_files, storage_error=None)
    if report.problem:
        return with_status(task, TaskStatus.ERRORED, now, report.problem)
    if report.lingers:
        return with_status(task, TaskStatus.COMPLETED, now)
    return _apply_progress(task, report.progress, now) if report.progress else task


def percent_complete(task: Task, progress: TaskProgress) -> int:
    """Return the completion percentage to record for a task's progress report.

    This is normally the percentage in `progress`. When a task ends, its worker uploads any remaining output files in a
    report that has no percentage of its own. That report gets the last percentage that the task reported.
    """
    return _latest_progress(task).percent if progress.is_rest else progress.percent


def _latest_progress(task: Task) -> TaskProgress:
    return task.latest or TaskProgress(percent=0)


def _apply_progress(task: Task, progress: TaskProgress, now: datetime) -> Task:
    """Return the task updated with a progress report.

    A report that has new progress or uploaded files is recorded as a result, which increases the task's `results` count
    by one. After the task has ended, a report is recorded only if it has uploaded files. The task fails if the reported
    percentage is lower than before, or if the task has too many results.
    """
    latest, percent = _latest_progress(task), percent_complete(task, progress)
    has_files = progress.archive is not None and task.definition.uploads
    if not progress.is_rest:
        task = with_status(task, TaskStatus.RUNNING, now)
        if not has_files and (progress.name, percent) == (latest.name, latest.percent):
            return task  # Nothing has changed, so the report is only a heartbeat.
        if percent < latest.percent:
            decrease = f"percentComplete has fallen from {latest.percent} to {percent}"
            task = with_status(task, TaskStatus.ERRORED, now, f"The progress file is broken: {decrease}.")
        elif task.results >= MAX_RESULTS:
            task = with_status(task, TaskStatus.ERRORED, now, f"A task can have {MAX_RESULTS} results.")
    if task.status.is_final and not (has_files and task.results < MAX_RESULTS_WITH_FINAL_FILES):
        return task
    if not (task.status.is_final or progress.is_rest):
        task = task.changed(latest=progress.changed(metadata={}))
    return task.changed(results=task.results + 1, updated_at=now, storage_error=None)


def apply_workload(task: Task, workload: WorkloadView, now: datetime) -> Task:
    """Return an unfinished task updated with the state of its instance, as the `icms` service reports it."""
    if workload.count(InstanceState.RUNNING) or workload.completed:
        task = mark_launched(task, now)
    if workload.completed:
        task = with_status(task, TaskStatus.COMPLETED, now)
    elif workload.all_failed:
        task = with_status(task, TaskStatus.ERRORED, now, str(workload.failure))
    else:
        return task.changed(waiting=workload.failure.cause if workload.failure else None)
    return task if workload.instances else mark_instance_gone(task)


def mark_instance_gone(task: Task) -> Task:
    """Return an ended task, updated to record that its instance is gone and can upload no more output files.

    If some files had not been stored yet, they are lost, and the task's `storage_error` says so.
    """
    error = f"{_FILES_LOST} {task.storage_error or ''}".strip() if task.has_unstored_files else task.storage_error
    return task.changed(awaits_files=False, has_unstored_files=False, storage_error=error)


def time_limit(task: Task) -> timedelta | None:
    """Return how long a task may stay in its current status, or None if there is no limit.

    For a QUEUED task, the limit is its maximum queued duration. A task is then LAUNCHED until its first progress
    report, and RUNNING afterwards. It may spend its whole maximum runtime in each of these two statuses. There is no
    limit once the task's program has exited.
    """
    if task.status is TaskStatus.QUEUED:
        return task.definition.max_queued_duration
    return None if task.status.is_final or task.has_exited else task.definition.max_runtime_duration


def mark_timed_out(task: Task, limit: timedelta, now: datetime) -> Task:
    """Return the task marked as ended because it exceeded the time limit `limit`.

    The final status says whether the task was queued for too long, or ran for too long.
    """
    if task.status is TaskStatus.QUEUED:
        error = f"It was not launched within its maxQueuedDuration of {format_duration(limit)}. {task.waiting or ''}"
        return with_status(task, TaskStatus.EXCEEDED_MAX_QUEUED_DURATION, now, error.strip())
    error = f"It ran for longer than its maxRuntimeDuration of {format_duration(limit)}."
    return with_status(task, TaskStatus.EXCEEDED_MAX_RUNTIME_DURATION, now, error)
