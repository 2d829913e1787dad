"""What `api` asks `tasks` before it deletes an account."""

from fnplane_core.clients.base import Client
from fnplane_core.wire import Wire

PATH = "/internal/v1/accounts/{account}/task-count"


class TaskCount(Wire):
    tasks: int


class TaskCountClient(Client):
    service = "tasks"

    async def count(self, account: str) -> int:
        return (await self._ask(TaskCount, "GET", PATH.format(account=account))).tasks
