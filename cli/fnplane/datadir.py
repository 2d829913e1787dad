"""The directory in which `up` or an agent keeps its state."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fnplane_core.errors import Misconfigured
from fnplane_core.files import write_atomically

BOOTSTRAP_SECRET = "bootstrap-secret"
URL = "url"
"""Where the `up` that uses the directory can be reached. It counts only while that process has it locked."""
TRUSTED = "trusted"
"""Names the file of certificates by which that `up` is known, if it serves TLS."""


def default_data_dir() -> Path:
    return Path(os.getenv("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "fnplane"


@contextmanager
def holding(directory: Path) -> Iterator[None]:
    """Make the directory and keep other processes out. The kernel lets go if this one is killed."""
    from filelock import FileLock, Timeout  # It imports asyncio, which a command that only reads has no use for.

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


@contextmanager
def announcing(directory: Path, url: str, trusted: Path | None) -> Iterator[None]:
    """Let this user's commands find a running `up`, by a note that counts only while this process has it locked."""
    write_atomically(directory / TRUSTED, str(trusted.absolute()) if trusted else "", durable=False)
    write_atomically(directory / URL, url, durable=False)
    with ExitStack() as stack:
        fcntl.flock(stack.enter_context((directory / URL).open()), fcntl.LOCK_EX)
        with suppress(OSError):  # A service's user may have no home.
            _notes().mkdir(mode=0o700, parents=True, exist_ok=True)
            note = stack.enter_context(tempfile.NamedTemporaryFile(dir=_notes()))
            fcntl.flock(note, fcntl.LOCK_EX)
            note.write(bytes(directory.absolute()))
            note.flush()
        yield


def url_of_up(directory: Path) -> str | None:
    """Return the address of the `up` that is running in a directory. Once it has stopped, anyone may take its port."""
    with suppress(OSError), (directory / URL).open(encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip()
    return None


def of_running_ups() -> list[Path]:
    found = []
    for path in _notes().glob("*"):
        with suppress(OSError), path.open("rb") as note:
            if not (directory := note.read()):  # Its process is about to lock it.
                continue
            try:
                fcntl.flock(note, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()  # Its process was killed.
            except BlockingIOError:
                found.append(Path(os.fsdecode(directory)))
    return sorted(found)


def _notes() -> Path:
    usual = os.path.expanduser("~/.local/state")  # noqa: PTH111 (pathlib raises for a user with no home.)
    return Path(os.getenv("XDG_STATE_HOME") or usual) / "fnplane" / "up"


def read(path: Path) -> str | None:
    return path.read_text(encoding="utf-8").strip() if os.access(path, os.R_OK) else None


def kept(path: Path, make: Callable[[], str]) -> str:
    """A secret in a file, made the first time that it is asked for."""
    if not path.exists():
        try:
            write_atomically(path, make() + "\n")
        except OSError as error:
            raise Misconfigured(f"{path} cannot be written: {error.strerror}.") from None
    return path.read_text(encoding="utf-8").strip()
