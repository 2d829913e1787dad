"""Encodes and decodes the frames (pieces of data) that make up a backup.

A backup holds a manifest, then pages of table rows and blobs (stored files), then a trailer. The manifest describes the
tables, so a backup can be read without the code that wrote it.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby
from types import GenericAlias
from typing import NamedTuple
from uuid import UUID

import msgspec

from fnplane_core.store.interface import ColumnType, Row, TableLayout

# The first byte of each kind of frame. A page of rows starts with "{".
_BLOB_HEADER, _CHUNK, _TRAILER = b"B", b"C", b"T"
_CELL_TYPES: dict[ColumnType, type] = {
    ColumnType.TEXT: str,
    ColumnType.INTEGER: int,
    ColumnType.FLOAT: float,
    ColumnType.BOOLEAN: bool,
    ColumnType.BYTES: bytes,
    ColumnType.UUID: UUID,
    ColumnType.TIME: datetime,
}


class SchemaRelease(msgspec.Struct, frozen=True):
    """The schema version that a service's tables had when the backup was taken."""

    version: int
    oldest_code: int


class TableSchema(msgspec.Struct, frozen=True):
    """A table's name, columns and primary key, as they are recorded at the start of a backup."""

    service: str
    name: str
    columns: dict[str, str]
    partition_key: tuple[str, ...]
    clustering_key: tuple[str, ...]

    @classmethod
    def from_layout(cls, layout: TableLayout) -> "TableSchema":
        columns = {name: kind.name for name, kind in layout.columns.items()}
        return cls(layout.keyspace, layout.name, columns, layout.partition_key, layout.clustering_key)

    def layout(self) -> TableLayout:
        columns = {name: ColumnType[kind] for name, kind in self.columns.items()}
        return TableLayout(self.service, self.name, columns, self.partition_key, self.clustering_key)


class BackupManifest(msgspec.Struct, frozen=True):
    """The first item in a backup: when it was taken, and its schema versions, tables and vault entries."""

    taken_at: datetime
    schemas: dict[str, SchemaRelease]
    tables: list[TableSchema]
    vault: dict[str, str]
    is_snapshot: bool = True
    """Whether all rows were read from a single point in time."""


class _EncodedPage(msgspec.Struct, frozen=True):
    table: int
    """The table that this batch of rows belongs to, as an index into the backup manifest's list of tables."""
    rows: msgspec.Raw


class Trailer(msgspec.Struct, frozen=True):
    """The last item in a backup, which records what changed while the backup was being taken."""

    vault: dict[str, str] = {}
    """The vault entries that were added or changed after the backup first copied the vault."""
    deleted_tasks: list[UUID] = []
    """Tasks that are in the backup, but were deleted before their files had been copied."""


class BlobHeader(msgspec.Struct, frozen=True):
    """The folder, name and size of a blob (a stored file). In a backup, it precedes the blob's content."""

    folder: str
    name: str
    size: int


class RowPage(NamedTuple):
    """A page of rows from one table."""

    layout: TableLayout
    rows: list[Row]


class Blob(NamedTuple):
    """A blob (a stored file) as it is read from a backup.

    The blob is complete if its chunks add up to the size in its header. If they do not, the original was changed or
    deleted while the backup was copying it.
    """

    header: BlobHeader
    chunks: Iterator[bytes]
    """The blob's content. It must be consumed before the backup's next part is read."""


def encode_page(table: int, layout: TableLayout, rows: list[Row]) -> bytes:
    cells = [[row[name] for name in layout.columns] for row in rows]
    return msgspec.json.encode(_EncodedPage(table, msgspec.Raw(msgspec.json.encode(cells))))


def decode_page(frame: bytes, layouts: list[TableLayout]) -> RowPage:
    page = msgspec.json.decode(frame, type=_EncodedPage)
    layout = layouts[page.table]
    row_type = GenericAlias(tuple, tuple(_CELL_TYPES[kind] | None for kind in layout.columns.values()))
    rows = msgspec.json.decode(page.rows, type=GenericAlias(list, row_type))
    return RowPage(layout, [dict(zip(layout.columns, cells, strict=True)) for cells in rows])


def encode_blob_header(header: BlobHeader) -> bytes:
    return _BLOB_HEADER + msgspec.json.encode(header)


def encode_chunk(chunk: bytes) -> bytes:
    return _CHUNK + chunk


def encode_trailer(trailer: Trailer) -> bytes:
    return _TRAILER + msgspec.json.encode(trailer)


def read_manifest(frames: Iterable[bytes]) -> BackupManifest:
    return msgspec.json.decode(next(iter(frames)), type=BackupManifest)


def read_parts(frames: Iterable[bytes]) -> Iterator[RowPage | Blob | Trailer]:
    """Decode a backup's frames (pieces of data), and yield its pages of rows, its blobs and its trailer.

    A blob is a stored file, and the trailer is the last item in a backup. The manifest, which is the first item, is not
    yielded. A backup in version 1 of the file format has no blobs and no trailer.
    """
    remaining, part_count = iter(frames), 0
    layouts = [table.layout() for table in read_manifest(remaining).tables]

    def part_number(frame: bytes) -> int:
        nonlocal part_count
        part_count += not frame.startswith(_CHUNK)
        return part_count

    for _, group in groupby(remaining, part_number):
        yield _decode_part(group, layouts)


def _decode_part(frames: Iterator[bytes], layouts: list[TableLayout]) -> RowPage | Blob | Trailer:
    first = next(frames)
    if first.startswith(_BLOB_HEADER):
        return Blob(msgspec.json.decode(first[1:], type=BlobHeader), (frame[1:] for frame in frames))
    if first.startswith(_TRAILER):
        return msgspec.json.decode(first[1:], type=Trailer)
    return decode_page(first, layouts)
