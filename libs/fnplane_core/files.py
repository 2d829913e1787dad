"""Writing a file so that a reader, or a crash, sees all of it or none."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str, *, durable: bool = True, mode: int = 0o600) -> None:
    """Replace `path` with a file that by default only its owner can read. A durable write survives a power cut."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(text)
        os.fchmod(draft.fileno(), mode)
        if durable:
            draft.flush()
            os.fsync(draft.fileno())
    Path(draft.name).replace(path)
    if durable:
        sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Make a new name in it survive a power cut."""
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
