"""The `fnplane down` command."""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.options import option
from fnplane.commands.runner import LinuxCommand
from fnplane_contracts.local_paths import PROCESS_FILE, default_data_dir

_POLL_SECONDS = 0.05
_FLOCK = struct.Struct("hhqqi4x")
"""The layout of `struct flock` on Linux: a lock's type, whence, start, length and process id."""

app = typer.Typer()


@app.command(cls=LinuxCommand)
def down(
    data_dir: Annotated[
        Path | None, option("The data directory of the `fnplane up` to stop. Default: the one that is running.", "DIR")
    ] = None,
) -> None:
    """Stop this machine's `fnplane up` once its calls have ended, and wait for it. Its data is kept.

    Tasks keep running, as do function instances if `up` was given --keep-instances.
    """
    from fnplane.client import Error, local
    from fnplane.client.config import local_data_dir

    try:
        chosen = data_dir or os.getenv("FNPLANE_DATA_DIR", "").strip() or local_data_dir()
    except Error as error:
        output.fail(str(error))
    directory = Path(chosen or default_data_dir(os.environ)).absolute()
    try:
        with (directory / PROCESS_FILE).open(encoding="utf-8") as file:
            if _stop_lock_holder(file, directory):
                output.print_line(f"Stopped fnplane in {directory}. {file.read()}".strip())
                return
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        output.fail(f"{directory} cannot be read: {error.strerror}. Run this as the user who runs `fnplane up`.")
    if local.running_url(directory):
        output.fail(f"The `fnplane up` in {directory} is of an older release. Stop it with Ctrl-C or SIGTERM.")
    others = "".join(f" One is running in {other}." for other in local.running_data_dirs())
    output.print_line(f"No `fnplane up` is running in {directory}.{others}")


def _stop_lock_holder(file: IO[str], directory: Path) -> bool:
    """Send SIGTERM to the process that has locked a file, and wait for it to exit. Return False if none has."""
    import psutil

    if (pid := _lock_holder(file)) is None:
        return False
    if pid <= 0:
        output.fail(f"The `fnplane up` in {directory} runs in another container or on another machine. Stop it there.")
    with suppress(psutil.NoSuchProcess):
        # psutil notices if the id is reused from here on. Asking again shows that it was not reused before.
        process = psutil.Process(pid)
        if _lock_holder(file) != pid:
            return False
        try:
            process.terminate()
        except psutil.AccessDenied:
            output.fail(f"The `fnplane up` in {directory} belongs to {process.username()}. Run this as that user.")
        output.print_note("Stopping once the calls under way have ended. Ctrl-C stops only the waiting.")
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    return True


def _lock_holder(file: IO[str]) -> int | None:
    """Return the id of the process that has locked a file, or None. It is 0 or less for an invisible one."""
    import fcntl

    kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)))
    return None if kind == fcntl.F_UNLCK else int(pid)
