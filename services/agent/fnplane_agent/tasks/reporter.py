"""Telling `tasks` what a task writes in its results directory. While the plane is away, news waits in order."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from datetime import timedelta
from pathlib import Path

from fnplane_agent.tasks import progress
from fnplane_agent.tasks.progress import Broken, Written
from fnplane_agent.tasks.uploads import REST, Uploads
from fnplane_core.clients.tasks import News, Progress, Standing, TaskLink
from fnplane_core.clock import utc_now
from fnplane_core.errors import Conflict, DomainError, NotFound, Unavailable
from fnplane_core.loops import persist, task_group
from fnplane_core.workloads import Launch

_LOOK_SECONDS = 0.05
_HALF_WRITTEN_SECONDS = 1
_HEARTBEAT_SECONDS = 60
_MOST_WAITING = 1000


class Reporter:
    """A task that has reported 100 has `exit_seconds` to exit, and with that to say whether it has really succeeded."""

    def __init__(
        self, launch: Launch, directory: Path, link: TaskLink, progress_timeout: timedelta, exit_seconds: float = 5
    ) -> None:
        self._task_id = launch.version_id
        self._uploads = Uploads(directory, link) if launch.task and launch.task.uploads else None
        self._directory = str(directory)
        self._link = link
        self._progress_timeout = progress_timeout
        self._exit_seconds = exit_seconds
        self._waiting: asyncio.Queue[News | None] = asyncio.Queue(_MOST_WAITING)
        self._standing = Standing(is_final=False)

    async def run(self, has_exited: Callable[[], bool]) -> None:
        """Returns when all that the task wrote before it exited has been told, or when nothing more can count."""
        async with task_group() as group:
            watching = group.create_task(self._watch(has_exited))
            try:
                await self._pass_on(has_exited)
            except Conflict:
                pass  # The task has ended.
            except (OSError, DomainError) as error:
                why = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
                await self._tell(News(problem=f"A result cannot be stored: {why}."[:1000]))
            watching.cancel()

    async def _watch(self, has_exited: Callable[[], bool]) -> None:
        try:
            async for written in self._writes(has_exited):
                await self._waiting.put(News(progress=written.progress))
        except Broken as error:
            await self._waiting.put(News(problem=f"The progress file is broken: {error}."[:1000]))
        await self._waiting.put(None)

    async def _writes(self, has_exited: Callable[[], bool]) -> AsyncIterator[Written]:
        """Each that changes the name or the percentage."""
        seen, latest, broken_since, is_last = None, None, None, False
        while not is_last:
            is_last = has_exited()
            try:
                if (text := progress.read(self._directory)) is not None and text != seen:
                    written = progress.parse(text, self._task_id, uploads=self._uploads is not None)
                    if latest is None or (written.name, written.percent_complete) != (
                        latest.name,
                        latest.percent_complete,
                    ):
                        yield written
                    seen, latest = text, written
                broken_since = None
            except Broken:
                broken_since = broken_since or time.monotonic()
                if is_last or time.monotonic() - broken_since > _HALF_WRITTEN_SECONDS:
                    raise
            if latest and not is_last:
                latest.require_fresh(utc_now(), self._progress_timeout)
            await asyncio.sleep(0 if is_last else _LOOK_SECONDS)

    async def _pass_on(self, has_exited: Callable[[], bool]) -> None:
        await self._tell(News())
        if self._uploads:
            self._uploads.done |= self._standing.uploaded
        while not self._standing.is_final:
            is_done = self._percent == 100
            try:
                async with asyncio.timeout(self._exit_seconds if is_done else _HEARTBEAT_SECONDS):
                    news = await self._waiting.get()
            except TimeoutError:
                news = News(lingers=is_done)
            if (news is None or news.lingers) and self._uploads and (rest := await self._uploads.rest(self._percent)):
                await self._tell(News(progress=rest))
            if news is None:
                return
            if news.progress:
                await self._tell_progress(news.progress)
            elif not (news.lingers and has_exited()):
                await self._tell(news)

    @property
    def _percent(self) -> int:
        return self._standing.latest.percent if self._standing.latest else 0

    async def _tell_progress(self, step: Progress) -> None:
        told = self._standing.latest
        if told and step.percent == told.percent and told.name in (step.name, REST):  # By an earlier agent.
            return
        await self._tell(News(progress=await self._uploads.named(step) if self._uploads and step.name else step))

    async def _tell(self, news: News) -> None:
        async def tell() -> Standing:
            try:
                return await self._link.tell(news)
            except NotFound as error:  # Of a task that is gone, `tasks` says that it is final.
                raise Unavailable(str(error)) from error

        self._standing = await persist("Reporting a task", tell) or self._standing
