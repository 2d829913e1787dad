"""Beside a NATS server: has it read its files again when they change. It keeps the old ones if the new are broken."""

import asyncio
import signal
import sys
from pathlib import Path

import psutil

from fnplane.stack import program


def _versions(directories: list[Path]) -> list[Path]:
    """The kubelet changes all files of a volume at once, by moving this link."""
    return [(directory / "..data").resolve() for directory in directories]


async def main() -> None:
    directories = [Path(name) for name in sys.argv[1:]]
    seen = _versions(directories)
    while True:
        await asyncio.sleep(1)
        if seen != (seen := _versions(directories)):
            for process in psutil.process_iter(["name"]):
                if process.info["name"] == "nats-server":
                    process.send_signal(signal.SIGHUP)
                    print("Told NATS to reload.")


if __name__ == "__main__":
    program.run(main)
