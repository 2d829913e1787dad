"""Uploads the files in a task's results directory to the control plane.

A running task reports its progress in a file, where it can name a subdirectory that it has finished writing. That
subdirectory is then uploaded at once. When the task ends, every file that is not uploaded yet, or has changed since its
upload, is uploaded too. So are the files that a bundle's task has created or changed in its working directory.
"""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from uuid import uuid4

from fnplane_agent.tasks import files
from fnplane_agent.tasks.archive import stream_zip
from fnplane_agent.tasks.changed_files import WorkingDir
from fnplane_agent.tasks.files import OnUnstorable, ResultFile
from fnplane_contracts.errors import DomainError, Unavailable
from fnplane_contracts.task_reports import TaskProgress, TaskReport, TaskReportAck
from fnplane_core.clients.tasks import TaskWorkerClient
from fnplane_core.loops import backoff
from fnplane_relay.worker.outputs import open_directory

REMAINDER_NAME, WORKING_DIR_NAME = "the-rest", "working-dir"

_DIRECTORY_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9!_.*'()-]{1,190}")
_MAX_FINGERPRINTS = 200_000  # Files beyond this number may be uploaded twice.
_MAX_RETRY_SECONDS = 15


class UploadAbandoned(Exception):
    """Some of a task's files cannot be uploaded, and further retries would not help."""


