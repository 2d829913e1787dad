"""The routes through which users manage their tasks."""

from typing import Annotated, Any
from uuid import UUID

from fastapi import Depends, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from fnplane_contracts.definitions import SecretsUpdate, as_secret_data
from fnplane_contracts.errors import NotFound
from fnplane_contracts.fleet import WorkloadEvents
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.pacing import paced
from fnplane_core.service import provided, requires, router
from fnplane_core.service.admin_routes import original_path
from fnplane_core.service.logs import AS_JSON_LINES, LogQuery, LogReaders, LogTarget
from fnplane_core.service.routing import listing
from fnplane_tasks.store import Task, TaskStatus
from fnplane_tasks.tasks.paging import Paging
from fnplane_tasks.tasks.schemas import (
    NewTask,
    TaskEventList,
    TaskEventView,
    TaskIds,
    TaskList,
    TaskResponse,
    TaskResultList,
    TaskResultView,
    TaskSummary,
    TaskSummaryList,
    TaskView,
)
from fnplane_tasks.tasks.service import TaskService

routes = router("/v1/nvct")

TaskServiceDep = Annotated[TaskService, provided(TaskService)]
CanList = Annotated[Principal, requires(Scope.LIST_TASKS)]

_TASK_PATH = "/tasks/{taskId}"
_MAX_TIMESTAMP_MS = 2**48


def _task_in_path(scope: Scope) -> Any:
    """Return a dependency that requires `scope` and loads the task named in the path."""

    async def find(
        caller: Annotated[Principal, requires(scope)], id: Annotated[UUID, Path(alias="taskId")], tasks: TaskServiceDep
    ) -> Task:
        return await tasks.get(caller, id)

    return Depends(find)


@routes.post("/tasks")
async def launch_task(
    body: NewTask, caller: Annotated[Principal, requires(Scope.LAUNCH_TASK)], tasks: TaskServiceDep
) -> TaskResponse:
    """Create a task and queue it. It runs once, as soon as its GPUs are free."""
    return TaskResponse(task=TaskView.of(await tasks.launch(caller, body), with_secrets=True))


@routes.get("/tasks")
@listing
async def list_tasks(
    caller: CanList,
    tasks: TaskServiceDep,
    paging: Paging,
    status: Annotated[TaskStatus | None, Query(description="List only tasks with this status.")] = None,
) -> TaskList:
    """List tasks, newest first, optionally only those with one status."""
    matching = [task for task in await tasks.visible_to(caller) if status in (None, task.status)]
    page, page_fields = paging.page(
        matching, lambda task: _MAX_TIMESTAMP_MS - int(task.created_at.timestamp() * 1000) << 128 | task.id.int
    )
    return TaskList(tasks=[TaskView.of(task) async for task in paced(page)], **page_fields)


@routes.post("/tasks/bulk")
@listing
async def summarize_tasks(body: TaskIds, caller: CanList, tasks: TaskServiceDep) -> TaskSummaryList:
    """Get the name and status of several tasks by their ids.

    The whole request fails if any of the tasks does not exist, or if the credential does not cover it.
    """
    requested = [await tasks.get(caller, id) for id in dict.fromkeys(body.task_ids)]
    summaries = [TaskSummary(id=task.id, name=task.definition.name, status=task.status) for task in requested]
    return TaskSummaryList(nca_id=caller.account, tasks=summaries)


@routes.get(_TASK_PATH)
async def get_task(
    task: Annotated[Task, _task_in_path(Scope.TASK_DETAILS)],
    tasks: TaskServiceDep,
    include_secrets: Annotated[
        bool, Query(alias="includeSecrets", description="Whether to include the names of the secrets.")
    ] = True,
) -> TaskResponse:
    """Get a task with its instances. `healthInfo` says why it is waiting or has failed."""
    return TaskResponse(task=TaskView.of(task, await tasks.icms.fleet(task.id), with_secrets=include_secrets))


