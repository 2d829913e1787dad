"""Lists the files that a task has written, and splits them into groups that each fit in one zip archive."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from fnplane_agent.tasks import progress
from fnplane_relay.worker.outputs import open_directory

_FILES_PER_PART = 10_000
_MAX_PATH_LENGTH = 4096
_ZIP_HEADER_BYTES = 200
# On systems that use the backslash as a separator, such a name could escape the folder that it is unpacked in.
_UNSAFE_IN_ZIP = re.compile(r"[\\\udc80-\udcff]")

OnUnstorable = Callable[[str], None]
"""A callback that receives a message saying which file cannot be uploaded, and why."""


class ResultFile(NamedTuple):
    """A regular file in a task's results directory or working directory."""

    path: str
    """The path relative to that directory."""
    size: int
    fingerprint: bytes
    """A hash of the file's path, inode, size and timestamps, which changes whenever the file does.

    Changes are detected by comparing fingerprints, and never by asking which timestamp is later. A jump of the system
    clock therefore cannot hide a change.
    """


def zip_name(path: str) -> str:
    """Return a path that is safe in a zip, with backslashes and non-UTF-8 bytes percent-encoded."""
    return _UNSAFE_IN_ZIP.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", path)


def digest(files: Iterable[ResultFile]) -> str:
    """Return a hash that identifies this set of files in their current state, regardless of their order."""
    return hashlib.blake2b(b"".join(sorted(file.fingerprint for file in files)), digest_size=16).hexdigest()


def _is_progress_file(path: str, entry: os.DirEntry[str]) -> bool:
    return path == progress.FILE_NAME and not entry.is_dir(follow_symlinks=False)


def walk(
    directory: str,
    root: str,
    on_unstorable: OnUnstorable,
    is_excluded: Callable[[str, os.DirEntry[str]], bool] = _is_progress_file,
) -> Iterator[ResultFile]:
    """Yield the readable regular files under `root`, which is a subfolder of `directory`, or empty for all of it.

    Symlinks are skipped, and so are the files and folders for which `is_excluded` returns True. By default, that is the
    file in which the task reports its progress. A path that is unreadable or too long is skipped too, and
    `on_unstorable` is called with a message about it.
    """
    unread = [root]
    while unread:
        folder = unread.pop()
        try:
            with (
                open_directory(directory, *filter(None, folder.split("/"))) as descriptor,
                os.scandir(descriptor) as entries,
            ):
                for entry in entries:
                    path = f"{folder}/{entry.name}" if folder else entry.name
                    if is_excluded(path, entry):
                        continue
                    if len(path) > _MAX_PATH_LENGTH:
                        on_unstorable(f"A path is longer than {_MAX_PATH_LENGTH} characters: {zip_name(path)}")
                    elif entry.is_dir(follow_symlinks=False):
                        unread.append(path)
                    elif entry.is_file(follow_symlinks=False):
                        yield from _stat_if_readable(entry, descriptor, path, on_unstorable)
        except (FileNotFoundError, NotADirectoryError):
            pass  # The task has removed the folder.
        except OSError as error:
            on_unstorable(f"The directory {zip_name(folder) or '.'} cannot be read: {error.strerror}.")


def fingerprint(files: Iterable[ResultFile]) -> bytes:
    """Return a hash that changes whenever any of the files does. Unlike `digest`, it does not hold them in memory."""
    hashed = hashlib.blake2b()
    for file in files:
        hashed.update(file.fingerprint)
    return hashed.digest()


def _stat_if_readable(
    entry: os.DirEntry[str], folder_fd: int, path: str, on_unstorable: OnUnstorable
) -> Iterator[ResultFile]:
    try:
        os.close(os.open(entry.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder_fd))
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return
    except OSError as error:
        on_unstorable(f"{zip_name(path)} cannot be read: {error.strerror}.")
        return
    identity = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    yield ResultFile(path, status.st_size, hashlib.blake2b(ascii(identity).encode(), digest_size=16).digest())


def split_into_parts(
    files: Iterable[ResultFile], max_bytes: int | None, on_unstorable: OnUnstorable
) -> Iterator[list[ResultFile]]:
    """Split files into groups that each fit in a zip archive of `max_bytes`, and yield the groups.

    A file that is too large on its own is skipped, and `on_unstorable` is called with a message about it.
    """
    part: list[ResultFile] = []
    capacity, size = float("inf") if max_bytes is None else max_bytes - _ZIP_HEADER_BYTES, 0
    for file in files:
        needed = file.size + _ZIP_HEADER_BYTES + 2 * len(zip_name(file.path).encode())
        if needed > capacity:
            limit = f"A result can be {max_bytes} bytes (FNPLANE_MAX_TASK_RESULT_BYTES)"
            on_unstorable(f"{limit}, and {zip_name(file.path)} does not fit.")
            continue
        if len(part) == _FILES_PER_PART or size + needed > capacity:
            yield part
            part, size = [], 0
        part.append(file)
        size += needed
    if part:
        yield part
