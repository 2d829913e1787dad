"""File system helpers: atomic, durable writes, and a check for a full disk."""

import asyncio
import os
import tempfile
from pathlib import Path

from fnplane_contracts.errors import Unavailable

_PROBE_BYTES = 256 * 1024  # Larger than a write to the store needs.


async def check_disk_space(directory: Path) -> None:
    """Raise `Unavailable`, naming the directory, unless a small file can be written there.

    Only a real write detects every cause: no free blocks, no inodes, a quota, or a file system that has become
    read-only.
    """

    def probe() -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(os.urandom(_PROBE_BYTES))

    try:
        await asyncio.to_thread(probe)
    except OSError as error:
        raise Unavailable(f"The disk that holds {directory} cannot be written: {error.strerror}.") from error


def write_atomically(path: Path, text: str, *, durable: bool = True, mode: int = 0o600) -> None:
    """Replace a file's content, so that a reader or a crash sees either all of the new text or none of it.

    By default only the owner can read the file. A `durable` write survives a power cut.
    """
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as temp_file:
            temp_file.write(text)
            os.fchmod(descriptor, mode)
            if durable:
                temp_file.flush()
                os.fsync(descriptor)
        Path(name).replace(path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    if durable:
        sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Flush a directory to disk, so that a file just created or renamed in it survives a power cut."""
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
