"""The routes through which users manage their tasks."""

from typing import Annotated, Any
from uuid import UUID

from fastapi import Depends, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from fnplane_core.definitions import SecretsUpdate, as_data
from fnplane_core.errors import NotFound
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router
from fnplane_core.service.logs import AS_JSON_LINES, LogQuery, LogReaders, Subject
from fnplane_core.service.twins import sent_path
from fnplane_tasks.store import Status, Task
from fnplane_tasks.tasks.paging import Paging
from fnplane_tasks.tasks.schemas import (
    EventList,
    EventView,
    NewTask,
    OneTask,
    ResultList,
    ResultView,
    Summaries,
    Summary,
    TaskIds,
    TaskList,
    TaskView,
)
from fnplane_tasks.tasks.service import Tasks

routes = router("/v1/nvct")

TheTasks = Annotated[Tasks, provided(Tasks)]
CanList = Annotated[Principal, requires(Scope.LIST_TASKS)]

_TASK = "/tasks/{taskId}"
_END_OF_TIME = 2**48


def _task_for(scope: Scope) -> Any:
    """Return a dependency that requires `scope` and loads the task named in the path."""

    async def find(
        caller: Annotated[Principal, requires(scope)], id: Annotated[UUID, Path(alias="taskId")], tasks: TheTasks
    ) -> Task:
        return await tasks.get(caller, id)

    return Depends(find)


@routes.post("/tasks")
async def launch_task(
    body: NewTask, caller: Annotated[Principal, requires(Scope.LAUNCH_TASK)], tasks: TheTasks
) -> OneTask:
    """Create a task and queue it. It runs once, as soon as its GPUs are free."""
    return OneTask(task=TaskView.of(await tasks.launch(caller, body), with_secrets=True))


@routes.get("/tasks")
async def list_tasks(caller: CanList, tasks: TheTasks, paging: Paging, status: Status | None = None) -> TaskList:
    """List tasks, newest first, optionally only those with one status."""
    found = [task for task in await tasks.visible_to(caller) if status in (None, task.status)]
    page, more = paging.page(found, lambda it: _END_OF_TIME - int(it.created_at.timestamp() * 1000) << 128 | it.id.int)
    return TaskList(tasks=[TaskView.of(task) for task in page], **more)


@routes.post("/tasks/bulk")
async def summarize_tasks(body: TaskIds, caller: CanList, tasks: TheTasks) -> Summaries:
    """Get the name and status of several tasks by their ids."""
    found = [await tasks.get(caller, id) for id in dict.fromkeys(body.task_ids)]
    summaries = [Summary(id=task.id, name=task.definition.name, status=task.status) for task in found]
    return Summaries(nca_id=caller.account, tasks=summaries)


@routes.get(_TASK)
async def get_task(
    task: Annotated[Task, _task_for(Scope.TASK_DETAILS)],
    tasks: TheTasks,
    include_secrets: Annotated[bool, Query(alias="includeSecrets")] = True,
) -> OneTask:
    """Get a task with its instances. `healthInfo` says why it is waiting or has failed."""
    return OneTask(task=TaskView.of(task, await tasks.icms.fleet(task.id), with_secrets=include_secrets))


@routes.post(_TASK + "/cancel")
async def cancel_task(task: Annotated[Task, _task_for(Scope.CANCEL_TASK)], tasks: TheTasks) -> OneTask:
    """Cancel a task that has not ended. Its instance is stopped, and its results are kept."""
    return OneTask(task=TaskView.of(await tasks.cancel(task)))


@routes.delete(_TASK, status_code=204)
async def delete_task(task: Annotated[Task, _task_for(Scope.DELETE_TASK)], tasks: TheTasks) -> None:
    """Stop a task and delete it, with its events, results and secrets."""
    await tasks.delete(task)


@routes.get(_TASK + "/events")
async def list_task_events(task: Annotated[Task, _task_for(Scope.LIST_EVENTS)], paging: Paging) -> EventList:
    """List a task's status changes, oldest first."""
    page, more = paging.page(enumerate(EventView.all_of(task)), lambda numbered: numbered[0])
    return EventList(events=[event for _, event in page], **more)


@routes.get(_TASK + "/logs", **AS_JSON_LINES)
async def read_task_log(
    task: Annotated[Task, _task_for(Scope.TASK_DETAILS)],
    asked: LogQuery,
    request: Request,
    tasks: TheTasks,
    readers: Annotated[LogReaders, provided(LogReaders)],
) -> Response:
    """Read a task's output as JSON lines of `{time, instanceId, line}`. A followed log ends when the task does."""

    async def is_over(caller: Principal) -> bool:
        is_final = (await tasks.get(caller, task.id)).status.is_final
        return is_final and not any(workload.instances for workload in await tasks.icms.fleet(task.id))

    return readers.respond(request, Subject(task.account, task.id, is_over), asked)


@routes.get(_TASK + "/results")
async def list_results(
    task: Annotated[Task, _task_for(Scope.LIST_RESULTS)], tasks: TheTasks, paging: Paging, request: Request
) -> ResultList:
    """List a task's results, oldest first."""
    page, more = paging.page(await tasks.store.results_of(task), lambda result: result.number)
    results = [ResultView.of(task, result, sent_path(request.scope)) for result in page]
    return ResultList(results=results, results_pending=task.results_pending, **more)


@routes.get(_TASK + "/results/{resultId}/content", response_class=StreamingResponse)
async def download_result(
    task: Annotated[Task, _task_for(Scope.LIST_RESULTS)], id: Annotated[UUID, Path(alias="resultId")], tasks: TheTasks
) -> StreamingResponse:
    """Download the files of one result as a zip archive."""
    if not any(result.id == id and result.has_archive for result in await tasks.store.results_of(task)):
        raise NotFound(f"The task has no uploaded result {id}.")
    size, content = await tasks.archives.read(task.id, id)
    headers = {"content-length": str(size), "content-disposition": f'attachment; filename="{id}.zip"'}
    return StreamingResponse(content, media_type="application/zip", headers=headers)


@routes.put("/secrets" + _TASK, status_code=204)
async def update_task_secrets(
    body: SecretsUpdate, task: Annotated[Task, _task_for(Scope.UPDATE_SECRETS)], tasks: TheTasks
) -> None:
    """Add or replace secrets of a task that has not ended. The task must have been created with at least one secret."""
    await tasks.merge_secrets(task, as_data(body.secrets))
