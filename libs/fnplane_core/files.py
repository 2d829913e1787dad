"""Writing a file so that a reader, or a crash, sees all of it or none."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str, *, durable: bool = True, mode: int = 0o600) -> None:
    """Replace `path` with a file that by default only its owner can read. A durable write survives a power cut."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as draft:
            draft.write(text)
            os.fchmod(descriptor, mode)
            if durable:
                draft.flush()
                os.fsync(descriptor)
        Path(name).replace(path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    if durable:
        sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Make a new name in it survive a power cut."""
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
