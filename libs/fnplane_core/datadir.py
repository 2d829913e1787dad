"""The data directory, in which `fnplane up` or an agent keeps its state.

The server locks the directory and publishes its URL there, and the client reads it to find a server on this machine.
The client must not need Unix-only modules at start-up, so `fcntl` is imported only where it is used.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fnplane_contracts.errors import Misconfigured
from fnplane_core.files import write_atomically

BOOTSTRAP_SECRET_FILE = "bootstrap-secret"
URL_FILE = "url"
"""The file with the URL of the `up` that uses the directory. It is valid only while that process locks it."""
CA_PATH_FILE = "trusted"
"""The file with the path of the certificate that clients should trust, if `up` serves TLS."""


def default_data_dir() -> Path:
    return Path(os.getenv("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "fnplane"


@contextmanager
def lock_data_dir(directory: Path) -> Iterator[None]:
    """Create a data directory, and lock it against other processes. The kernel unlocks it if this one is killed."""
    from filelock import FileLock, Timeout  # Imported late, as it loads asyncio, which read-only commands do not need.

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
def publish_url(directory: Path, url: str, ca_file: Path | None) -> Iterator[None]:
    """Publish the URL of a running `up`, so that this user's commands can find it.

    The URL goes into the data directory, and the directory's path into a per-user registry. Both files are valid only
    while this process holds their locks.
    """
    import fcntl

    write_atomically(directory / CA_PATH_FILE, str(ca_file.absolute()) if ca_file else "", durable=False)
    write_atomically(directory / URL_FILE, url, durable=False)
    with ExitStack() as stack:
        fcntl.flock(stack.enter_context((directory / URL_FILE).open()), fcntl.LOCK_EX)
        with suppress(OSError):  # A service account may have no home directory.
            _registry_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
            entry = stack.enter_context(tempfile.NamedTemporaryFile(dir=_registry_dir()))
            fcntl.flock(entry, fcntl.LOCK_EX)
            entry.write(bytes(directory.absolute()))
            entry.flush()
        yield


def running_url(directory: Path) -> str | None:
    """Return the URL of the `up` that is running in a directory, or None.

    The URL of a stopped `up` is never returned, because another process may have taken its port.
    """
    with suppress(OSError), (directory / URL_FILE).open(encoding="utf-8") as file:
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip()
    return None


def running_data_dirs() -> list[Path]:
    """Return the data directories of this user's running `up` processes, and delete stale registry entries."""
    directories = []
    for path in _registry_dir().glob("*"):
        with suppress(OSError), path.open("rb") as entry:
            if not (directory := entry.read()):  # The process that created the entry has yet to lock it.
                continue
            import fcntl

            try:
                fcntl.flock(entry, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()  # The entry is not locked, so its process was killed.
            except BlockingIOError:
                directories.append(Path(os.fsdecode(directory)))
    return sorted(directories)


def _registry_dir() -> Path:
    """Return the directory in which each of this user's running `up` processes has an entry."""
    default = os.path.expanduser("~/.local/state")  # noqa: PTH111 (pathlib raises for a user with no home.)
    return Path(os.getenv("XDG_STATE_HOME") or default) / "fnplane" / "up"


def read_if_allowed(path: Path) -> str | None:
    """Return a file's stripped text, or None if the file is missing or this user may not read it."""
    return path.read_text(encoding="utf-8").strip() if os.access(path, os.R_OK) else None


def read_or_create_secret(path: Path, make: Callable[[], str]) -> str:
    """Return the secret in a file, first creating the file with `make` if it does not exist."""
    if not path.exists():
        try:
            write_atomically(path, make() + "\n")
        except OSError as error:
            raise Misconfigured(f"{path} cannot be written: {error.strerror}.") from None
    return path.read_text(encoding="utf-8").strip()
