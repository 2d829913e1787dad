"""Encodes and decodes the frames of a backup: a manifest, pages of rows, blobs and a trailer.

The manifest describes the tables, so a backup can be read without the code that wrote it.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby
from types import GenericAlias
from typing import NamedTuple
from uuid import UUID

import msgspec

from fnplane_core.store.port import Kind, Layout, Row

_HEAD, _CHUNK, _TRAILER = b"B", b"C", b"T"  # The first byte of each kind of frame. A page of rows starts with "{".
_TYPES: dict[Kind, type] = {
    Kind.TEXT: str,
    Kind.INTEGER: int,
    Kind.FLOAT: float,
    Kind.BOOLEAN: bool,
    Kind.BYTES: bytes,
    Kind.UUID: UUID,
    Kind.TIME: datetime,
}


class Release(msgspec.Struct, frozen=True):
    """The schema version that a service's tables had when the backup was taken."""

    version: int
    oldest_code: int


class Shape(msgspec.Struct, frozen=True):
    """A table's name, columns and key, as the manifest stores them."""

    service: str
    name: str
    columns: dict[str, str]
    partition_key: tuple[str, ...]
    clustering_key: tuple[str, ...]

    @classmethod
    def of(cls, layout: Layout) -> "Shape":
        columns = {name: kind.name for name, kind in layout.columns.items()}
        return cls(layout.keyspace, layout.name, columns, layout.partition_key, layout.clustering_key)

    def layout(self) -> Layout:
        columns = {name: Kind[kind] for name, kind in self.columns.items()}
        return Layout(self.service, self.name, columns, self.partition_key, self.clustering_key)


class Manifest(msgspec.Struct, frozen=True):
    """The first frame of a backup: its time, schema versions, tables and vault entries."""

    taken_at: datetime
    schemas: dict[str, Release]
    tables: list[Shape]
    vault: dict[str, str]
    is_snapshot: bool = True
    """Whether all rows were read from a single point in time."""


class _Page(msgspec.Struct, frozen=True):
    table: int
    """The table's index in the manifest."""
    rows: msgspec.Raw


class Trailer(msgspec.Struct, frozen=True):
    """The last frame of a backup, which records what changed while the backup was being taken."""

    vault: dict[str, str] = {}
    """The vault entries that were added or changed after the manifest was written."""
    deleted_tasks: list[UUID] = []
    """Tasks that are in the backup, but were deleted before their files had been copied."""


class BlobHead(msgspec.Struct, frozen=True):
    """The frame that precedes a blob's chunks."""

    folder: str
    name: str
    size: int


class Page(NamedTuple):
    layout: Layout
    rows: list[Row]


class Blob(NamedTuple):
    """A blob in a backup.

    The blob is complete if its chunks add up to the size in its header. Otherwise it was changed or deleted during the
    copy.
    """

    head: BlobHead
    chunks: Iterator[bytes]
    """The blob's content. It must be consumed before the backup's next part is read."""


def encode_page(table: int, layout: Layout, rows: list[Row]) -> bytes:
    cells = [[row[name] for name in layout.columns] for row in rows]
    return msgspec.json.encode(_Page(table, msgspec.Raw(msgspec.json.encode(cells))))


def decode_page(frame: bytes, layouts: list[Layout]) -> Page:
    page = msgspec.json.decode(frame, type=_Page)
    layout = layouts[page.table]
    row_type = GenericAlias(tuple, tuple(_TYPES[kind] | None for kind in layout.columns.values()))
    rows = msgspec.json.decode(page.rows, type=GenericAlias(list, row_type))
    return Page(layout, [dict(zip(layout.columns, cells, strict=True)) for cells in rows])


def encode_head(head: BlobHead) -> bytes:
    return _HEAD + msgspec.json.encode(head)


def encode_chunk(chunk: bytes) -> bytes:
    return _CHUNK + chunk


def encode_trailer(trailer: Trailer) -> bytes:
    return _TRAILER + msgspec.json.encode(trailer)


def manifest_of(frames: Iterable[bytes]) -> Manifest:
    return msgspec.json.decode(next(iter(frames)), type=Manifest)


def parts_of(frames: Iterable[bytes]) -> Iterator[Page | Blob | Trailer]:
    """Yield the pages, blobs and trailer that follow the manifest. A backup in format 1 has only pages."""
    rest, parts = iter(frames), 0
    layouts = [shape.layout() for shape in manifest_of(rest).tables]

    def part_number(frame: bytes) -> int:
        nonlocal parts
        parts += not frame.startswith(_CHUNK)
        return parts

    for _, group in groupby(rest, part_number):
        yield _part(group, layouts)


def _part(frames: Iterator[bytes], layouts: list[Layout]) -> Page | Blob | Trailer:
    first = next(frames)
    if first.startswith(_HEAD):
        return Blob(msgspec.json.decode(first[1:], type=BlobHead), (frame[1:] for frame in frames))
    if first.startswith(_TRAILER):
        return msgspec.json.decode(first[1:], type=Trailer)
    return decode_page(first, layouts)
