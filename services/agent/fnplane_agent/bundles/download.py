"""Downloads the files of a bundle that an account's cache lacks, and verifies every chunk."""

import asyncio
import os
import shutil
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from filelock import FileLock, Timeout

from fnplane_agent.artifacts.files import require_disk_space, run_in_thread
from fnplane_agent.bundles.layout import FILE_TIME_NS
from fnplane_agent.bundles.progress import StepProgress
from fnplane_agent.instances.base import StartFailed
from fnplane_contracts.bundles import BundleFile, Manifest, sha256_of
from fnplane_contracts.errors import Invalid

_SMALL_BYTES, _SMALL_AT_ONCE, _CHUNKS_AT_ONCE = 2**20, 6, 2
_LOCK_POLL_SECONDS = 0.2

NO_ROOM = "The function's bundle does not fit on the disk."
"""The sentence with which the message of `NoRoom` begins."""

ReadBundle = Callable[[str | None], Awaitable[bytes]]
"""A function that fetches the chunk with a given hash, or the bundle's manifest if it is given None."""


class NoRoom(StartFailed):
    """A bundle does not fit on the disk. It may once other bundles are evicted."""


class TreeDownload:
    """Fills the directory `tree` with a bundle's files, as hard links to an account's cached files.

    Many processes may fill the same tree at once. A file that has been written to since it was cached is replaced.
    """

    def __init__(
        self, account_dir: Path, tree: Path, read: ReadBundle, progress: StepProgress, disk_reserve: float
    ) -> None:
        self._files, self._parts = account_dir / "files", account_dir / "parts"
        self._tree = tree
        self._read = read
        self._progress = progress
        self._disk_reserve = disk_reserve
        self._received = self._total = 0

    async def run(self, manifest: Manifest) -> None:
        """Raise `Invalid` for a chunk with the wrong hash, or `NoRoom` if the disk is too full."""
        missing = await run_in_thread(self._link_cached, manifest)
        if not missing:
            return
        self._total = sum({self._cached(file): file.size for file in missing}.values())
        resumed = sum(part.stat().st_size for file in missing if (part := self._part(file)).exists())
        self._require_room(self._total - resumed)
        self._progress.announce("Downloading", f"Downloading {len(missing):,} of the bundle's files.")

        async def fetch_each(files: Iterator[BundleFile]) -> None:
            for file in files:
                await (self._fetch_whole(file) if len(file.chunks) == 1 else self._fetch_in_parts(file))

        small = (file for file in missing if file.size <= _SMALL_BYTES)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_SMALL_AT_ONCE):
                    group.create_task(fetch_each(small))
                group.create_task(fetch_each(file for file in missing if file.size > _SMALL_BYTES))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._progress.announce("Downloaded", f"Downloaded {self._received:,} bytes in {self._progress.seconds:.1f} s.")

    def _require_room(self, needed: int) -> None:
        try:
            require_disk_space(self._parts, needed, self._disk_reserve)
        except Invalid as error:
            raise NoRoom(f"{NO_ROOM} {error}") from None

    def _link_cached(self, manifest: Manifest) -> list[BundleFile]:
        """Link the files that are cached into the tree, and return the others."""
        for directory in (self._files, self._parts, *(self._tree / path for path in manifest.all_directories())):
            make_public_directory(directory)
        # A linked program finds its libraries from its real path, so the tree needs the links and empty files too.
        for link in manifest.links:
            with suppress(FileExistsError):
                (self._tree / link.path).symlink_to(link.target)
        for file in manifest.files:
            if not (file.size or (self._tree / file.path).exists()):
                with suppress(FileExistsError):
                    (self._tree / file.path).touch(exist_ok=False)
                    (self._tree / file.path).chmod(_mode(file))
        return [file for file in manifest.files if file.size and not self._link_if_cached(file)]

    def _link_if_cached(self, file: BundleFile) -> bool:
        if _is_intact(self._tree / file.path, file):
            return True
        with suppress(FileNotFoundError):  # The file may be evicted at any moment, until a tree links to it.
            if _is_intact(self._cached(file), file):
                self._link(self._cached(file), file)
                return True
        return False

    async def _fetch_whole(self, file: BundleFile) -> None:
        if self._link_if_cached(file):  # The bundle has the same content twice.
            return
        content, part = await self._fetch_chunk(file, file.chunks[0]), self._parts / token_hex(16)

        def store() -> None:
            with part.open("xb") as stream:
                stream.write(content)
                self._publish(stream, part, file)

        await run_in_thread(store)

    async def _fetch_in_parts(self, file: BundleFile) -> None:
        """Download a file of many chunks, resuming after the chunks that an earlier attempt has left."""
        part = self._part(file)
        async with _locked(part.with_suffix(".lock")):
            if await run_in_thread(self._link_if_cached, file):
                return
            with suppress(FileNotFoundError):
                part.chmod(0o644)  # An attempt may have ended just after making it read-only.
            with part.open("a+b") as stream:
                fetching = deque[asyncio.Task[bytes]]()
                try:
                    for chunk in file.chunks[await run_in_thread(_keep_valid_chunks, stream, file) :]:
                        fetching.append(asyncio.create_task(self._fetch_chunk(file, chunk)))
                        if len(fetching) == _CHUNKS_AT_ONCE:
                            await run_in_thread(stream.write, await fetching.popleft())
                    while fetching:
                        await run_in_thread(stream.write, await fetching.popleft())
                finally:
                    for task in fetching:
                        task.cancel()
                    await asyncio.gather(*fetching, return_exceptions=True)
                await run_in_thread(self._publish, stream, part, file)

    async def _fetch_chunk(self, file: BundleFile, chunk: str) -> bytes:
        content = await self._read(chunk)
        if await asyncio.to_thread(sha256_of, content) != chunk:
            raise Invalid(f"The control plane's copy of {file.path} does not match its hash.")
        self._require_room(len(content))  # Other downloads may have taken the room that there was at the start.
        self._received += len(content)
        self._progress.update("Downloading", f"{self._received:,} of {self._total:,} bytes of the bundle have arrived.")
        return content

    def _publish(self, stream: BinaryIO, part: Path, file: BundleFile) -> None:
        """Make a downloaded file read-only and durable, and add it to the tree and the cache."""
        stream.flush()
        os.fchmod(stream.fileno(), _mode(file))
        os.utime(part, ns=(FILE_TIME_NS, FILE_TIME_NS))
        os.fsync(stream.fileno())
        self._link(part, file)  # The link comes first, because a cached file that no tree links to is evicted.
        part.replace(self._cached(file))

    def _link(self, source: Path, file: BundleFile) -> None:
        destination, temporary = self._tree / file.path, self._parts / token_hex(16)
        try:
            try:
                temporary.hardlink_to(source)
            except OSError:  # The file has too many links, or the file system has no hard links.
                shutil.copy2(source, temporary)
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)

    def _cached(self, file: BundleFile) -> Path:
        return self._files / f"{file.content_id}{'-executable' * file.executable}"

    def _part(self, file: BundleFile) -> Path:
        return self._parts / self._cached(file).name


def make_public_directory(path: Path) -> None:
    """Create a directory and its missing parents, readable by any user of a container whatever the agent's umask."""
    if not path.is_dir():
        make_public_directory(path.parent)
        with suppress(FileExistsError):
            path.mkdir()
            path.chmod(0o755)


def _mode(file: BundleFile) -> int:
    return 0o555 if file.executable else 0o444


def _is_intact(path: Path, file: BundleFile) -> bool:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return False
    return (status.st_size, status.st_mtime_ns) == (file.size, FILE_TIME_NS)


def _keep_valid_chunks(stream: BinaryIO, file: BundleFile) -> int:
    """Truncate an unfinished download after its last correct chunk, and return the number of chunks kept."""
    stream.seek(0)
    for count, (chunk, offset, size) in enumerate(file.sized_chunks()):
        if sha256_of(stream.read(size)) != chunk:
            stream.truncate(offset)
            return count
    stream.truncate(file.size)
    return len(file.chunks)


@asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    lock = FileLock(path, blocking=False)
    while True:
        with suppress(Timeout):
            lock.acquire()
            break
        await asyncio.sleep(_LOCK_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
