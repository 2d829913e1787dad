"""The directory in which `up` or an agent keeps its state."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fnplane_core.errors import Misconfigured
from fnplane_core.files import write_atomically

BOOTSTRAP_SECRET = "bootstrap-secret"


def default_data_dir() -> Path:
    return Path(os.getenv("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "fnplane"


@contextmanager
def holding(directory: Path) -> Iterator[None]:
    """Make the directory and keep other processes out. The kernel lets go if this one is killed."""
    lock = FileLock(directory / "lock", blocking=False)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        lock.acquire()
    except Timeout:
        raise Misconfigured(
            f"The data directory {directory} is in use by another fnplane. Stop it, or choose another --data-dir."
        ) from None
    except OSError as error:
        raise Misconfigured(f"The data directory {directory} cannot be written: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def kept_secret(path: Path) -> str:
    """Made the first time that it is asked for."""
    if not path.exists():
        write_atomically(path, secrets.token_urlsafe(32) + "\n")
    return path.read_text(encoding="utf-8").strip()
