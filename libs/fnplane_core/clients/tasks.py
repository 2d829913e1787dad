"""The clients of `tasks`: one for a task's worker, and one for `api`."""

from collections.abc import AsyncIterable
from uuid import UUID

from fnplane_contracts.accounts import TASK_COUNT_PATH, TaskCount
from fnplane_contracts.task_reports import TASK_WORKER_PATH, TaskReport, TaskReportAck
from fnplane_core.clients.base import ServiceClient


class TaskCountClient(ServiceClient):
    """Counts an account's tasks, which `api` does before it deletes the account."""

    service = "tasks"

    async def count(self, account: str) -> int:
        return (await self._request_model(TaskCount, "GET", TASK_COUNT_PATH.format(account=account))).tasks


class TaskWorkerClient(ServiceClient):
    """The client that a task's worker uses. Its credential is an assertion that identifies the task."""

    service = "tasks"

    async def report(self, task_report: TaskReport) -> TaskReportAck:
        return await self._request_model(TaskReportAck, "POST", f"{TASK_WORKER_PATH}/news", task_report)

    async def upload(self, archive: UUID, content: AsyncIterable[bytes]) -> None:
        await self._send("PUT", f"{TASK_WORKER_PATH}/archives/{archive}", content=content, deadline=None, timeout=120)
