"""The clients of `tasks`: one for a task's worker, and one for `api`."""

from fnplane_core.clients.base import Client
from fnplane_core.wire import Wire

PATH = "/internal/v1/accounts/{account}/task-count"


class TaskCount(Wire):
    """The number of tasks in an account."""

    tasks: int
    """The number of tasks."""


class TaskCountClient(Client):
    """Counts an account's tasks, which `api` does before it deletes the account."""

    service = "tasks"

    async def count(self, account: str) -> int:
        return (await self._ask(TaskCount, "GET", PATH.format(account=account))).tasks