@routes.post(_TASK_PATH + "/cancel")
async def cancel_task(task: Annotated[Task, _task_in_path(Scope.CANCEL_TASK)], tasks: TaskServiceDep) -> TaskResponse:
    """Cancel a task that has not ended. Its instance is stopped, and its results are kept."""
    return TaskResponse(task=TaskView.of(await tasks.cancel(task)))


@routes.delete(_TASK_PATH, status_code=204)
async def delete_task(task: Annotated[Task, _task_in_path(Scope.DELETE_TASK)], tasks: TaskServiceDep) -> None:
    """Stop a task and delete it, with its events, results and secrets."""
    await tasks.delete(task)


@routes.get(_TASK_PATH + "/events")
async def list_task_events(task: Annotated[Task, _task_in_path(Scope.LIST_EVENTS)], paging: Paging) -> TaskEventList:
    """List a task's status changes, oldest first."""
    page, page_fields = paging.page(enumerate(TaskEventView.all_of(task)), lambda numbered: numbered[0])
    return TaskEventList(events=[event for _, event in page], **page_fields)


@routes.get(_TASK_PATH + "/instance-events")
async def list_task_instance_events(
    task: Annotated[Task, _task_in_path(Scope.TASK_DETAILS)], tasks: TaskServiceDep
) -> WorkloadEvents:
    """List the events of a task's instance, such as downloads and installs, from the last 7 days, oldest first."""
    return WorkloadEvents(events=await tasks.icms.events(task.id))


@routes.get(_TASK_PATH + "/logs", **AS_JSON_LINES)
async def read_task_log(
    task: Annotated[Task, _task_in_path(Scope.TASK_DETAILS)],
    query: LogQuery,
    request: Request,
    tasks: TaskServiceDep,
    readers: Annotated[LogReaders, provided(LogReaders)],
) -> Response:
    """Read a task's output as JSON lines of `{time, instanceId, line}`.

    With `follow`, the response streams new lines until the task has ended and its instance is gone.
    """

    async def is_over(caller: Principal) -> bool:
        is_final = (await tasks.get(caller, task.id)).status.is_final
        return is_final and not any(workload.instances for workload in await tasks.icms.fleet(task.id))

    return readers.respond(request, LogTarget(task.account, task.id, is_over), query)


@routes.get(_TASK_PATH + "/results")
@listing
async def list_results(
    task: Annotated[Task, _task_in_path(Scope.LIST_RESULTS)], tasks: TaskServiceDep, paging: Paging, request: Request
) -> TaskResultList:
    """List a task's results, oldest first.

    A result is a progress step that the task reported, with any output files that were uploaded for it.
    """
    page, page_fields = paging.page(await tasks.store.results_of(task), lambda result: result.number)
    results = [TaskResultView.of(task, result, original_path(request.scope)) async for result in paced(page)]
    return TaskResultList(results=results, results_pending=task.results_pending, **page_fields)


@routes.get(_TASK_PATH + "/results/{resultId}/content", response_class=StreamingResponse)
async def download_result(
    task: Annotated[Task, _task_in_path(Scope.LIST_RESULTS)],
    id: Annotated[UUID, Path(alias="resultId")],
    tasks: TaskServiceDep,
) -> StreamingResponse:
    """Download one task result's files as a zip archive.

    A result is one output that the task reported, such as a checkpoint.
    """
    if not any(result.id == id and result.has_archive for result in await tasks.store.results_of(task)):
        raise NotFound(f"The task has no uploaded result {id}.")
    size, content = await tasks.archives.read(task.id, id)
    headers = {"content-length": str(size), "content-disposition": f'attachment; filename="{id}.zip"'}
    return StreamingResponse(content, media_type="application/zip", headers=headers)


@routes.put("/secrets" + _TASK_PATH, status_code=204)
async def update_task_secrets(
    body: SecretsUpdate, task: Annotated[Task, _task_in_path(Scope.UPDATE_SECRETS)], tasks: TaskServiceDep
) -> None:
    """Add or replace secrets of a task that has not ended. The task must have been created with at least one secret.

    A running task is never restarted, so only its secrets file changes, and not its environment variables.
    """
    await tasks.merge_secrets(task, as_secret_data(body.secrets))
