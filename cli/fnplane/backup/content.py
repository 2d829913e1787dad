"""What the frames of a backup hold: one manifest, then pages of rows. It describes its own tables."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from types import GenericAlias
from uuid import UUID

import msgspec

from fnplane_core.store.port import Kind, Layout, Row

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
    """How far a service's tables had been migrated."""

    version: int
    oldest_code: int


class Shape(msgspec.Struct, frozen=True):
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
    taken_at: datetime
    schemas: dict[str, Release]
    tables: list[Shape]
    vault: dict[str, str]


class _Page(msgspec.Struct, frozen=True):
    table: int
    """Its place in the manifest."""
    rows: msgspec.Raw


def encode_page(table: int, layout: Layout, rows: list[Row]) -> bytes:
    cells = [[row[name] for name in layout.columns] for row in rows]
    return msgspec.json.encode(_Page(table, msgspec.Raw(msgspec.json.encode(cells))))


def manifest_of(frames: Iterable[bytes]) -> Manifest:
    return msgspec.json.decode(next(iter(frames)), type=Manifest)


def pages_of(frames: Iterable[bytes]) -> Iterator[tuple[Layout, list[Row]]]:
    rest = iter(frames)
    layouts = [shape.layout() for shape in manifest_of(rest).tables]
    for frame in rest:
        page = msgspec.json.decode(frame, type=_Page)
        layout = layouts[page.table]
        row_type = GenericAlias(tuple, tuple(_TYPES[kind] | None for kind in layout.columns.values()))
        rows = msgspec.json.decode(page.rows, type=GenericAlias(list, row_type))
        yield layout, [dict(zip(layout.columns, cells, strict=True)) for cells in rows]
