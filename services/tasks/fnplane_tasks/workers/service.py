"""Handles the progress reports and file uploads that a task's worker sends.

Once a task has ended, its worker can still add output files, but can no longer change the task's status.
"""

from collections.abc import AsyncIterable
from dataclasses import dataclass
from uuid import UUID, uuid4

from fnplane_contracts.assertions import TaskAssertion
from fnplane_contracts.errors import Conflict
from fnplane_contracts.task_reports import TaskProgress, TaskReport, TaskReportAck
from fnplane_core.clock import Clock
from fnplane_tasks import lifecycle
from fnplane_tasks.archives import ResultArchives
from fnplane_tasks.reconciler import TaskReconciler
from fnplane_tasks.store import Task, TaskResult, TaskStore


@dataclass(frozen=True)
class TaskReportService:
    """Updates tasks from their workers' progress reports, and stores the output files that the workers upload."""

    store: TaskStore
    archives: ResultArchives
    reconciler: TaskReconciler
    clock: Clock

    async def handle_report(self, assertion: TaskAssertion, report: TaskReport) -> TaskReportAck:
        """Apply a worker's report to its task, and return the task's state.

        If the report has new progress or names an uploaded archive of files, it is stored as one of the task's results.
        A repeated report of the same archive adds no second result. The update is retried on a write conflict.
        """
        archive = report.progress.archive if report.progress else None
        while (task := await self.store.tasks.get(assertion.account, assertion.task_id)) is not None:
            needs_results = task.definition.uploads and (archive or report.has_unstored_files or report == TaskReport())
            stored = (
                [result for result in await self.store.results_of(task) if result.has_archive] if needs_results else []
            )
            is_repeat = any(result.id == archive for result in stored)
            updated = task if is_repeat else lifecycle.apply_report(task, report, self.clock())
            is_added = updated.results > task.results
            if report.progress and is_added and not await self._add_result(task, report.progress):
                # That number is taken by another pod's result, or by one that a crash left uncounted. Count it and try
                # again.
                await self.store.tasks.replace(task.changed(results=task.results + 1))
                continue
            if updated == task or await self.store.tasks.replace(updated):
                if updated.status is not task.status:
                    self.reconciler.loop.wake(task.id)
                earlier = [] if archive else stored
                return TaskReportAck(
                    is_final=updated.status.is_final,
                    latest=updated.latest,
                    uploaded={result.name.rpartition("_")[0]: result.as_of for result in earlier},
                    digests=[result.digest for result in earlier if result.digest],
                    recorded=archive if is_repeat or is_added else None,
                    most_bytes=self.archives.max_bytes,
                )
        return TaskReportAck(is_final=True, is_deleted=True)

    async def store_archive(self, assertion: TaskAssertion, archive: UUID, content: AsyncIterable[bytes]) -> None:
        """Store a zip archive of output files that a task's worker uploads.

        If the task was deleted during the upload, remove the archive again.
        """
        task = await self.store.tasks.get(assertion.account, assertion.task_id)
        if task is None or not task.definition.uploads:
            raise Conflict("The task has been deleted, or does not keep its files.")
        if task.results >= lifecycle.MAX_RESULTS_WITH_FINAL_FILES:
            raise Conflict(f"The task has {task.results} results, and can have no more.")
        if any(result.id == archive for result in await self.store.results_of(task)):
            raise Conflict("That result has been recorded, and cannot change.")
        try:
            await self.archives.write(task.account, task.id, archive, content)
        finally:
            if await self.store.tasks.get(task.account, task.id) is None:
                await self.archives.remove(task.account, task.id)

    async def _add_result(self, task: Task, progress: TaskProgress) -> bool:
        """Store a progress report as the task's next result. A task's results are numbered in sequence.

        Return False if a different result is already stored under the next number.
        """
        id = progress.archive or uuid4()
        result = TaskResult(
            task_id=task.id,
            number=task.results,
            id=id,
            name=f"{progress.name}_{id}" if progress.archive else progress.name,
            facts=progress.metadata | {"percentComplete": lifecycle.percent_complete(task, progress)},
            has_archive=progress.archive is not None,
            as_of=progress.as_of,
            digest=progress.digest,
            part=progress.part,
            created_at=self.clock(),
        )
        existing = await self.store.results.update((task.id, task.results), lambda existing: existing or result)
        return existing.id == id or (existing.name, existing.facts) == (result.name, result.facts)
