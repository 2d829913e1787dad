"""Streams a task's result files as a zip archive, which is built while it is being uploaded."""

import asyncio
import io
import zipfile
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from fnplane_agent.tasks.files import ResultFile, zip_name
from fnplane_relay.protocol.frames import CHUNK_BYTES
from fnplane_relay.worker.outputs import open_output


class _ZipBuffer(io.RawIOBase):
    """A write-only stream to which a zip archive is written. `take` removes and returns the bytes written so far."""

    def __init__(self) -> None:
        self.unsent = bytearray()

    def write(self, piece: Any) -> int:
        self.unsent += piece
        return len(piece)

    def take(self) -> bytes:
        unsent, self.unsent = self.unsent, bytearray()
        return bytes(unsent)


async def stream_zip(directory: str, root: str, files: Iterable[ResultFile]) -> AsyncIterator[bytes]:
    """Build a zip archive of `files`, and yield it in chunks.

    Names in the archive are relative to the folder `root`. A file that no longer exists is left out. Raises `OSError`
    if a file cannot be read for another reason.
    """
    chunks = _chunks(directory, root, files)
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk


def _chunks(directory: str, root: str, files: Iterable[ResultFile]) -> Iterator[bytes]:
    with zipfile.ZipFile(buffer := _ZipBuffer(), "w") as archive:
        for path, bytes_left, _ in files:
            try:
                file = open_output(directory, path)
            except FileNotFoundError:
                continue
            with file, archive.open(zip_name(path.removeprefix(f"{root}/")), "w", force_zip64=True) as member:
                # If the file has grown, stop at its listed size.
                while piece := file.read(min(bytes_left, CHUNK_BYTES)):
                    bytes_left -= member.write(piece)
                    if len(buffer.unsent) >= CHUNK_BYTES:
                        yield buffer.take()
    yield buffer.take()
