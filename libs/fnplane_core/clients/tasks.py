"""The clients of the `tasks` service. A task's worker uses one, and the `api` service uses the other."""

from collections.abc import AsyncIterable
from uuid import UUID

from fnplane_contracts.accounts import TASK_BUNDLES_PATH, TASK_COUNT_PATH, TaskCount
from fnplane_contracts.api.bundles import TaskBundles
from fnplane_contracts.task_reports import TASK_WORKER_PATH, TaskReport, TaskReportAck
from fnplane_core.clients.base import ServiceClient, unavailable_if_too_old


class TaskCountClient(ServiceClient):
    """The client with which `api` asks about an account's tasks, before it deletes the account or a bundle."""

    service = "tasks"

    async def count(self, account: str) -> int:
        return (await self._request_model(TaskCount, "GET", TASK_COUNT_PATH.format(account=account))).tasks

    async def bundles(self, account: str) -> dict[UUID, str]:
        """Return the digest of the bundle of each task that has one, by the task's id."""
        with unavailable_if_too_old("The tasks service must be upgraded before bundles can be listed or removed."):
            return (await self._request_model(TaskBundles, "GET", TASK_BUNDLES_PATH.format(account=account))).bundles


class TaskWorkerClient(ServiceClient):
    """The client with which a task's worker calls the `tasks` service.

    Its credential is an assertion: a signed token that identifies the task.
    """

    service = "tasks"

    async def report(self, task_report: TaskReport) -> TaskReportAck:
        return await self._request_model(TaskReportAck, "POST", f"{TASK_WORKER_PATH}/news", task_report)

    async def upload(self, archive: UUID, content: AsyncIterable[bytes]) -> None:
        await self._send("PUT", f"{TASK_WORKER_PATH}/archives/{archive}", content=content, deadline=None, timeout=120)
