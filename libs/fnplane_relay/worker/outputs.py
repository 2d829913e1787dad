"""What a function leaves in a call's output directory. Links are never followed: they could lead out of it."""

import io
import os
import stat
from typing import Annotated

import msgspec

from fnplane_relay.frames import CHUNK_BYTES

_PROGRESS = "progress"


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
    if os.path.islink(output_dir):  # noqa: PTH114
        return {}
    found = {}
    for folder, _, names in os.walk(output_dir):
        for name in names:
            status = os.lstat(path := f"{folder}/{name}")
            if stat.S_ISREG(status.st_mode):
                found[path.removeprefix(f"{output_dir}/")] = status.st_size
    found.pop(_PROGRESS, None)
    return found
