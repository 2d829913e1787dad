"""The data directory, in which `fnplane up` or an agent keeps its state.

The process that uses the directory locks it. `fnplane up` also writes its own URL to a file there, so that clients on
this machine can find the control plane.
"""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.local_paths import CA_PATH_FILE, PROCESS_FILE, URL_FILE, registry_dir
from fnplane_core.files import write_atomically


@contextmanager
def lock_data_dir(directory: Path) -> Iterator[int]:
    """Create a data directory if it is missing, and lock it against other processes during the block.

    Raise `Misconfigured` at once if another process holds the lock, or if the directory cannot be written. Yield the
    lock's file descriptor. The kernel releases the lock when this process, and every child that inherited the
    descriptor, has closed it or been killed.
    """
    with ExitStack() as stack:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            lock = stack.enter_context((directory / "lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Misconfigured(
                f"The data directory {directory} is in use by another fnplane. Stop it, or choose another --data-dir."
            ) from None
        except OSError as error:
            raise Misconfigured(f"The data directory {directory} cannot be written: {error.strerror}.") from None
        yield lock.fileno()


@contextmanager
def publish_process(directory: Path) -> Iterator[Callable[[str], None]]:
    """Let `fnplane down` find this process during the block. Yield a function that leaves a message for it to print."""
    try:
        file = (directory / PROCESS_FILE).open("wb", buffering=0)
    except OSError as error:
        raise Misconfigured(f"The data directory {directory} cannot be written: {error.strerror}.") from None

    def leave_message(message: str) -> None:
        with suppress(OSError):  # The disk may be full.
            file.write(message.encode())

    with file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        yield leave_message


@contextmanager
def publish_url(directory: Path, url: str, ca_file: Path | None) -> Iterator[None]:
    """Record the URL of a running `fnplane up`, so that the same user's other commands can find the server.

    The URL is written to a file in the data directory. The data directory's path is written to a second file, in a
    per-user directory that lists the running servers. This process locks both files during the block. A file that is
    not locked is left over from a stopped server, and readers ignore it.
    """
    write_atomically(directory / CA_PATH_FILE, str(ca_file.absolute()) if ca_file else "", durable=False)
    write_atomically(directory / URL_FILE, url, durable=False)
    with ExitStack() as stack:
        fcntl.flock(stack.enter_context((directory / URL_FILE).open()), fcntl.LOCK_EX)
        with suppress(OSError):  # A service account may have no home directory.
            registry_dir(os.environ).mkdir(mode=0o700, parents=True, exist_ok=True)
            entry = stack.enter_context(tempfile.NamedTemporaryFile(dir=registry_dir(os.environ)))
            fcntl.flock(entry, fcntl.LOCK_EX)
            entry.write(bytes(directory.absolute()))
            entry.flush()
        yield


def read_or_create_secret(path: Path, make: Callable[[], str]) -> str:
    """Return the secret in a file, first creating the file with `make` if it does not exist."""
    if not path.exists():
        try:
            write_atomically(path, make() + "\n")
        except OSError as error:
            raise Misconfigured(f"{path} cannot be written: {error.strerror}.") from None
    return path.read_text(encoding="utf-8").strip()
