"""Lists the files in a task's results directory, and splits any number of them into archive-sized parts."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from fnplane_agent.tasks import progress
from fnplane_relay.worker.outputs import open_folder

_FILES_PER_PART = 10_000
_LONGEST_PATH = 4096
_ZIP_HEADER_BYTES = 200
# On systems that use the backslash as a separator, such a name could escape the folder that it is unpacked in.
_NOT_IN_A_ZIP = re.compile(r"[\\\udc80-\udcff]")

Refuse = Callable[[str], None]
"""A callback that receives a message saying which file cannot be uploaded, and why."""


class File(NamedTuple):
    """A regular file in a task's results directory."""

    path: str
    """The path relative to the results directory."""
    size: int
    stamp: bytes
    """A hash of the file's path, inode, size and times, which changes whenever the file does.

    It is compared only for equality, so a jump of the system clock cannot hide a change.
    """


def title(path: str) -> str:
    """Return a path that is safe in a zip, with backslashes and non-UTF-8 bytes percent-encoded."""
    return _NOT_IN_A_ZIP.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", path)


def digest(files: Iterable[File]) -> str:
    """Return a hash that identifies this set of files in their current state, regardless of their order."""
    return hashlib.blake2b(b"".join(sorted(file.stamp for file in files)), digest_size=16).hexdigest()


def walk(directory: str, top: str, refuse: Refuse) -> Iterator[File]:
    """Yield the readable regular files under the folder `root`, without following symlinks.

    An empty `root` means the whole results directory, except for the progress file.
    """
    unread = [top]
    while unread:
        folder = unread.pop()
        try:
            with open_folder(directory, *filter(None, folder.split("/"))) as opened, os.scandir(opened) as entries:
                for entry in entries:
                    path = f"{folder}/{entry.name}" if folder else entry.name
                    if len(path) > _LONGEST_PATH:
                        refuse(f"A path is longer than {_LONGEST_PATH} characters: {title(path)}")
                    elif entry.is_dir(follow_symlinks=False):
                        unread.append(path)
                    elif entry.is_file(follow_symlinks=False) and path != progress.FILE:
                        yield from _readable(entry, opened, path, refuse)
        except (FileNotFoundError, NotADirectoryError):
            pass  # The task has removed the folder.
        except OSError as error:
            refuse(f"The directory {title(folder) or '.'} cannot be read: {error.strerror}.")


def fingerprint(directory: str) -> bytes:
    """Return a hash that changes whenever any file in the results directory does, except the progress file."""
    hashed = hashlib.blake2b()
    for file in walk(directory, "", lambda refusal: None):
        hashed.update(file.stamp)
    return hashed.digest()


def _readable(entry: os.DirEntry[str], folder: int, path: str, refuse: Refuse) -> Iterator[File]:
    try:
        os.close(os.open(entry.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder))
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return
    except OSError as error:
        refuse(f"{title(path)} cannot be read: {error.strerror}.")
        return
    facts = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    yield File(path, status.st_size, hashlib.blake2b(ascii(facts).encode(), digest_size=16).digest())


def parts(files: Iterable[File], most_bytes: int | None, refuse: Refuse) -> Iterator[list[File]]:
    """Group files into lists that each fit in a zip of `max_bytes`. Report and skip a file that cannot fit."""
    part: list[File] = []
    room, size = float("inf") if most_bytes is None else most_bytes - _ZIP_HEADER_BYTES, 0
    for file in files:
        needed = file.size + _ZIP_HEADER_BYTES + 2 * len(title(file.path).encode())
        if needed > room:
            limit = f"A result can be {most_bytes} bytes (FNPLANE_MAX_TASK_RESULT_BYTES)"
            refuse(f"{limit}, and {title(file.path)} does not fit.")
            continue
        if len(part) == _FILES_PER_PART or size + needed > room:
            yield part
            part, size = [], 0
        part.append(file)
        size += needed
    if part:
        yield part
