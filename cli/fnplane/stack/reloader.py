"""Sends SIGHUP to the server in its pod when the server's files change, so that NATS or OpenBao reads them again."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from fnplane.stack import program


def _version(directory: Path) -> Path:
    """Return what identifies a volume's contents. The kubelet changes all its files at once, by moving this link."""
    return (directory / "..data").resolve()


def _signal_readers(directory: Path) -> None:
    """Signal each process whose arguments name a file of the directory."""
    for process in psutil.process_iter(["cmdline"]):
        if process.pid != os.getpid() and f"{directory}/" in " ".join(process.info["cmdline"] or ()):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGHUP)
                print(f"Told {process.name()} to reload.")


async def main() -> None:
    directory = Path(sys.argv[1])
    seen = _version(directory)
    while True:
        await asyncio.sleep(1)
        if seen != (seen := _version(directory)):
            _signal_readers(directory)


if __name__ == "__main__":
    program.run(main)
