"""A call's output directory, and what the function leaves in it.

A container can replace anything there with a link that leads out, at any moment, and the directory itself too. So each
part of a path is opened from the one before it, and no link is followed.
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

from fnplane_relay.frames import CHUNK_BYTES

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_PROGRESS = "progress"
_MOST_ENTRIES = 10_000
_MOST_LEVELS = 32
_REQUEST_ID = re.compile(r"[0-9a-f-]{36}")


class OutputDirs:
    """Makes a new directory for every call, and removes it afterwards.

    None is used again, even under a new name: a function that still has it open could write there during the next call.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._in_use: set[str] = set()

    def make(self, request_id: str) -> str:
        """Return the directory's path. On a full disk it is not made, and the call goes on without it."""
        directory = f"{self._root}/{request_id}"
        try:
            os.mkdir(directory)
            with open_folder(directory) as opened:
                os.chmod(opened, 0o777)  # The function may run as any user. What is above the root keeps others out.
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
        with suppress(RecursionError):  # It then goes with the instance.
            shutil.rmtree(directory, ignore_errors=True)

    def sweep(self) -> None:
        """Remove the directories of calls that have ended, which a killed worker or a late write can leave."""
        with suppress(OSError), os.scandir(self._root) as entries:
            for entry in list(islice(entries, _MOST_ENTRIES)):
                if _REQUEST_ID.fullmatch(entry.name) and entry.path not in self._in_use:
                    self.remove(entry.path)


class Progress(msgspec.Struct, rename="camel"):
    progress: Annotated[float, msgspec.Meta(ge=0, le=100)]
    partial_response: msgspec.Raw = msgspec.Raw(b"null")


class ProgressFile:
    def __init__(self, output_dir: str) -> None:
        self._output_dir = output_dir
        self._reported: tuple[int, bytes] | None = None

    def news(self) -> Progress | None:
        """What has been written since the last news. A file that does not parse may be half written, and is skipped."""
        try:
            with open_output(self._output_dir, _PROGRESS) as file:
                text = file.read(CHUNK_BYTES) or b""
                written = os.fstat(file.fileno()).st_mtime_ns, text
            progress = msgspec.json.decode(text, type=Progress)
        except (OSError, ValueError, msgspec.DecodeError, RecursionError):
            return None
        if written == self._reported:
            return None
        self._reported = written
        return progress


def open_output(output_dir: str, path: str) -> io.FileIO:
    """Raises `OSError` for anything but a regular file."""
    *folders, name = path.split("/")
    with open_folder(output_dir, *folders) as folder:
        opened = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(opened).st_mode):
        os.close(opened)
        raise OSError(errno.EINVAL, "Not a regular file")
    return io.FileIO(opened)


def output_files(output_dir: str, *, skip: str = _PROGRESS) -> dict[str, int]:
    """The size of each regular file but `skip`, by its path within the directory. Raises `OSError`."""
    found, seen = {}, 0
    unread: list[tuple[str, ...]] = [()]
    while unread:
        folders = unread.pop()
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            open_folder(output_dir, *folders) as folder,
            os.scandir(folder) as entries,
        ):
            for entry in entries:
                if (seen := seen + 1) > _MOST_ENTRIES or len(folders) > _MOST_LEVELS:
                    raise OSError(errno.E2BIG, f"More than {_MOST_ENTRIES} entries or {_MOST_LEVELS} levels")
                if entry.is_dir(follow_symlinks=False):
                    unread.append((*folders, entry.name))
                elif entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        found["/".join((*folders, entry.name))] = entry.stat(follow_symlinks=False).st_size
    found.pop(skip, None)
    return found


@contextmanager
def open_folder(output_dir: str, *names: str) -> Iterator[int]:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    opened = os.open(output_dir, flags)
    try:
        for name in names:
            opened, parent = os.open(name, flags, dir_fd=opened), opened
            os.close(parent)
        yield opened
    finally:
        os.close(opened)
