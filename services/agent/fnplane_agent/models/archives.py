"""Unpacks an untrusted archive safely: only regular files, inside one directory, and up to a size limit."""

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

from fnplane_agent.models.files import CHUNK, MOST_FILES, plain_path, require_room
from fnplane_core.errors import Invalid

_MOST_GROWTH, _ALWAYS_ALLOWED = 100, 64 << 20
_HEADER_BYTES = 1 << 20

Members = Generator[tuple[str, IO[bytes] | None], None, None]
"""The name and content of each entry of an archive. A directory's content is None."""


def unpack(archive: Path, name: str, into: Path, limit: int) -> Generator[bool, None, None]:
    """Unpack a zip or tar archive in steps, for `run_steps` to drive. `name` determines the format.

    Raises `Invalid` if the archive is damaged, unsafe, or expands to more than `limit` bytes or too many times its
    size.
    """
    most = room = min(limit, max(_ALWAYS_ALLOWED, _MOST_GROWTH * archive.stat().st_size))
    try:
        with closing(_zipped(archive) if name.endswith(".zip") else _tarred(archive, name)) as members:
            for count, (member, content) in enumerate(members):
                if count == MOST_FILES:
                    raise Invalid(f"The archive has more than {MOST_FILES} entries.")
                yield True
                if content is None:
                    continue
                with content, _created(into / plain_path(member.removeprefix("./"))) as file:
                    while chunk := content.read(CHUNK):
                        if (room := room - len(chunk)) < 0:
                            raise Invalid(f"The archive expands to more than {most} bytes.")
                        require_room(into, len(chunk))
                        file.write(chunk)
                        yield True
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise Invalid(f"{name} is damaged, encrypted, or not the kind of archive that its name says.") from None


def _created(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")


def _zipped(archive: Path) -> Members:
    with zipfile.ZipFile(archive) as zipped:
        for it in zipped.infolist():
            if stat.S_ISLNK(it.external_attr >> 16):
                raise _not_plain(it.filename)
            # Other methods expand in memory all at once.
            if it.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Invalid("The archive is compressed with a method other than deflate.")
            yield it.filename, None if it.is_dir() else zipped.open(it)


def _tarred(archive: Path, name: str) -> Members:
    with archive.open("rb") if name.endswith(".tar") else gzip.open(archive) as stream:
        rationed = _Rationed(stream)
        with tarfile.open(fileobj=rationed, mode="r|") as tarred:
            while it := tarred.next():
                if not (it.isfile() or it.isdir()):
                    raise _not_plain(it.name)
                rationed.ration += it.size + _HEADER_BYTES // 100
                yield it.name, tarred.extractfile(it) if it.isfile() else None
                rationed.ration = min(rationed.ration, _HEADER_BYTES)
        rationed.ration = _HEADER_BYTES
        while rationed.read(CHUNK // 64):  # Read to the end, where gzip verifies its checksum.
            pass


class _Rationed(RawIOBase):
    """A reader that fails after `budget` bytes. Without it, `tarfile` would load a header of any size."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self.ration = _HEADER_BYTES
        self._stream = stream

    def read(self, size: int = -1) -> bytes:
        chunk = self._stream.read(size)
        self.ration -= len(chunk)
        if self.ration < 0:
            raise Invalid("The archive has headers that are too long.")
        return chunk


def _not_plain(name: str) -> Invalid:
    return Invalid(f"The archive's entry {name[:200]!r} is a link or a device, and only files are unpacked.")
