"""Taking in what a task's worker has seen. Once the task has ended, none of it counts."""

from collections.abc import AsyncIterable
from dataclasses import dataclass
from uuid import UUID, uuid4

from fnplane_core.clients.tasks import News, Progress, Standing, TaskAssertion
from fnplane_core.clock import Clock
from fnplane_core.errors import Conflict
from fnplane_tasks import model
from fnplane_tasks.archives import Archives
from fnplane_tasks.definition import Strategy
from fnplane_tasks.runs import Runs
from fnplane_tasks.store import Status, Task, TaskResult, TaskStore


@dataclass(frozen=True)
class Workers:
    store: TaskStore
    archives: Archives
    runs: Runs
    clock: Clock

    async def hear(self, worker: TaskAssertion, news: News) -> Standing:
        while (task := await self._unfinished(worker)) is not None:
            now = self.clock()
            heard = model.launched(task, now).changed(heard_at=now)
            if news.problem:
                heard = model.moved(heard, Status.ERRORED, now, news.problem)
            elif news.lingers:
                heard = model.moved(heard, Status.COMPLETED, now)
            elif news.progress and (heard := model.progressed(heard, news.progress, now)).results > task.results:
                await self._add_result(task, news.progress)
            if await self.store.tasks.replace(heard):
                if heard.status is not task.status:
                    self.runs.loop.wake(task.id)
                results = await self.store.results_of(heard) if news == News() and _uploads(task) else []
                uploaded = {result.name.rpartition("_")[0]: result.as_of for result in results if result.has_archive}
                return Standing(is_final=heard.status.is_final, latest=heard.latest, uploaded=uploaded)
        return Standing(is_final=True)

    async def receive(self, worker: TaskAssertion, archive: UUID, content: AsyncIterable[bytes]) -> None:
        task = await self._unfinished(worker)
        if task is None or not _uploads(task):
            raise Conflict("The task takes no more results.")
        if any(result.id == archive for result in await self.store.results_of(task)):
            raise Conflict("That result has been recorded, and cannot change.")
        await self.archives.write(task.id, archive, content)
        if await self.store.tasks.get(task.account, task.id) is None:
            await self.archives.remove(task.id)

    async def _unfinished(self, worker: TaskAssertion) -> Task | None:
        task = await self.store.tasks.get(worker.account, worker.task_id)
        return task if task and not task.status.is_final else None

    async def _add_result(self, task: Task, progress: Progress) -> None:
        id = progress.archive or uuid4()
        result = TaskResult(
            task_id=task.id,
            number=task.results,
            id=id,
            name=f"{progress.name}_{id}" if progress.archive else progress.name,
            facts=progress.metadata | {"percentComplete": progress.percent},
            has_archive=progress.archive is not None,
            as_of=progress.as_of,
            created_at=self.clock(),
        )
        await self.store.results.update((task.id, task.results), lambda _: result)


def _uploads(task: Task) -> bool:
    return task.definition.result_handling_strategy is Strategy.UPLOAD
