"""Creates each call's output directory, and safely reads the files that the function writes there.

At any moment, a container can replace the directory or anything in it with a symbolic link that points outside. Each
path component is therefore opened relative to its parent, and links are never followed.
"""

import errno
import io
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from fnplane_relay.protocol.frames import CHUNK_BYTES

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_PROGRESS_FILE = "progress"
_MAX_ENTRIES = 10_000
_MAX_DEPTH = 32
_REQUEST_ID = re.compile(r"[0-9a-f-]{36}")
_MEMORY_DIR = "/dev/shm"
_MIN_FREE_MEMORY_BYTES = 1024**3
_EMPTY_BEFORE_MEMORY = 100

_remover = ThreadPoolExecutor(1, "remover")


class OutputDirs:
    """Creates a new output directory for every call, and removes it afterwards.

    A directory is never reused, even under a new name, because a function that still has it open could write to it
    during the next call.

    On a disk, a directory can cost more than all the rest of a quick call. So a plain process, which sees the host's
    paths, gets its directories in memory while it serves over a hundred calls a second, if it has never left a file.
    """

    def __init__(self, root: Path, process_id: str | None = None) -> None:
        """`process_id` is a unique name for the function if it is a process of this user, and otherwise None."""
        self._disk_root = self._root = str(root)
        self._memory_root = f"{_MEMORY_DIR}/fnplane-{process_id}" if process_id else None
        self._in_use: set[str] = set()
        self._may_use_memory = bool(process_id)
        self._empty_in_a_row, self._counted_since = 0, time.monotonic()

    def create(self, request_id: str) -> str:
        """Create the directory for a call's output files, and return its path.

        If the disk is full, the path is returned although the directory does not exist. The call can then still run.
        """
        directory = f"{self._root}/{request_id}"
        try:
            os.mkdir(directory)
            if not self._memory_root:
                with open_directory(directory) as fd:
                    # The function may run as any user. The permissions of the root's parent keep other users out.
                    os.chmod(fd, 0o777)
        except OSError as error:
            if self._root is not self._disk_root:  # It is full, or was cleaned up when its owner logged out.
                self._use_disk()
                return self.create(request_id)
            if error.errno not in DISK_FULL:
                raise
        self._in_use.add(directory)
        return directory

    def remove_if_empty(self, directory: str) -> bool:
        try:
            os.rmdir(directory)
        except OSError:
            self._may_use_memory = False
            self._use_disk()
            return False
        self._in_use.discard(directory)
        self._empty_in_a_row += 1
        if self._empty_in_a_row == _EMPTY_BEFORE_MEMORY:
            self._use_memory() if time.monotonic() - self._counted_since < 1 else self._use_disk()
        return True

    def on_server_error(self) -> None:
        """Stop using memory for good. The function may have failed to rename a file across file systems."""
        if self._root is not self._disk_root:
            self._may_use_memory = False
            self._use_disk()

    def remove(self, directory: str) -> None:
        if not self.remove_if_empty(directory):
            self._in_use.discard(directory)
            remove_in_background(*os.path.split(directory))

    def sweep(self) -> None:
        """Remove leftover output directories that belong to no running call. Call this about once a minute.

        One is left behind if a worker is killed, or if the function writes to it while it is being removed. A function
        that is seldom called also goes back to the disk.
        """
        self._use_disk()
        in_memory = [self._memory_root] if self._memory_root and _is_own_directory(self._memory_root) else []
        for root in (self._disk_root, *in_memory):
            with suppress(OSError), os.scandir(root) as entries:
                for entry in islice(entries, _MAX_ENTRIES):
                    if _REQUEST_ID.fullmatch(entry.name) and entry.path not in self._in_use:
                        remove_in_background(root, entry.name)
        for root in in_memory:
            with suppress(OSError):
                os.rmdir(root)

    def close(self) -> None:
        if self._memory_root and _is_own_directory(self._memory_root):
            remove_in_background(*os.path.split(self._memory_root))

    def _use_disk(self) -> None:
        self._root, self._empty_in_a_row, self._counted_since = self._disk_root, 0, time.monotonic()

    def _use_memory(self) -> None:
        with suppress(OSError):
            if (
                self._may_use_memory
                and self._memory_root
                and shutil.disk_usage(_MEMORY_DIR).free >= _MIN_FREE_MEMORY_BYTES
            ):
                Path(self._memory_root).mkdir(0o700, exist_ok=True)
                if _is_own_directory(self._memory_root):
                    self._root = self._memory_root


