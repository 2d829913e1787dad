"""Uploads a task's files: the directory that each result names, and finally all files that are new or changed."""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

from fnplane_agent.tasks import files
from fnplane_agent.tasks.archive import zipped
from fnplane_agent.tasks.files import File, Refuse
from fnplane_core.clients.tasks import News, Progress, Standing, TaskLink
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.loops import backoff
from fnplane_relay.worker.outputs import open_folder

REST = "the-rest"

_DIRECTORY_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9!_.*'()-]{1,190}")
_MOST_STAMPS = 200_000  # Files beyond this number may be uploaded twice.
_LONGEST_RETRY_SECONDS = 15


class Unstorable(Exception):
    """Some of a task's files cannot be uploaded, and further retries would not help."""


class Uploads:
    """Uploads one task's result files as zip archives, and retries each upload until it succeeds.

    After each failure, `on_failure` is called with the reason and the number of consecutive failures.
    """

    def __init__(
        self,
        directory: Path,
        link: TaskLink,
        tell: Callable[[News], Awaitable[Standing]],
        on_failure: Callable[[str, int], Awaitable[None]],
    ) -> None:
        self.most_bytes: int | None = None
        """The size limit of one archive, from the control plane's latest response."""
        self._directory = str(directory)
        self._link = link
        self._tell = tell
        self._on_failure = on_failure
        self._stamps: set[bytes] = set()
        self._digests: set[str] = set()
        """The digests of the parts that have been uploaded. `_uploaded_files` has the fingerprints of their files."""

    async def begin(self) -> None:
        """Tell the control plane to expect files, and find out which ones an earlier agent or sidecar has uploaded."""
        standing = await self._tell(News(has_unstored_files=True))
        self._digests = set(standing.digests)

        def recall() -> None:
            for name in filter(self.has_directory, standing.uploaded):
                for part in files.parts(files.walk(self._directory, name, _ignore), self.most_bytes, _ignore):
                    if files.digest(part) in self._digests:
                        self._remember(part)

        await asyncio.to_thread(recall)

    def has_directory(self, name: str) -> bool:
        """Return whether a result's name is that of a subdirectory of the results. Any other name is only a label."""
        if _DIRECTORY_NAME.fullmatch(name):
            with suppress(OSError), open_folder(self._directory, name):
                return True
        return False

    async def store_directory(self, step: Progress) -> None:
        """Upload the directory that a progress report names. Unstorable files are left for `upload_remainder`."""
        sent: set[str] = set()

        async def attempt() -> None:
            await self._store_parts(step, step.name, files.walk(self._directory, step.name, _ignore), sent, _ignore)
            if not sent:
                await self._store(step, step.name, [])

        await self._retry(attempt)

    async def store_rest(self, percent: int, is_out_of_time: Callable[[], bool]) -> None:
        """Upload every file that is new or has changed since it was last uploaded.

        An outage is retried without limit. A file that is unreadable or too large raises `UploadAbandoned`, but only
        once all other files are uploaded and `is_out_of_time` returns True.
        """
        step, sent = Progress(percent=percent, name=REST, is_rest=True), set[str]()
        has_refused = False

        async def attempt() -> None:
            nonlocal has_refused
            is_last = has_refused and is_out_of_time()
            refusals: deque[str] = deque(maxlen=1)
            unsent = (it for it in files.walk(self._directory, "", refusals.append) if it.stamp not in self._stamps)
            await self._store_parts(step, "", unsent, sent, refusals.append)
            if refusals:
                has_refused = True
                if is_last:
                    await self._tell(News(storage_error=refusals[0][:1000]))
                    raise Unstorable(refusals[0])
                raise Unavailable(refusals[0])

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
            await asyncio.sleep(backoff(failures, first=0.5, most=_LONGEST_RETRY_SECONDS))

    async def _store_parts(
        self, step: Progress, top: str, listed: Iterator[File], sent: set[str], refuse: Refuse
    ) -> None:
        """Upload files as one archive for each part, skipping the parts that have been uploaded.

        `sent` collects the digests of this result's parts, so that a retry resumes after them.
        """
        parts = files.parts(listed, self.most_bytes, refuse)
        while part := await asyncio.to_thread(next, parts, None):
            if (digest := files.digest(part)) not in (self._digests if step.is_rest else sent):
                await self._store(step.changed(digest=digest, part=len(sent) + 1), top, part)
                sent.add(digest)
                self._digests.add(digest)
                self._remember(part)

    async def _store(self, step: Progress, top: str, part: list[File]) -> None:
        archive = uuid4()  # Use a new id each time, as the control plane may still be cleaning up the last attempt.
        await self._link.upload(archive, zipped(self._directory, top, part))
        standing = await self._tell(News(progress=step.changed(archive=archive)))
        if archive not in (standing.recorded, standing.latest and standing.latest.archive):
            raise Unavailable("The control plane has not recorded the result.")

    def _remember(self, part: list[File]) -> None:
        if len(self._stamps) < _MOST_STAMPS:
            self._stamps.update(file.stamp for file in part)


def _ignore(refusal: str) -> None:
    pass
