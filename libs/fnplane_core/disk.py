"""File system helpers: atomic, durable writes, and a check for a full disk."""

import asyncio
import os
import tempfile
from pathlib import Path

from fnplane_core.errors import Unavailable

_PROBE_BYTES = 256 * 1024  # Larger than a write to the store needs.


async def check_room(directory: Path) -> None:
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
