"""Writing a file so that a reader, or a crash, sees all of it or none."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace `path` with a file that only its owner can read. A durable write also survives a power cut."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(text)
        if durable:
            draft.flush()
            os.fsync(draft.fileno())
    Path(draft.name).replace(path)
    if durable:
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
