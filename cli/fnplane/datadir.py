"""The directory in which `up` or an agent keeps its state."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fnplane_core.errors import Misconfigured
from fnplane_core.files import write_atomically

BOOTSTRAP_SECRET = "bootstrap-secret"
URL = "url"
"""Where the `up` that last used the directory could be reached."""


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


def read(path: Path) -> str | None:
    return path.read_text(encoding="utf-8").strip() if os.access(path, os.R_OK) else None


def kept(path: Path, make: Callable[[], str]) -> str:
    """A secret in a file, made the first time that it is asked for."""
    if not path.exists():
        write_atomically(path, make() + "\n")
    return path.read_text(encoding="utf-8").strip()
