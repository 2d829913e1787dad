"""Uploading a task's files: the directory that a result names, and in the end whatever is left or has changed."""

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
_MOST_STAMPS = 200_000  # Files past this may be stored twice.
_LONGEST_RETRY_SECONDS = 15


class Unstorable(Exception):
    """Some of a task's files cannot be stored, and waiting longer will not help."""


class Uploads:
    """Stores files, and retries for as long as that fails. `on_failure` gets the reason and the count in a row."""

    def __init__(
        self,
        directory: Path,
        link: TaskLink,
        tell: Callable[[News], Awaitable[Standing]],
        on_failure: Callable[[str, int], Awaitable[None]],
    ) -> None:
        self.most_bytes: int | None = None
        """The size limit of an archive, as the plane last gave it."""
        self._directory = str(directory)
        self._link = link
        self._tell = tell
        self._on_failure = on_failure
        self._stamps: set[bytes] = set()
        self._digests: set[str] = set()
        """These two are of the files and the parts that are stored."""

    async def begin(self) -> None:
        """Tell the plane that files will come, and find out which an earlier worker has stored."""
        standing = await self._tell(News(has_unstored_files=True))
        self._digests = set(standing.digests)

        def recall() -> None:
            for name in filter(self.has_directory, standing.uploaded):
                for part in files.parts(files.walk(self._directory, name, _ignore), self.most_bytes, _ignore):
                    if files.digest(part) in self._digests:
                        self._remember(part)

        await asyncio.to_thread(recall)

    def has_directory(self, name: str) -> bool:
        """Any other name of a result is only a label."""
        if _DIRECTORY_NAME.fullmatch(name):
            with suppress(OSError), open_folder(self._directory, name):
                return True
        return False

    async def store_directory(self, step: Progress) -> None:
        """Store the directory that a report names. A file that cannot be stored now is left for `store_rest`."""
        sent: set[str] = set()

        async def attempt() -> None:
            await self._store_parts(step, step.name, files.walk(self._directory, step.name, _ignore), sent, _ignore)
            if not sent:
                await self._store(step, step.name, [])

        await self._retry(attempt)

    async def store_rest(self, percent: int, is_out_of_time: Callable[[], bool]) -> None:
        """Store every file that has not been stored as it now is.

        An outage is always waited out. A file that is itself the trouble, being unreadable or too large, raises
        `Unstorable` once all others are stored and `is_out_of_time`.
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
        """`sent` collects the digests of this result's parts, so that another attempt goes on from them."""
        parts = files.parts(listed, self.most_bytes, refuse)
        while part := await asyncio.to_thread(next, parts, None):
            if (digest := files.digest(part)) not in (self._digests if step.is_rest else sent):
                await self._store(step.changed(digest=digest, part=len(sent) + 1), top, part)
                sent.add(digest)
                self._digests.add(digest)
                self._remember(part)

    async def _store(self, step: Progress, top: str, part: list[File]) -> None:
        archive = uuid4()  # New for each attempt, as the plane may still be cleaning up after the last.
        await self._link.upload(archive, zipped(self._directory, top, part))
        standing = await self._tell(News(progress=step.changed(archive=archive)))
        if archive not in (standing.recorded, standing.latest and standing.latest.archive):
            raise Unavailable("The plane has not recorded the result.")

    def _remember(self, part: list[File]) -> None:
        if len(self._stamps) < _MOST_STAMPS:
            self._stamps.update(file.stamp for file in part)


def _ignore(refusal: str) -> None:
    pass
