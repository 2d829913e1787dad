"""Work on the disk that is too long for the event loop, and the rules for the files that a source may give."""

import asyncio
import os
import shutil
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from fnplane_core.errors import Invalid

T = TypeVar("T")

CHUNK = 4 << 20
MOST_FILES = 100_000
_RESERVE = 1 << 30


def plain_path(name: str) -> str:
    """A name that stays within whatever directory it is joined to."""
    parts = name.split("/")
    if len(name) > 1024 or not name.isprintable() or any(it in ("", ".", "..") for it in parts):
        raise Invalid(f"The file name {name[:200]!r} is not a plain relative path.")
    return name


def require_room(directory: Path, needed: int) -> None:
    """The disk may also hold logs, results and the plane's store, so some of it is always left."""
    disk = shutil.disk_usage(directory)
    if needed > (room := max(0, disk.free - min(_RESERVE, disk.total // 20))):
        raise Invalid(f"It needs at least {needed} more bytes, and the disk has room for {room}.")


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Even if cancelled it waits for the thread, which must not go on writing once its owner's lock is released."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])


async def stepwise(steps: Generator[bool, None, None]) -> None:
    """Long work, which can be cancelled wherever it yields True."""
    with closing(steps):
        while await in_thread(next, steps, False):
            pass


def seal(directory: Path) -> Generator[bool, None, None]:
    """Make it readable by every user, writable by none, and safe from a power cut."""
    for parent, _, names in os.walk(directory, topdown=False):
        for path, mode in (*((Path(parent, name), 0o444) for name in names), (Path(parent), 0o555)):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fchmod(descriptor, mode)
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            yield True


def remove(directory: Path) -> None:
    """It may be sealed, or not exist."""
    for parent, _, _ in os.walk(directory):
        Path(parent).chmod(0o700)
    if directory.exists():
        shutil.rmtree(directory)
