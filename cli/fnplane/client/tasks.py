"""The client's methods for tasks, and for the logs and events of both tasks and versions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fnplane.client.errors import NotFound
from fnplane.client.functions import version_path
from fnplane.client.logs import read_log
from fnplane.client.lookup import find_one, is_uuid
from fnplane.client.models import Event, Json, LogLine, Result, Task, Version
from fnplane.client.session import ApiSession, path_segment, require_success

_PAGE_SIZE = 1000


class TaskMethods:
    """The client's methods for tasks.

    The methods for logs and events also work on function versions.
    """

    _session: ApiSession

    async def launch(self, definition: Json) -> Task:
        """Start a task, without waiting for it. `definition` is the API's JSON request body."""
        return Task.of((await self._session.request_json("POST", self._tasks_path(), json=definition))["task"])

    async def tasks(self) -> list[Task]:
        """List the account's tasks, newest first."""
        return [Task.of(item) for item in await self._list_all(self._tasks_path(), "tasks")]

    async def task(self, name: str) -> Task:
        """Find a task by id, id prefix or name. If several tasks have the name, return the newest."""
        if not is_uuid(name):
            tasks = await self.tasks()
            name = find_one([item for item in tasks if item.name == name][:1] or tasks, name, "task").id
        return Task.of((await self._session.request_json("GET", f"{self._tasks_path()}/{name}"))["task"])

    async def cancel_task(self, task: Task) -> Task:
        """Cancel a task that has not ended, and return its new state. Its results are kept."""
        return Task.of((await self._session.request_json("POST", f"{self._tasks_path(task)}/cancel"))["task"])

    async def delete_task(self, task: Task) -> None:
        """Delete a task, with its events, results and secrets."""
        await self._session.request_json("DELETE", self._tasks_path(task))

    async def results(self, task: Task) -> list[Result]:
        """List a task's results, oldest first."""
        return [Result.of(item) for item in await self._list_all(f"{self._tasks_path(task)}/results", "results")]

    async def download(self, result: Result) -> AsyncGenerator[bytes]:
        """Download one of a task's outputs (a result), and yield the bytes of a zip archive of its files.

        Raises `NotFound` if the result has no files.
        """
        if not result.download_url:
            raise NotFound(f"The result {result.name} has no files.")
        path = f"{self._tasks_path()}/{path_segment(result.task_id)}/results/{path_segment(result.id)}/content"
        async with self._session.open_stream("GET", path) as response:
            await require_success(response)
            async for chunk in response.aiter_bytes():
                yield chunk

    async def events(self, of: Version | Task) -> list[Event]:
        """List the events of a version or a task, oldest first.

        For a version, only the latest 1,000 events from the last 7 days are listed.
        """
        if isinstance(of, Task):
            events = await self._list_all(f"{self._tasks_path(of)}/events", "events")
            return [Event.of(item | {"time": item["createdAt"]}) for item in events]
        return [
            Event.of(item)
            for item in (await self._session.request_json("GET", self._version_resource_path(of, "events")))["events"]
        ]

    async def logs(
        self, of: Version | Task, *, tail: int | None = None, follow: bool = False
    ) -> AsyncGenerator[LogLine]:
        """Yield the last `tail` log lines of a function version or a task. The default is 1,000 lines.

        With `follow`, keep yielding new lines. For a version, that continues until the version is deleted. For a task,
        it continues until the task ends or is deleted.
        """
        path = f"{self._tasks_path(of)}/logs" if isinstance(of, Task) else self._version_resource_path(of, "logs")

        async def has_ended() -> bool:
            try:
                if isinstance(of, Task):
                    return (await self.task(of.id)).has_ended
                await self._session.request_json("GET", path, params={"tail": 0})
            except NotFound:
                return True
            return False

        async with aclosing(read_log(self._session, path, tail, follow, has_ended)) as lines:
            async for line in lines:
                yield line

    def _version_resource_path(self, version: Version, resource: str) -> str:
        return f"{self._session.account_root('/v2/nvcf')}/{resource}/{version_path(version)}"

    def _tasks_path(self, task: Task | None = None) -> str:
        return f"{self._session.account_root('/v1/nvct')}/tasks" + (f"/{path_segment(task.id)}" if task else "")

    async def _list_all(self, path: str, field: str) -> list[dict[str, Any]]:
        items, cursor = [], None
        while True:
            page = await self._session.request_json("GET", path, params={"limit": _PAGE_SIZE, "cursor": cursor})
            items += page[field]
            if not (cursor := page.get("cursor")):
                return items
