"""A call's output directory, and what the function leaves in it. Links could lead out, so none is followed."""

import io
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from fnplane_relay.frames import CHUNK_BYTES

_PROGRESS = "progress"


class OutputDirs:
    """Every call has a directory, and making and removing one costs a third of a call.

    So one that a streamed call has left untouched serves the next. A collected call's files go to its caller, so its
    directory is always new, where no earlier call can write late.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._spare: list[str] = []

    def take(self, request_id: str, *, new: bool) -> str:
        if self._spare and not new:
            return self._spare.pop()
        directory = f"{self._root}/{request_id}"
        os.mkdir(directory)
        os.utime(directory, ns=(0, 0))  # So that any change shows, however coarse the file system's clock.
        return directory

    def give_back(self, directory: str, *, reusable: bool) -> None:
        with suppress(OSError):
            if reusable and not os.stat(directory).st_mtime_ns:
                self._spare.append(directory)
                return
            os.rmdir(directory)
            return
        shutil.rmtree(directory, ignore_errors=True)

    def remove_spare(self) -> None:
        while self._spare:
            self.give_back(self._spare.pop(), reusable=False)


class Progress(msgspec.Struct, rename="camel"):
    progress: Annotated[float, msgspec.Meta(ge=0, le=100)]
    partial_response: msgspec.Raw = msgspec.Raw(b"null")


class ProgressFile:
    def __init__(self, output_dir: str) -> None:
        self._path = f"{output_dir}/{_PROGRESS}"
        self._reported: tuple[int, bytes] | None = None

    def news(self) -> Progress | None:
        """What has been written since the last news. A file that does not parse may be half written, and is skipped."""
        try:
            with io.FileIO(self._path, opener=_without_following_or_waiting) as file:
                text = file.read(CHUNK_BYTES) or b""
                written = os.fstat(file.fileno()).st_mtime_ns, text
            progress = msgspec.json.decode(text, type=Progress)
        except (OSError, ValueError, msgspec.DecodeError, RecursionError):
            return None
        if written == self._reported:
            return None
        self._reported = written
        return progress


def _without_following_or_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def output_files(output_dir: str) -> dict[str, int]:
    """The size of each regular file but the progress file, by its path within the directory."""
    if os.path.islink(output_dir):
        return {}
    found = {}
    for folder, _, names in os.walk(output_dir):
        for name in names:
            status = os.lstat(path := f"{folder}/{name}")
            if stat.S_ISREG(status.st_mode):
                found[path.removeprefix(f"{output_dir}/")] = status.st_size
    found.pop(_PROGRESS, None)
    return found
