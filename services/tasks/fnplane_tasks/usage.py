"""The routes that report how many tasks an account has, and how many instances those ask for."""

from typing import Annotated

from fnplane_core.clients.gpu_usage import Bounds, GpuUsage
from fnplane_core.clients.task_counts import PATH, TaskCount
from fnplane_core.identity import AccountId, Principal, Scope
from fnplane_core.service import provided, requires, router
from fnplane_core.workloads import Placement
from fnplane_tasks.tasks.service import Tasks

routes = router()


@routes.get(PATH, dependencies=[requires(Scope.COUNT_TASKS)])
async def count_tasks(account: AccountId, tasks: Annotated[Tasks, provided(Tasks)]) -> TaskCount:
    """Count an account's tasks, including those that have ended."""
    return TaskCount(tasks=len(await tasks.store.tasks.keys(account)))


@routes.get("/v1/nvct/usage/gpus")
async def get_gpu_usage(
    caller: Annotated[Principal, requires(Scope.LAUNCH_TASK)], tasks: Annotated[Tasks, provided(Tasks)]
) -> GpuUsage:
    """Get the GPU usage of the account's tasks. Each task that has not ended counts as one instance."""
    unfinished = [task for task in await tasks.visible_to(caller) if not task.status.is_final]
    bounds = [Bounds(Placement.of_request(task.definition.gpu_specification), 1, 1) for task in unfinished]
    return GpuUsage.of(bounds, await tasks.icms.clusters_open_to(caller.account))
