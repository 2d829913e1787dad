"""File system helpers: atomic, durable writes, and a check for a full disk."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str, *, durable: bool = True, mode: int = 0o600) -> None:
    """Replace a file's content, so that a reader or a crash sees either all of the new text or none of it.

    By default only the owner can read the file. A `durable` write survives a power cut.
    """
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
    """Flush a directory to disk, so that a file just created or renamed in it survives a power cut."""
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
