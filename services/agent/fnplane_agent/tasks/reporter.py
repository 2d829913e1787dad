"""Sends a task's progress and results to the `tasks` service. During an outage, reports queue in order."""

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
    """The `tasks` service says that the task has been deleted."""


class Reporter:
    """Reports one task's progress to the control plane, and uploads its files.

    A task that has reported 100% gets `exit_seconds` to exit, so that its exit code can decide whether it succeeded.
    While it is still writing files it gets longer, up to its grace period.

    `outcome` returns the final report of a task that has exited by itself. Normally the end of the instance conveys
    that result, after the uploads. The reporter sends it earlier only if the uploads keep failing.

    `can_set_aside` says that the caller keeps files that cannot be uploaded, so the reporter may give up on them.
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
        """Whether the task has been told to stop. The reporter's owner sets this."""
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
        """Whether the `tasks` service has said that the task no longer exists."""
        return self._standing.is_deleted

    async def run(self) -> None:
        """Report until the task has exited and its files are uploaded, or the control plane wants no more.

        Raises `UploadAbandoned` if some files can never be uploaded.
        """
        with suppress(_Deleted):
            async with background(self._watch()):
                await self._pass_on()

    async def _watch(self) -> None:
        """Queue a report for each change of the progress file, and then None when the task has exited."""
        try:
            async for written in self._writes:
                await self._waiting.put(News(progress=written.progress))
        except progress.Broken as error:
            await self._waiting.put(News(problem=f"The progress file is broken: {error}."[:1000]))
        while not self._has_exited():  # noqa: ASYNC110  # A sidecar has no event for the exit.
            await asyncio.sleep(progress.LOOK_SECONDS)
        self._exited_at = time.monotonic()
        await self._waiting.put(None)
        if self._uploads and self._outcome():
            with suppress(NotFound):  # Report the exit at once, so that upload time does not count as runtime.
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
        """Wait for the next report to send, or return None when the task has exited.

        A task that stays at 100% without exiting or changing its files is reported as complete.
        """
        if self._percent < 100 or self._standing.is_final:
            return await self._next_within(_HEARTBEAT_SECONDS)
        deadline, before = time.monotonic() + self._grace_seconds, await self._fingerprint()
        while (news := await self._next_within(self._exit_seconds)) == News():
            if (now := await self._fingerprint()) == before or time.monotonic() >= deadline:
                return News(lingers=True)
            before = now
        return news

    async def _next_within(self, seconds: float) -> News | None:
        """Return the next queued report, or an empty one, which serves as a heartbeat, after `seconds`."""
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
        """Return whether to give up on unstorable files: the caller keeps them, and the exit was a grace period ago."""
        return self._can_set_aside and time.monotonic() - self._exited_at > self._grace_seconds

    async def _tell_progress(self, step: Progress) -> None:
        told = self._standing.latest
        # An earlier agent has already reported this step.
        if told and (told.name, told.percent) == (step.name, step.percent):
            return
        if self._uploads and self._uploads.has_directory(step.name):
            await self._uploads.store_directory(step)
        else:
            await self._tell(News(progress=step))

    async def _tell_lingering(self) -> None:
        """Upload the remaining files of a task that is at 100% but still running, and report it as complete."""
        self._lingers = True
        if self._uploads:
            await self._uploads.store_rest(self._percent, self._is_out_of_time)
        if not self._has_exited():
            await self._tell(News(lingers=True))

    async def _tell_failure(self, reason: str, failures: int) -> None:
        """Report a failed upload. After several failures in a row, include the task's outcome if it is known."""
        if failures.bit_count() == 1:
            log.warning("The files of task %s cannot be stored yet. %s", self._task_id, reason)
        outcome = self._outcome() if self._has_exited() else News(lingers=self._lingers)
        news = outcome if outcome and failures >= _FAILURES_BEFORE_OUTCOME else News()
        await self._tell(news.changed(storage_error=reason[:1000]))

    async def _tell(self, news: News) -> Standing:
        """Send a report, retrying through outages, and return the acknowledgement."""

        async def tell() -> Standing:
            try:
                return await self._link.tell(news)
            except NotFound as error:  # This comes from `icms`, which issues the reporter's token.
                # The control plane has no record of the instance, as after a restore from a backup.
                raise (Unstorable if self.is_stopped and self._has_exited() else Unavailable)(str(error)) from error

        self._standing = await persist("Reporting a task", tell) or self._standing
        if self._standing.is_deleted:
            raise _Deleted
        if self._uploads:
            self._uploads.most_bytes = self._standing.most_bytes
        return self._standing
