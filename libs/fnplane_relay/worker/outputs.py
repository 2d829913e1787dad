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
from collections.abc import Iterator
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


class OutputDirs:
    """Creates a new output directory for every call, and removes it afterwards.

    A directory is never reused, even under a new name, because a function that still has it open could write to it
    during the next call.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._in_use: set[str] = set()

    def create(self, request_id: str) -> str:
        """Create the directory for a call's output files, and return its path.

        If the disk is full, the path is returned although the directory does not exist. The call can then still run.
        """
        directory = f"{self._root}/{request_id}"
        try:
            os.mkdir(directory)
            with open_directory(directory) as fd:
                # The function may run as any user. The permissions of the root's parent keep other users out.
                os.chmod(fd, 0o777)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
        self._in_use.add(directory)
        return directory

    def remove(self, directory: str) -> None:
        self._in_use.discard(directory)
        with suppress(OSError):
            os.rmdir(directory)
            return
        with suppress(RecursionError):  # A tree that is too deep is removed with the instance.
            shutil.rmtree(directory, ignore_errors=True)

    def sweep(self) -> None:
        """Remove leftover output directories that belong to no running call.

        One is left behind if a worker is killed, or if the function writes to it while it is being removed.
        """
        with suppress(OSError), os.scandir(self._root) as entries:
            for entry in list(islice(entries, _MAX_ENTRIES)):
                if _REQUEST_ID.fullmatch(entry.name) and entry.path not in self._in_use:
                    self.remove(entry.path)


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
