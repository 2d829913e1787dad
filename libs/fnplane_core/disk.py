"""Finding out that a disk is full."""

import asyncio
import os
import tempfile
from pathlib import Path

from fnplane_core.errors import Unavailable

_PROBE_BYTES = 256 * 1024  # More than a write to the store takes.


async def check_room(directory: Path) -> None:
    """Raise `Unavailable`, naming the directory, unless a small file can be written there.

    Only a write finds every way to be full: no blocks, no inodes, a quota, or a file system that has turned read-only.
    """

    def probe() -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(os.urandom(_PROBE_BYTES))

    try:
        await asyncio.to_thread(probe)
    except OSError as error:
        raise Unavailable(f"The disk that holds {directory} cannot be written: {error.strerror}.") from error
