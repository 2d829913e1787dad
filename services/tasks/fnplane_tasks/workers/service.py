"""Handles the reports and uploads of a task's worker. After a task's end, only its files are still accepted."""

from collections.abc import AsyncIterable
from dataclasses import dataclass
from uuid import UUID, uuid4

from fnplane_core.clients.tasks import News, Progress, Standing, TaskAssertion
from fnplane_core.clock import Clock
from fnplane_core.errors import Conflict
from fnplane_tasks import model
from fnplane_tasks.archives import Archives
from fnplane_tasks.runs import Runs
from fnplane_tasks.store import Task, TaskResult, TaskStore


@dataclass(frozen=True)
class Workers:
    store: TaskStore
    archives: Archives
    runs: Runs
    clock: Clock

    async def hear(self, worker: TaskAssertion, news: News) -> Standing:
        """Apply a worker's report to its task, store any new result, and return the task's state.

        The update is retried on a write conflict. A repeated report of the same archive adds no second result.
        """
        archive = news.progress.archive if news.progress else None
        while (task := await self.store.tasks.get(worker.account, worker.task_id)) is not None:
            needs_results = task.definition.uploads and (archive or news.has_unstored_files or news == News())
            stored = [it for it in await self.store.results_of(task) if it.has_archive] if needs_results else []
            is_repeat = any(result.id == archive for result in stored)
            heard = task if is_repeat else model.heard(task, news, self.clock())
            is_added = heard.results > task.results
            if news.progress and is_added and not await self._add_result(task, news.progress):
                # That number is taken by another pod's result, or by one that a crash left uncounted. Count it and try
                # again.
                await self.store.tasks.replace(task.changed(results=task.results + 1))
                continue
            if heard == task or await self.store.tasks.replace(heard):
                if heard.status is not task.status:
                    self.runs.loop.wake(task.id)
                earlier = [] if archive else stored
                return Standing(
                    is_final=heard.status.is_final,
                    latest=heard.latest,
                    uploaded={result.name.rpartition("_")[0]: result.as_of for result in earlier},
                    digests=[result.digest for result in earlier if result.digest],
                    recorded=archive if is_repeat or is_added else None,
                    most_bytes=self.archives.most_bytes,
                )
        return Standing(is_final=True, is_deleted=True)

    async def receive(self, worker: TaskAssertion, archive: UUID, content: AsyncIterable[bytes]) -> None:
        """Store an uploaded archive, and remove it again if the task was deleted during the upload."""
        task = await self.store.tasks.get(worker.account, worker.task_id)
        if task is None or not task.definition.uploads:
            raise Conflict("The task has been deleted, or does not keep its files.")
        if task.results >= model.MOST_RESULTS_WITH_LAST_FILES:
            raise Conflict(f"The task has {task.results} results, and can have no more.")
        if any(result.id == archive for result in await self.store.results_of(task)):
            raise Conflict("That result has been recorded, and cannot change.")
        try:
            await self.archives.write(task.id, archive, content)
        finally:
            if await self.store.tasks.get(task.account, task.id) is None:
                await self.archives.remove(task.id)

    async def _add_result(self, task: Task, progress: Progress) -> bool:
        """Write the task's next result. Return False if a different result already has that number."""
        id = progress.archive or uuid4()
        result = TaskResult(
            task_id=task.id,
            number=task.results,
            id=id,
            name=f"{progress.name}_{id}" if progress.archive else progress.name,
            facts=progress.metadata | {"percentComplete": model.percent_of(task, progress)},
            has_archive=progress.archive is not None,
            as_of=progress.as_of,
            digest=progress.digest,
            part=progress.part,
            created_at=self.clock(),
        )
        there = await self.store.results.update((task.id, task.results), lambda there: there or result)
        return there.id == id or (there.name, there.facts) == (result.name, result.facts)
