"""Checks a chart's archive and repacks it, so that `helm` reads only the files that passed the checks.

Nothing is extracted to disk.
"""

import gzip
import io
import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fnplane_reval.errors import InvalidChart

_MAX_ENTRIES = 20_000
_MAX_SUBCHART_DEPTH = 10
_MAX_HEADER_BYTES = 16 * 1024
_MAX_PAX_HEADERS = 64
_MAX_SCHEMA_BYTES = 5 * 2**20
_KNOWN_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]/|draft/(2019-09|2020-12)/)?schema#?")


def repack(archive: bytes, target: Path, limit: int) -> None:
    """Write a checked copy of a chart's archive to `target`, or raise InvalidChart.

    `limit` is the maximum unpacked size in bytes, including the archives of subcharts.

    The copy leaves out macOS's `._` files. It also leaves out a `values.schema.json` that may refer to another
    document, because `helm` would fetch that document.
    """
    with target.open("wb") as file:
        _Repacker(limit).copy(archive, file, "the archive", 0)


class _HeaderLimitedReader(io.BytesIO):
    """An in-memory tar file that limits how many bytes `tarfile` may read for each header.

    `tarfile` would otherwise parse a header of any size, using many times that size in memory.
    """

    allowance = _MAX_HEADER_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= self.allowance:
            raise ValueError("a header is too long")
        self.allowance -= size
        return super().read(size)


def _read_entries(tar: bytes) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Yield each member of an uncompressed tar file with its content."""
    reader = _HeaderLimitedReader(tar)
    with tarfile.open(fileobj=reader, mode="r:") as source:
        for member in source:
            if member.size < 0 or len(member.pax_headers) > _MAX_PAX_HEADERS:
                raise ValueError("a header is malformed")
            reader.allowance = _MAX_HEADER_BYTES
            yield member, tar[member.offset_data : member.offset_data + member.size] if member.isfile() else b""


class _Repacker:
    """Copies a Helm chart's archive, with limits on the unpacked size and on the number of files.

    The limits apply to the chart and all of its subcharts together.
    """

    def __init__(self, limit: int) -> None:
        self._limit = self._bytes_left = limit
        self._entry_count = 0

    def copy(self, archive: bytes, target: IO[bytes], label: str, depth: int) -> None:
        if depth > _MAX_SUBCHART_DEPTH:
            raise InvalidChart(f"helmChart: subcharts are nested more than {_MAX_SUBCHART_DEPTH} deep. Flatten them.")
        try:
            with tarfile.open(fileobj=target, mode="w:gz", compresslevel=1) as packed:
                for member, content in _read_entries(self._decompress(archive)):
                    path = self._check_entry(member)
                    # Skip the ._ files that macOS adds, which Helm would treat as templates.
                    if member.isfile() and not path.name.startswith("._"):
                        self._add(packed, path, content, depth)
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, OverflowError, RecursionError):
            raise InvalidChart(f"helmChart: {label} is not a whole .tgz file. Make it with `helm package`.") from None

    def _decompress(self, archive: bytes) -> bytes:
        inflated = io.BytesIO()
        with gzip.open(io.BytesIO(archive)) as source:
            while chunk := source.read(2**20):
                self._bytes_left -= inflated.write(chunk)
                if self._bytes_left < 0:
                    raise InvalidChart(
                        f"helmChart: it unpacks to over {self._limit} bytes (FNPLANE_MAX_CHART_UNPACKED_BYTES). "
                        "Make it smaller."
                    )
        return inflated.getvalue()

    def _check_entry(self, member: tarfile.TarInfo) -> PurePosixPath:
        """Return an entry's path.

        Raise InvalidChart if the chart has too many entries, or if this one is a link, a special file or outside the
        chart.
        """
        self._entry_count += 1
        if self._entry_count > _MAX_ENTRIES:
            raise InvalidChart(f"helmChart: it has over {_MAX_ENTRIES} files. Leave some out with .helmignore.")
        path, name = PurePosixPath(member.name[:4096].replace("\\", "/")), ascii(member.name[:200])
        if path.is_absolute() or ".." in path.parts:
            raise InvalidChart(f"helmChart: the file {name} is outside the chart's directory. Remove it.")
        if member.issparse() or not (member.isfile() or member.isdir()):
            raise InvalidChart(f"helmChart: {name} is a link or a special file. Make the archive with `helm package`.")
        return path

    def _add(self, packed: tarfile.TarFile, path: PurePosixPath, content: bytes, depth: int) -> None:
        label = ascii(str(path)[:200])
        if path.suffix == ".tgz" and path.parent.name == "charts":
            subchart = io.BytesIO()
            self.copy(content, subchart, label, depth + 1)
            content = subchart.getvalue()
        elif path.name == "values.schema.json" and _has_external_refs(content, label):
            return  # Drop the schema, as Helm would fetch its references from any URL or local file.
        entry = tarfile.TarInfo(str(path))
        entry.size = len(content)
        packed.addfile(entry, io.BytesIO(content))


def _has_external_refs(schema: bytes, label: str) -> bool:
    """Return whether a chart's `values.schema.json` may refer to another document, such as a URL in `$ref`.

    Only the first 5 MiB of the file are parsed. Raise InvalidChart if that part is not valid JSON. If it is valid but
    the file is longer, return True, because the unparsed rest could hold such a reference.
    """
    has_external = False

    def inspect_object(pairs: list[tuple[str, Any]]) -> None:
        nonlocal has_external
        for key, value in pairs:
            if isinstance(value, str) and key in ("$ref", "$dynamicRef", "$recursiveRef", "$schema"):
                has_external |= not (_KNOWN_DRAFT.fullmatch(value) if key == "$schema" else value.startswith("#"))

    try:
        json.loads(schema[:_MAX_SCHEMA_BYTES] or b"{}", object_pairs_hook=inspect_object)
    except (ValueError, RecursionError):
        raise InvalidChart(
            f"helmChart: {label} is not JSON of at most {_MAX_SCHEMA_BYTES} bytes. Correct it."
        ) from None
    return has_external or len(schema) > _MAX_SCHEMA_BYTES
