"""Streams a task's result files as a zip archive, which is built while it is being uploaded."""

import asyncio
import io
import zipfile
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from fnplane_agent.tasks.files import File, title
from fnplane_relay.frames import CHUNK_BYTES
from fnplane_relay.worker.outputs import open_output


class _Outlet(io.RawIOBase):
    """A write-only stream that collects the zip's bytes until they are taken."""

    def __init__(self) -> None:
        self.unsent = bytearray()

    def write(self, piece: Any) -> int:
        self.unsent += piece
        return len(piece)

    def take(self) -> bytes:
        unsent, self.unsent = self.unsent, bytearray()
        return bytes(unsent)


async def zipped(directory: str, top: str, files: Iterable[File]) -> AsyncIterator[bytes]:
    """Yield the chunks of a zip of `files`, with names relative to the folder `root`.

    Files that no longer exist are left out. Raises `OSError`.
    """
    chunks = _chunks(directory, top, files)
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk


def _chunks(directory: str, top: str, files: Iterable[File]) -> Iterator[bytes]:
    with zipfile.ZipFile(outlet := _Outlet(), "w") as archive:
        for path, left, _ in files:
            try:
                file = open_output(directory, path)
            except FileNotFoundError:
                continue
            with file, archive.open(title(path.removeprefix(f"{top}/")), "w", force_zip64=True) as member:
                while piece := file.read(min(left, CHUNK_BYTES)):  # If the file has grown, stop at its listed size.
                    left -= member.write(piece)
                    if len(outlet.unsent) >= CHUNK_BYTES:
                        yield outlet.take()
    yield outlet.take()