class ResultUploader:
    """Uploads one task's result files as zip archives, and retries the uploads that fail.

    After each failure, `on_failure` is called with the reason and the number of consecutive failures.
    """

    def __init__(
        self,
        directory: Path,
        working_dir: WorkingDir | None,
        client: TaskWorkerClient,
        send_report: Callable[[TaskReport], Awaitable[TaskReportAck]],
        on_failure: Callable[[str, int], Awaitable[None]],
    ) -> None:
        self.max_archive_bytes: int | None = None
        """The size limit of each zip archive in which the task's output files are uploaded.

        The value comes from the control plane's latest response.
        """
        self._directory = str(directory)
        self._working_dir = working_dir
        self._client = client
        self._send_report = send_report
        self._on_failure = on_failure
        self._uploaded_files: set[bytes] = set()
        self._uploaded_parts: set[str] = set()
        """One hash for each group of files that has been uploaded. The final upload skips these groups."""

    async def begin(self) -> None:
        """Tell the control plane that the task will upload files, and learn which files are already uploaded.

        Some may be, if the agent or the sidecar has restarted while the task was running.
        """
        ack = await self._send_report(TaskReport(has_unstored_files=True))
        self._uploaded_parts = set(ack.digests)

        def find_uploaded() -> None:
            for name in filter(self.has_directory, ack.uploaded):
                for part in files.split_into_parts(
                    files.walk(self._directory, name, _ignore), self.max_archive_bytes, _ignore
                ):
                    if files.digest(part) in self._uploaded_parts:
                        self._mark_uploaded(part)

        await asyncio.to_thread(find_uploaded)
        if self._working_dir:
            await self._working_dir.load_manifest()

    def fingerprint(self) -> bytes:
        """Return a hash that changes whenever the task writes to a file that is to be uploaded."""
        in_working_dir = self._working_dir.all_files(_ignore) if self._working_dir else ()
        return files.fingerprint(chain(files.walk(self._directory, "", _ignore), in_working_dir))

    def has_directory(self, name: str) -> bool:
        """Return whether the task's results directory has a subdirectory called `name`.

        A task gives a name with each progress report. If a subdirectory has that name, its files are to be uploaded.
        Otherwise the name only labels a step of the task. A name that does not match `_DIRECTORY_NAME`, such as one
        with a space or a slash, always gives False.
        """
        if _DIRECTORY_NAME.fullmatch(name):
            with suppress(OSError), open_directory(self._directory, name):
                return True
        return False

    async def upload_directory(self, step: TaskProgress) -> None:
        """Upload one subdirectory of a task's results directory. The progress report `step` gives its name.

        Files that are unreadable or too large are skipped. The final upload, `upload_remainder`, tries them again.
        """
        sent: set[str] = set()

        async def attempt() -> None:
            listed = files.walk(self._directory, step.name, _ignore)
            await self._upload_parts(step, self._directory, listed, sent, _ignore)
            if not sent:
                await self._upload_archive(step, self._directory, [])

        await self._retry(attempt)

    async def upload_remainder(self, percent: int, is_out_of_time: Callable[[], bool]) -> None:
        """Upload every file in the task's results directory that is new, or has changed since it was uploaded.

        The files that it has written in its working directory go into a result of their own, as their names may clash.

        During an outage of the control plane, the upload is retried without limit. A file that is unreadable or too
        large is retried only until the callback `is_out_of_time` returns True. This method then uploads all the other
        files, and raises `UploadAbandoned`.
        """
        sources: list[tuple[str, str, Callable[[OnUnstorable], Iterator[ResultFile]], set[str]]]
        sources = [(REMAINDER_NAME, self._directory, partial(files.walk, self._directory, ""), set())]
        if working_dir := self._working_dir:
            await working_dir.load_manifest()
            sources.append((WORKING_DIR_NAME, working_dir.directory, working_dir.changed_files, set()))
        saw_unstorable = False

        async def attempt() -> None:
            nonlocal saw_unstorable
            is_last = saw_unstorable and is_out_of_time()
            reasons: deque[str] = deque(maxlen=1)
            for name, directory, list_files, sent in sources:
                step = TaskProgress(percent=percent, name=name, is_rest=True)
                unsent = (file for file in list_files(reasons.append) if file.fingerprint not in self._uploaded_files)
                await self._upload_parts(step, directory, unsent, sent, reasons.append)
            if reasons:
                saw_unstorable = True
                if is_last:
                    await self._send_report(TaskReport(storage_error=reasons[0][:1000]))
                    raise UploadAbandoned(reasons[0])
                raise Unavailable(reasons[0])

        await self._retry(attempt)

    async def _retry(self, attempt: Callable[[], Awaitable[None]]) -> None:
        for failures in count(1):
            try:
                await attempt()
                return
            except OSError as error:
                await self._on_failure(f"A file cannot be read: {error.strerror}.", failures)
            except DomainError as error:
                await self._on_failure(str(error), failures)
            await asyncio.sleep(backoff(failures, first=0.5, maximum=_MAX_RETRY_SECONDS))

    async def _upload_parts(
        self,
        step: TaskProgress,
        directory: str,
        listed: Iterator[ResultFile],
        sent: set[str],
        on_unstorable: OnUnstorable,
    ) -> None:
        """Split some of the files in `directory` (`listed`) into groups, and upload each group as a zip archive.

        The hash of each uploaded group is added to the set `sent`. A caller that retries passes the same set again, so
        that the groups that are already uploaded are skipped.
        """
        parts = files.split_into_parts(listed, self.max_archive_bytes, on_unstorable)
        while part := await asyncio.to_thread(next, parts, None):
            if (digest := files.digest(part)) not in (self._uploaded_parts if step.is_rest else sent):
                await self._upload_archive(step.changed(digest=digest, part=len(sent) + 1), directory, part)
                sent.add(digest)
                self._uploaded_parts.add(digest)
                self._mark_uploaded(part)

    async def _upload_archive(self, step: TaskProgress, directory: str, part: list[ResultFile]) -> None:
        archive = uuid4()  # Use a new id each time, as the control plane may still be cleaning up the last attempt.
        await self._client.upload(archive, stream_zip(directory, "" if step.is_rest else step.name, part))
        ack = await self._send_report(TaskReport(progress=step.changed(archive=archive)))
        if archive not in (ack.recorded, ack.latest and ack.latest.archive):
            raise Unavailable("The control plane has not recorded the result.")

    def _mark_uploaded(self, part: list[ResultFile]) -> None:
        if len(self._uploaded_files) < _MAX_FINGERPRINTS:
            self._uploaded_files.update(file.fingerprint for file in part)


def _ignore(reason: str) -> None:
    pass