def _is_own_directory(path: str) -> bool:
    """Return whether `path` is a directory of this user. Any user can create a name in the shared memory directory."""
    with suppress(OSError), open_directory(path) as fd:
        return os.fstat(fd).st_uid == os.geteuid()
    return False


def remove_in_background(parent: str, name: str) -> None:
    """Remove a directory tree in a thread, as it may hold any number of files. A failure is ignored."""

    def remove() -> None:
        # A tree that is too deep is removed with the instance.
        with suppress(OSError, RecursionError), open_directory(parent) as fd:
            shutil.rmtree(name, ignore_errors=True, dir_fd=fd)

    _remover.submit(remove)


class CallProgress(msgspec.Struct, rename="camel"):
    """The content of a function's `progress` file: a percentage, and an optional partial response."""

    progress: Annotated[float, msgspec.Meta(ge=0, le=100)]
    partial_response: msgspec.Raw = msgspec.Raw(b"null")


class ProgressFile:
    """Watches the `progress` file in a call's output directory."""

    def __init__(self, output_dir: str) -> None:
        self._output_dir = output_dir
        self._reported: tuple[int, bytes] | None = None

    def read_update(self) -> CallProgress | None:
        """Return the call's progress if the file has changed since the last update, and otherwise None.

        A file that does not parse may be half written, and is ignored.
        """
        try:
            with open_output(self._output_dir, _PROGRESS_FILE) as file:
                text = file.read(CHUNK_BYTES) or b""
                snapshot = os.fstat(file.fileno()).st_mtime_ns, text
            progress = msgspec.json.decode(text, type=CallProgress)
        except (OSError, ValueError, msgspec.DecodeError, RecursionError):
            return None
        if snapshot == self._reported:
            return None
        self._reported = snapshot
        return progress


def open_output(output_dir: str, path: str) -> io.FileIO:
    """Open a file in an output directory for reading. Raises `OSError` unless it is a regular file."""
    *folders, name = path.split("/")
    with open_directory(output_dir, *folders) as folder:
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "Not a regular file")
    return io.FileIO(fd)


def output_files(output_dir: str, *, skip: str = _PROGRESS_FILE) -> dict[str, int]:
    """Return the size of each regular file under a call's output directory, by its relative path.

    The file named `skip`, by default the function's progress file, is left out. Raises `OSError` if the directory is
    unreadable, has too many entries or is nested too deeply.
    """
    sizes, seen = {}, 0
    pending: list[tuple[str, ...]] = [()]
    while pending:
        folders = pending.pop()
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            open_directory(output_dir, *folders) as folder,
            os.scandir(folder) as entries,
        ):
            for entry in entries:
                if (seen := seen + 1) > _MAX_ENTRIES or len(folders) > _MAX_DEPTH:
                    raise OSError(errno.E2BIG, f"More than {_MAX_ENTRIES} entries or {_MAX_DEPTH} levels")
                if entry.is_dir(follow_symlinks=False):
                    pending.append((*folders, entry.name))
                elif entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        sizes["/".join((*folders, entry.name))] = entry.stat(follow_symlinks=False).st_size
    sizes.pop(skip, None)
    return sizes


@contextmanager
def open_directory(path: str, *names: str) -> Iterator[int]:
    """Yield a file descriptor for the directory `path`, or for the subdirectory `path/names[0]/names[1]/...`.

    Raises `OSError` if the last component of `path`, or any of `names`, is a symbolic link. Links in the earlier
    components of `path` are followed.
    """
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    fd = os.open(path, flags)
    try:
        for name in names:
            fd, parent = os.open(name, flags, dir_fd=fd), fd
            os.close(parent)
        yield fd
    finally:
        os.close(fd)
