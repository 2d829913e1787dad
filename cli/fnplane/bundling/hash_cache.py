"""Remembers the chunk hashes of large files, so that a deploy does not read unchanged weights again.

Each file has one entry in the user's cache directory. An entry holds the hashes, and a checksum of them together with
the file's stamp. An entry that is outdated, damaged or half written fails that checksum, so the cache needs no locks.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fnplane_contracts.bundles import sha256_of

MIN_CACHED_BYTES = 2**20
_KEEP_UNUSED_SECONDS = 30 * 24 * 3600


class Stamp(NamedTuple):
    """The metadata that shows whether a file has changed.

    A program can restore a file's modification time, but on Unix it cannot restore the status change time (`ctime`).
    """

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    mode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_mode)

    @property
    def resolution_seconds(self) -> float:
        """An upper bound on the tick of the file system's clock. Two writes within a tick can give the same stamp."""
        return 0.05 if self.ctime_ns % 10**9 else 2.05


def directory() -> Path | None:
    """Return the cache's directory, or None if the user has no home directory."""
    with suppress(RuntimeError):
        return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "fnplane" / "hashes"
    return None


def accepts(stamp: Stamp) -> bool:
    """Return whether a file's hashes are cached."""
    # On Windows `ctime` is the creation time, so a stamp cannot prove that a file is unchanged.
    return stamp.size >= MIN_CACHED_BYTES and sys.platform != "win32"


def load(file: Path, stamp: Stamp) -> list[str] | None:
    """Return the hashes that were saved for a file with this stamp, or None."""
    if entry := _entry(file):
        with suppress(OSError, ValueError):
            checksum, *chunks = entry.read_text(encoding="ascii").split()
            if checksum == _checksum(stamp, chunks):
                with suppress(OSError):
                    os.utime(entry)  # Marks the entry as used.
                return chunks
    return None


def save(file: Path, stamp: Stamp, chunks: list[str]) -> None:
    """Save a file's hashes. They must have been read at least `stamp.resolution_seconds` after the stamp was."""
    if entry := _entry(file):
        with suppress(OSError):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.write_text("\n".join([_checksum(stamp, chunks), *chunks]), encoding="ascii")


def forget(file: Path) -> None:
    if entry := _entry(file):
        with suppress(OSError):
            entry.unlink()


def remove_unused() -> None:
    """Remove the entries that no deploy has used for 30 days."""
    if cache := directory():
        with suppress(OSError):
            for entry in cache.iterdir():
                with suppress(OSError):
                    if entry.stat().st_mtime < time.time() - _KEEP_UNUSED_SECONDS:
                        entry.unlink()


def _entry(file: Path) -> Path | None:
    return cache / sha256_of(os.fsencode(file)) if (cache := directory()) else None


def _checksum(stamp: Stamp, chunks: list[str]) -> str:
    return sha256_of(" ".join([*map(str, stamp), *chunks]).encode())
