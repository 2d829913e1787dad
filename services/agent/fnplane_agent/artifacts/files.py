"""File helpers for downloads. They check file names and disk space, and run slow disk work in threads."""

import asyncio
import os
import shutil
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from fnplane_contracts.errors import Invalid

T = TypeVar("T")

CHUNK_BYTES = 4 << 20
MAX_FILES = 100_000
_RESERVED_BYTES = 1 << 30


def safe_relative_path(name: str) -> str:
    """Return `name` if it is a plain relative path, which cannot escape a directory. Otherwise raise `Invalid`."""
    parts = name.split("/")
    if len(name) > 1024 or not name.isprintable() or any(part in ("", ".", "..") for part in parts):
        raise Invalid(f"The file name {name[:200]!r} is not a plain relative path.")
    return name


def require_disk_space(directory: Path, needed: int, reserve_fraction: float = 0) -> None:
    """Raise `Invalid` unless `needed` bytes can be written to the disk while leaving some space in reserve.

    The reserve is kept because logs, results and the control plane's database may be on the same disk. It is at least
    `reserve_fraction` of the disk.
    """
    disk = shutil.disk_usage(directory)
    reserve = max(min(_RESERVED_BYTES, disk.total // 20), int(disk.total * reserve_fraction))
    if needed > (available := max(0, disk.free - reserve)):
        raise Invalid(f"It needs at least {needed} more bytes, and the disk has room for {available}.")


async def run_in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Run `work` in a thread, and wait for it to finish even if the caller is cancelled.

    Otherwise a cancelled caller could release a lock while the thread was still changing what that lock guards.
    """
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])


async def run_steps(steps: Generator[bool, None, None]) -> None:
    """Run a generator in a thread, one step at a time, until it finishes.

    The generator must yield True after each step. If the caller is cancelled, the work stops at the next yield.
    """
    with closing(steps):
        while await run_in_thread(next, steps, False):
            pass


def make_read_only(directory: Path) -> Generator[bool, None, None]:
    """Make a directory tree readable by everyone and writable by no one, and sync it to disk.

    This is a generator that yields after each file or directory, so that the caller can cancel the work partway.
    """
    for parent, _, names in os.walk(directory, topdown=False):
        for path, mode in (*((Path(parent, name), 0o444) for name in names), (Path(parent), 0o555)):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fchmod(descriptor, mode)
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            yield True


def remove_tree(directory: Path) -> None:
    """Delete a directory tree if it exists, even if it has been made read-only."""
    for parent, _, _ in os.walk(directory):
        Path(parent).chmod(0o700)
    if directory.exists():
        shutil.rmtree(directory)
