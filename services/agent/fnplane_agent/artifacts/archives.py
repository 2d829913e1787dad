"""Unpacks an untrusted archive safely.

An archive that contains a link or a device is rejected. Files cannot escape the destination directory, and their total
size is limited.
"""

import gzip
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Generator
from contextlib import closing
from io import BufferedIOBase, RawIOBase
from pathlib import Path
from typing import IO

from fnplane_agent.artifacts.files import CHUNK_BYTES, MAX_FILES, require_disk_space, safe_relative_path
from fnplane_contracts.errors import Invalid

_MAX_EXPANSION_RATIO, _ALWAYS_ALLOWED_BYTES = 100, 64 << 20
_MAX_HEADER_BYTES = 1 << 20

Members = Generator[tuple[str, IO[bytes] | None], None, None]
"""A generator of an archive's entries, as pairs of name and open file. For a directory, the file is None."""


def unpack(archive: Path, name: str, destination: Path, limit: int) -> Generator[bool, None, None]:
    """Unpack a zip or tar archive into `destination`. The extension of `name` determines the format.

    This is a generator that yields after each small piece of work, so that the caller can run it in a thread and cancel
    it between pieces. Raises `Invalid` if the archive is damaged or unsafe. Also raises `Invalid` if the unpacked files
    exceed `limit` bytes, or are so much larger than the archive that it looks like a zip bomb.
    """
    max_bytes = bytes_left = min(limit, max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION_RATIO * archive.stat().st_size))
    try:
        with closing(_zip_members(archive) if name.endswith(".zip") else _tar_members(archive, name)) as members:
            for count, (member, content) in enumerate(members):
                if count == MAX_FILES:
                    raise Invalid(f"The archive has more than {MAX_FILES} entries.")
                yield True
                if content is None:
                    continue
                with content, _create_file(destination / safe_relative_path(member.removeprefix("./"))) as file:
                    while chunk := content.read(CHUNK_BYTES):
                        if (bytes_left := bytes_left - len(chunk)) < 0:
                            raise Invalid(f"The archive expands to more than {max_bytes} bytes.")
                        require_disk_space(destination, len(chunk))
                        file.write(chunk)
                        yield True
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise Invalid(f"{name} is damaged, encrypted, or not the kind of archive that its name says.") from None


def _create_file(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")


def _zip_members(archive: Path) -> Members:
    with zipfile.ZipFile(archive) as zip_file:
        for entry in zip_file.infolist():
            if stat.S_ISLNK(entry.external_attr >> 16):
                raise _unsupported_entry(entry.filename)
            # Other methods expand in memory all at once.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Invalid("The archive is compressed with a method other than deflate.")
            yield entry.filename, None if entry.is_dir() else zip_file.open(entry)


def _tar_members(archive: Path, name: str) -> Members:
    with archive.open("rb") if name.endswith(".tar") else gzip.open(archive) as stream:
        limited = _LimitedReader(stream)
        with tarfile.open(fileobj=limited, mode="r|") as tar_file:
            while entry := tar_file.next():
                if not (entry.isfile() or entry.isdir()):
                    raise _unsupported_entry(entry.name)
                limited.budget += entry.size + _MAX_HEADER_BYTES // 100
                yield entry.name, tar_file.extractfile(entry) if entry.isfile() else None
                limited.budget = min(limited.budget, _MAX_HEADER_BYTES)
        limited.budget = _MAX_HEADER_BYTES
        while limited.read(CHUNK_BYTES // 64):  # Read to the end, where gzip verifies its checksum.
            pass


class _LimitedReader(RawIOBase):
    """A stream wrapper that raises `Invalid` once more than `budget` bytes have been read.

    Without this limit, `tarfile` would load a tar header of any size into memory.
    """

    def __init__(self, stream: BufferedIOBase) -> None:
        self.budget = _MAX_HEADER_BYTES
        self._stream = stream

    def read(self, size: int = -1) -> bytes:
        chunk = self._stream.read(size)
        self.budget -= len(chunk)
        if self.budget < 0:
            raise Invalid("The archive has headers that are too long.")
        return chunk


def _unsupported_entry(name: str) -> Invalid:
    return Invalid(f"The archive's entry {name[:200]!r} is a link or a device, and only files are unpacked.")
