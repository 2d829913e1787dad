"""The client's methods for tasks, and for the logs, events and secrets of both tasks and versions."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fnplane.client.errors import NotFound
from fnplane.client.functions import ids_of
from fnplane.client.link import Link, require_success, segment
from fnplane.client.logs import read_log
from fnplane.client.models import Event, Json, LogLine, Result, Task, Version
from fnplane.client.names import is_id, one_of

_PAGE = 1000


class Tasks:
    _link: Link

    async def launch(self, definition: Json) -> Task:
        """Start a task, without waiting for it. `definition` is the API's JSON."""
        return Task.of((await self._link.ask("POST", self._tasks(), json=definition))["task"])

    async def tasks(self) -> list[Task]:
        """List the account's tasks, newest first."""
        return [Task.of(it) for it in await self._pages(self._tasks(), "tasks")]

    async def task(self, name: str) -> Task:
        """Find a task by id, id prefix or name. If several tasks have the name, return the newest."""
        if not is_id(name):
            tasks = await self.tasks()
            name = one_of([it for it in tasks if it.name == name][:1] or tasks, name, "task").id
        return Task.of((await self._link.ask("GET", f"{self._tasks()}/{name}"))["task"])

    async def cancel_task(self, task: Task) -> Task:
        """Stop a task, and return its new state."""
        return Task.of((await self._link.ask("POST", f"{self._tasks(task)}/cancel"))["task"])

    async def delete_task(self, task: Task) -> None:
        """Delete a task, with its events, results and secrets."""
        await self._link.ask("DELETE", self._tasks(task))

    async def results(self, task: Task) -> list[Result]:
        """List a task's results, oldest first."""
        return [Result.of(it) for it in await self._pages(f"{self._tasks(task)}/results", "results")]

    async def download(self, result: Result) -> AsyncGenerator[bytes]:
        """Yield the bytes of a zip file that holds a result's files."""
        if not result.download_url:
            raise NotFound(f"The result {result.name} has no files.")
        path = f"{self._tasks()}/{segment(result.task_id)}/results/{segment(result.id)}/content"
        async with self._link.opening("GET", path) as response:
            await require_success(response)
            async for chunk in response.aiter_bytes():
                yield chunk

    async def events(self, of: Version | Task) -> list[Event]:
        """List the events of a version or a task, oldest first."""
        if isinstance(of, Task):
            events = await self._pages(f"{self._tasks(of)}/events", "events")
            return [Event.of(it | {"time": it["createdAt"]}) for it in events]
        return [Event.of(it) for it in (await self._link.ask("GET", self._about(of, "events")))["events"]]

    async def logs(
        self, of: Version | Task, *, tail: int | None = None, follow: bool = False
    ) -> AsyncGenerator[LogLine]:
        """Yield the last `tail` log lines of a version or a task.

        With `follow`, keep yielding new lines until the task ends, or the version or task is deleted.
        """
        path = f"{self._tasks(of)}/logs" if isinstance(of, Task) else self._about(of, "logs")

        async def has_ended() -> bool:
            try:
                if isinstance(of, Task):
                    return (await self.task(of.id)).has_ended
                await self._link.ask("GET", path, params={"tail": 0})
            except NotFound:
                return True
            return False

        async with aclosing(read_log(self._link, path, tail, follow, has_ended)) as lines:
            async for line in lines:
                yield line

    async def set_secrets(self, of: Version | Task, secrets: Mapping[str, Any]) -> None:
        """Add or replace secrets by name, keeping the others. Running instances receive them without a restart."""
        if isinstance(of, Task):
            path = f"{self._link.within('/v1/nvct')}/secrets/tasks/{segment(of.id)}"
        else:
            path = self._about(of, "secrets")
        await self._link.ask("PUT", path, json={"secrets": [{"name": n, "value": v} for n, v in secrets.items()]})

    def _about(self, version: Version, subject: str) -> str:
        return f"{self._link.within('/v2/nvcf')}/{subject}/{ids_of(version)}"

    def _tasks(self, task: Task | None = None) -> str:
        return f"{self._link.within('/v1/nvct')}/tasks" + (f"/{segment(task.id)}" if task else "")

    async def _pages(self, path: str, field: str) -> list[dict[str, Any]]:
        found, cursor = [], None
        while True:
            page = await self._link.ask("GET", path, params={"limit": _PAGE, "cursor": cursor})
            found += page[field]
            if not (cursor := page.get("cursor")):
                return found
