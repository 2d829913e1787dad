"""The routes that report how many tasks an account has, and which bundles and how many instances they need."""

from typing import Annotated

from fnplane_contracts.accounts import TASK_BUNDLES_PATH, TASK_COUNT_PATH, AccountId, TaskCount
from fnplane_contracts.api.bundles import TaskBundles
from fnplane_contracts.gpu_usage import GpuUsage, InstanceBounds
from fnplane_contracts.scopes import Scope
from fnplane_contracts.workloads import Placement
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router
from fnplane_tasks.tasks.service import TaskService

routes = router()


@routes.get(TASK_COUNT_PATH, dependencies=[requires(Scope.COUNT_TASKS)])
async def count_tasks(account: AccountId, tasks: Annotated[TaskService, provided(TaskService)]) -> TaskCount:
    """Count an account's tasks, including those that have ended."""
    return TaskCount(tasks=len(await tasks.store.tasks.keys(account)))


@routes.get(TASK_BUNDLES_PATH, dependencies=[requires(Scope.COUNT_TASKS)])
async def list_task_bundles(account: AccountId, tasks: Annotated[TaskService, provided(TaskService)]) -> TaskBundles:
    """List the bundles that an account's tasks name, including the tasks that have ended."""
    stored = await tasks.store.tasks.list(account)
    return TaskBundles(bundles={task.id: task.definition.bundle.digest for task in stored if task.definition.bundle})


@routes.get("/v1/nvct/usage/gpus")
async def get_gpu_usage(
    caller: Annotated[Principal, requires(Scope.LAUNCH_TASK)], tasks: Annotated[TaskService, provided(TaskService)]
) -> GpuUsage:
    """Get the GPU usage of the account's tasks. Each task that has not ended counts as one instance."""
    unfinished = [task for task in await tasks.visible_to(caller) if not task.status.is_final]
    bounds = [InstanceBounds(Placement.from_request(task.definition.gpu_specification), 1, 1) for task in unfinished]
    return GpuUsage.of(bounds, await tasks.icms.clusters_open_to(caller.account))
