"""A sidecar that sends SIGHUP to NATS or OpenBao when its mounted files change, so that it reloads them."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from fnplane_launcher.jobs import entrypoint


def _volume_version(directory: Path) -> Path:
    """Return a value that changes whenever the files in a mounted Secret or ConfigMap change.

    The value is the target of the volume's `..data` symlink, which the kubelet swaps to update all files at once.
    """
    return (directory / "..data").resolve()


def _signal_readers(directory: Path) -> None:
    """Send SIGHUP to each process whose command line names a file in `directory`, to make it reload."""
    for process in psutil.process_iter(["cmdline"]):
        if process.pid != os.getpid() and f"{directory}/" in " ".join(process.info["cmdline"] or ()):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGHUP)
                print(f"Told {process.name()} to reload.")


async def main() -> None:
    directory = Path(sys.argv[1])
    seen = _volume_version(directory)
    while True:
        await asyncio.sleep(1)
        if seen != (seen := _volume_version(directory)):
            _signal_readers(directory)


if __name__ == "__main__":
    entrypoint.run(main)
