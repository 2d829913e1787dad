"""Telling `tasks` what a task writes in its results directory. While the plane is away, news waits in order."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from fnplane_agent.tasks import files, progress
from fnplane_agent.tasks.uploads import Unstorable, Uploads
from fnplane_core.clients.tasks import News, Progress, Standing, TaskLink
from fnplane_core.errors import NotFound, Unavailable
from fnplane_core.loops import background, persist
from fnplane_core.workloads import Launch

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 60
_MOST_WAITING = 1000
_FAILURES_BEFORE_OUTCOME = 4


class _Deleted(Exception):
    pass


class Reporter:
    """Reports one task's progress and stores its files.

    A task that has reported 100 has `exit_seconds` to exit, and with that to say whether it has really succeeded.
    While it is still writing files it gets longer, up to its grace period.
    `outcome` gives the news that would end a task that has exited by itself. An instance's end normally says that, once
    its files are stored. This says it sooner only while they cannot be.
    """

    def __init__(
        self,
        launch: Launch,
        directory: Path,
        link: TaskLink,
        progress_timeout: timedelta,
        has_exited: Callable[[], bool],
        outcome: Callable[[], News | None] = lambda: None,
        exit_seconds: float = 5,
        *,
        can_set_aside: bool = False,
    ) -> None:
        self.is_stopped = False
        """Its owner sets this once the task has been told to stop."""
        self._task_id = launch.version_id
        self._uploads = Uploads(directory, link, self._tell, self._tell_failure) if launch.uploads else None
        self._writes = progress.follow(str(directory), launch.version_id, progress_timeout, has_exited)
        self._directory = str(directory)
        self._link = link
        self._has_exited = has_exited
        self._outcome = outcome
        self._exit_seconds = exit_seconds
        self._can_set_aside = can_set_aside
        self._waiting: asyncio.Queue[News | None] = asyncio.Queue(_MOST_WAITING)
        self._standing = Standing(is_final=False)
        self._lingers = False
        self._grace_seconds = launch.drain_timeout.total_seconds()
        self._exited_at = math.inf

    @property
    def is_deleted(self) -> bool:
        """Whether `tasks` has said that it has no such task."""
        return self._standing.is_deleted

    async def run(self) -> None:
        """Return when the task has exited and all is stored, or when nothing more is wanted. Raises `Unstorable`."""
        with suppress(_Deleted):
            async with background(self._watch()):
                await self._pass_on()

    async def _watch(self) -> None:
        try:
            async for written in self._writes:
                await self._waiting.put(News(progress=written.progress))
        except progress.Broken as error:
            await self._waiting.put(News(problem=f"The progress file is broken: {error}."[:1000]))
        while not self._has_exited():  # noqa: ASYNC110 (A sidecar has no event for it.)
            await asyncio.sleep(progress.LOOK_SECONDS)
        self._exited_at = time.monotonic()
        await self._waiting.put(None)
        if self._uploads and self._outcome():
            with suppress(NotFound):  # This goes ahead of any upload, which must not count as runtime.
                await persist("Reporting a task's exit", lambda: self._link.tell(News(has_exited=True)))

    async def _pass_on(self) -> None:
        await (self._uploads.begin() if self._uploads else self._tell(News()))
        while (self._uploads or not self._standing.is_final) and (news := await self._next()):
            if news.progress:
                await self._tell_progress(news.progress)
            elif news.lingers:
                await self._tell_lingering()
            else:
                await self._tell(news)
        if self._uploads:
            await self._uploads.store_rest(self._percent, self._is_out_of_time)
            await self._tell(News(has_unstored_files=False))

    async def _next(self) -> News | None:
        """Wait for the next thing to say. None means that the task has exited."""
        if self._percent < 100 or self._standing.is_final:
            return await self._next_within(_HEARTBEAT_SECONDS)
        deadline, before = time.monotonic() + self._grace_seconds, await self._fingerprint()
        while (news := await self._next_within(self._exit_seconds)) == News():
            if (now := await self._fingerprint()) == before or time.monotonic() >= deadline:
                return News(lingers=True)
            before = now
        return news

    async def _next_within(self, seconds: float) -> News | None:
        try:
            async with asyncio.timeout(seconds):
                return await self._waiting.get()
        except TimeoutError:
            return News()

    async def _fingerprint(self) -> bytes:
        return await asyncio.to_thread(files.fingerprint, self._directory) if self._uploads else b""

    @property
    def _percent(self) -> int:
        return self._standing.latest.percent if self._standing.latest else 0

    def _is_out_of_time(self) -> bool:
        """Return whether the task exited over a grace period ago, and its files can outlast its instance."""
        return self._can_set_aside and time.monotonic() - self._exited_at > self._grace_seconds

    async def _tell_progress(self, step: Progress) -> None:
        told = self._standing.latest
        if told and (told.name, told.percent) == (step.name, step.percent):  # By an earlier agent.
            return
        if self._uploads and self._uploads.has_directory(step.name):
            await self._uploads.store_directory(step)
        else:
            await self._tell(News(progress=step))

    async def _tell_lingering(self) -> None:
        self._lingers = True
        if self._uploads:
            await self._uploads.store_rest(self._percent, self._is_out_of_time)
        if not self._has_exited():
            await self._tell(News(lingers=True))

    async def _tell_failure(self, reason: str, failures: int) -> None:
        if failures.bit_count() == 1:
            log.warning("The files of task %s cannot be stored yet. %s", self._task_id, reason)
        outcome = self._outcome() if self._has_exited() else News(lingers=self._lingers)
        news = outcome if outcome and failures >= _FAILURES_BEFORE_OUTCOME else News()
        await self._tell(news.changed(storage_error=reason[:1000]))

    async def _tell(self, news: News) -> Standing:
        async def tell() -> Standing:
            try:
                return await self._link.tell(news)
            except NotFound as error:  # It is from `icms`, which makes out the credential.
                # The plane has no record of the instance, as after a restore.
                raise (Unstorable if self.is_stopped and self._has_exited() else Unavailable)(str(error)) from error

        self._standing = await persist("Reporting a task", tell) or self._standing
        if self._standing.is_deleted:
            raise _Deleted
        if self._uploads:
            self._uploads.most_bytes = self._standing.most_bytes
        return self._standing
