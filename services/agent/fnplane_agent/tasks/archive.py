"""Files that a task has left, as a zip that is made while it is sent."""

import asyncio
import io
import os
import zipfile
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from fnplane_relay.frames import CHUNK_BYTES
from fnplane_relay.worker.outputs import open_output


class _Outlet(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, piece: Any) -> int:
        self._pieces.append(bytes(piece))
        return len(piece)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


async def zipped(directory: str, files: Mapping[str, int]) -> AsyncIterator[bytes]:
    """`files` has the size of each, by its path in the directory. Raises `OSError`."""
    chunks = _chunks(directory, files)
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk


def _chunks(directory: str, files: Mapping[str, int]) -> Iterator[bytes]:
    with zipfile.ZipFile(outlet := _Outlet(), "w") as archive:
        for path, left in files.items():
            # Where a backslash parts a path, a name with one could lead out of the folder that it is unpacked in.
            title = os.fsencode(path).decode(errors="replace").replace("\\", "_")
            with open_output(directory, path) as file, archive.open(title, "w", force_zip64=True) as member:
                while piece := file.read(min(left, CHUNK_BYTES)):  # No more than was counted, should it grow.
                    left -= member.write(piece)
                    yield outlet.take()
    yield outlet.take()
