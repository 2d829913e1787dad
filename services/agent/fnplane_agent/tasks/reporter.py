"""Sends a task's progress and output files to the control plane's `tasks` service.

While that service is unreachable, reports are queued, and they are later sent in order.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from fnplane_agent.tasks import progress
from fnplane_agent.tasks.changed_files import WorkingDir
from fnplane_agent.tasks.uploads import ResultUploader, UploadAbandoned
from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_contracts.launches import Launch
from fnplane_contracts.task_reports import TaskProgress, TaskReport, TaskReportAck
from fnplane_core.clients.tasks import TaskWorkerClient
from fnplane_core.loops import background, retry_while_unavailable

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 60
_MAX_QUEUED_REPORTS = 1000
_FAILURES_BEFORE_OUTCOME = 4


class _TaskDeleted(Exception):
    """The `tasks` service says that the task has been deleted."""


class TaskReporter:
    """Reports one task's progress to the control plane, and uploads its output files.

    Once a task has reported 100%, the reporter waits `exit_seconds` for it to exit, so that its exit code can decide
    whether it succeeded. If the task is still writing files, the wait is extended, up to the task's grace period (the
    time that it is allowed for stopping). A task that still has not exited is reported as complete.

    Normally the agent tells the control plane whether a task succeeded, after the uploads have finished. If the uploads
    keep failing, the reporter does so instead. It asks the callback `outcome`, which returns the success or failure of
    a task that has exited by itself.

    A task that runs a bundle has a `working_dir`. The files that it writes there are uploaded when it ends.

    Set `keeps_unstored_files` if the caller keeps a local copy of files that cannot be uploaded. Only then may the
    reporter give up on a file that is unreadable or too large. With or without that flag, the reporter gives up on a
    stopped task's files if the control plane has no record of the instance.
    """

    def __init__(
        self,
        launch: Launch,
        directory: Path,
        client: TaskWorkerClient,
        progress_timeout: timedelta,
        has_exited: Callable[[], bool],
        outcome: Callable[[], TaskReport | None] = lambda: None,
        exit_seconds: float = 5,
        *,
        working_dir: WorkingDir | None = None,
        keeps_unstored_files: bool = False,
    ) -> None:
        self.is_stopped = False
        """Whether the task has been told to stop. The code that created the reporter sets this."""
        self._task_id = launch.id
        self._uploader = (
            ResultUploader(directory, working_dir, client, self._send, self._send_upload_failure)
            if launch.uploads
            else None
        )
        self._progress_updates = progress.follow(str(directory), launch.id, progress_timeout, has_exited)
        self._client = client
        self._has_exited = has_exited
        self._outcome = outcome
        self._exit_seconds = exit_seconds
        self._keeps_unstored_files = keeps_unstored_files
        self._queue: asyncio.Queue[TaskReport | None] = asyncio.Queue(_MAX_QUEUED_REPORTS)
        self._last_ack = TaskReportAck(is_final=False)
        self._completed_while_running = False
        self._grace_seconds = launch.drain_timeout.total_seconds()
        self._exited_at = math.inf

    @property
    def is_deleted(self) -> bool:
        """Whether the `tasks` service has said that the task no longer exists."""
        return self._last_ack.is_deleted

    async def run(self) -> None:
        """Send the task's progress and result files, until the task has exited and its files are uploaded.

        Return sooner if the control plane needs no more reports, for example because the task was deleted. Raises
        `UploadAbandoned` if some files can never be uploaded.
        """
        with suppress(_TaskDeleted):
            async with background(self._watch_progress()):
                await self._send_reports()

    async def _watch_progress(self) -> None:
        """Queue a report whenever the `name` or `percentComplete` in the task's progress file changes.

        If the file is invalid or has gone stale, queue a report that fails the task, and stop reading the file.

        When the task has exited, queue None to mark the end of the reports. If the task uploads files and exited by
        itself, also tell the control plane at once, so that the upload time does not count as running time.
        """
        try:
            async for progress_file in self._progress_updates:
                await self._queue.put(TaskReport(progress=progress_file.progress))
        except progress.InvalidProgress as error:
            await self._queue.put(TaskReport(problem=f"The progress file is broken: {error}."[:1000]))
        while not self._has_exited():  # noqa: ASYNC110  # A sidecar has no event for the exit.
            await asyncio.sleep(progress.POLL_SECONDS)
        self._exited_at = time.monotonic()
        await self._queue.put(None)
        if self._uploader and self._outcome():
            with suppress(NotFound):  # Report the exit at once, so that upload time does not count as runtime.
                await retry_while_unavailable(
                    "Reporting a task's exit", lambda: self._client.report(TaskReport(has_exited=True))
                )

    async def _send_reports(self) -> None:
        await (self._uploader.begin() if self._uploader else self._send(TaskReport()))
        while (self._uploader or not self._last_ack.is_final) and (report := await self._next_report()):
            if report.progress:
                await self._send_progress(report.progress)
            elif report.lingers:
                await self._send_early_completion()
            else:
                await self._send(report)
        if self._uploader:
            await self._uploader.upload_remainder(self._percent, self._is_out_of_time)
            await self._send(TaskReport(has_unstored_files=False))

    async def _next_report(self) -> TaskReport | None:
        """Wait for the next report to send to the control plane, or return None when the task has exited.

        If nothing happens for `_HEARTBEAT_SECONDS`, return an empty report as a heartbeat.

        A task may report 100% progress and then keep running. This method then waits until the task's output files have
        not changed for `exit_seconds`, and returns a report that declares the task complete. If the files keep
        changing, it returns that report anyway after about the task's grace period (the time that the task is allowed
        for stopping).
        """
        if self._percent < 100 or self._last_ack.is_final:
            return await self._next_report_within(_HEARTBEAT_SECONDS)
        deadline, previous = time.monotonic() + self._grace_seconds, await self._fingerprint()
        while (report := await self._next_report_within(self._exit_seconds)) == TaskReport():
            if (current := await self._fingerprint()) == previous or time.monotonic() >= deadline:
                return TaskReport(lingers=True)
            previous = current
        return report

    async def _next_report_within(self, seconds: float) -> TaskReport | None:
        """Return the next queued report. If none arrives within `seconds`, return an empty report as a heartbeat."""
        try:
            async with asyncio.timeout(seconds):
                return await self._queue.get()
        except TimeoutError:
            return TaskReport()

    async def _fingerprint(self) -> bytes:
        return await asyncio.to_thread(self._uploader.fingerprint) if self._uploader else b""

    @property
    def _percent(self) -> int:
        return self._last_ack.latest.percent if self._last_ack.latest else 0

    def _is_out_of_time(self) -> bool:
        """Return whether to give up on a task's output files that cannot be uploaded.

        Two conditions must hold. First, the code that created this reporter keeps a local copy of such files
        (`keeps_unstored_files`), so they will not be lost. Second, the time since the task exited is longer than its
        grace period, which is the time that the task is allowed for stopping.
        """
        return self._keeps_unstored_files and time.monotonic() - self._exited_at > self._grace_seconds

    async def _send_progress(self, step: TaskProgress) -> None:
        recorded = self._last_ack.latest
        # An earlier agent has already reported this step.
        if recorded and (recorded.name, recorded.percent) == (step.name, step.percent):
            return
        if self._uploader and self._uploader.has_directory(step.name):
            await self._uploader.upload_directory(step)
        else:
            await self._send(TaskReport(progress=step))

    async def _send_early_completion(self) -> None:
        """Handle a task that has reported 100% progress, but whose program is still running.

        Upload the task's remaining files. If the program has still not exited, tell the control plane that the task is
        complete.
        """
        self._completed_while_running = True
        if self._uploader:
            await self._uploader.upload_remainder(self._percent, self._is_out_of_time)
        if not self._has_exited():
            await self._send(TaskReport(lingers=True))

    async def _send_upload_failure(self, reason: str, failures: int) -> None:
        """Tell the control plane that an upload of the task's files has failed.

        Normally the task's outcome (success or failure) is reported only after its uploads have finished. Failing
        uploads could delay that for a long time. So after several failures in a row, this report also includes the
        outcome, if it is known.
        """
        if failures.bit_count() == 1:
            log.warning("The files of task %s cannot be stored yet. %s", self._task_id, reason)
        outcome = self._outcome() if self._has_exited() else TaskReport(lingers=self._completed_while_running)
        report = outcome if outcome and failures >= _FAILURES_BEFORE_OUTCOME else TaskReport()
        await self._send(report.changed(storage_error=reason[:1000]))

    async def _send(self, report: TaskReport) -> TaskReportAck:
        """Send a report, retrying through outages, and return the acknowledgement.

        Raises `_TaskDeleted` if the task has been deleted. Raises `UploadAbandoned` if the control plane has no record
        of the instance, and the task has been stopped and has exited.
        """

        async def attempt() -> TaskReportAck:
            try:
                return await self._client.report(report)
            except NotFound as error:  # This comes from `icms`, which issues the reporter's token.
                # The control plane has no record of the instance, as after a restore from a backup.
                raise (UploadAbandoned if self.is_stopped and self._has_exited() else Unavailable)(
                    str(error)
                ) from error

        self._last_ack = await retry_while_unavailable("Reporting a task", attempt) or self._last_ack
        if self._last_ack.is_deleted:
            raise _TaskDeleted
        if self._uploader:
            self._uploader.max_archive_bytes = self._last_ack.most_bytes
        return self._last_ack
