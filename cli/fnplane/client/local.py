"""Finds a running `fnplane up` through its files on this machine, and writes files atomically.

The client uses this module on Windows and macOS too, so it must work there. On those systems the search finds nothing,
because `fnplane up` runs only on Linux.
"""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from fnplane_contracts.local_paths import URL_FILE, registry_dir


def running_url(directory: Path) -> str | None:
    """Return the URL of the `fnplane up` that is running in a data directory, or None.

    A stopped `fnplane up` may have left its URL in the directory. That URL is never returned, because another process
    may have taken its port.
    """
    with suppress(OSError), (directory / URL_FILE).open(encoding="utf-8") as file:
        if _is_locked(file):
            return file.read().strip()
    return None


def running_data_dirs() -> list[Path]:
    """Return the data directories of this user's running `fnplane up` processes.

    Each such process announces itself with a file in a per-user directory. This function also deletes the files that
    killed processes left there.
    """
    if sys.platform != "linux":
        return []
    directories = []
    for path in registry_dir(os.environ).glob("*"):
        with suppress(OSError), path.open("rb") as entry:
            if not (directory := entry.read()):  # The process that created the entry has yet to lock it.
                continue
            if _is_locked(entry):
                directories.append(Path(os.fsdecode(directory)))
            else:
                path.unlink()  # Its process was killed.
    return sorted(directories)


def _is_locked(file: IO[Any]) -> bool:
    """Return whether an open file is locked, which shows that the `fnplane up` that wrote it still runs."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def read_if_allowed(path: Path) -> str | None:
    """Return a file's stripped text, or None if the file is missing or this user may not read it."""
    return path.read_text(encoding="utf-8").strip() if os.access(path, os.R_OK) else None


def replace_file(path: Path, text: str, mode: int) -> None:
    """Replace a file's content atomically.

    The file holds either the old text or all of the new text, even during the write or after a crash. `mode` sets the
    file's permissions, except on Windows, where the file gets the access rights of its folder.
    """
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(descriptor)
        Path(name).chmod(mode)
        Path(name).replace(path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    if sys.platform == "linux":  # Flush the directory too, so that the rename survives a power cut.
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
