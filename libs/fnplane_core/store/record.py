"""The base class of stored records, and their conversion to and from rows of plain columns."""

import zlib
from collections.abc import Callable
from datetime import datetime
from enum import StrEnum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, ClassVar, Generic, Self, TypeVar, Union, get_args, get_origin
from uuid import UUID

from pydantic import TypeAdapter
from sqlmodel import SQLModel

from fnplane_core.store.interface import ColumnType, Key, Row, TableLayout
from fnplane_core.warmup import postpone

BUCKETS = range(16)
"""All the bucket numbers that `bucket_of` can return.

Some tables use a bucket number as their partition key, which spreads their rows over a fixed set of partitions. To read
such a table in full, query each of these buckets.
"""

_COLUMN_TYPES: dict[Any, ColumnType] = {
    str: ColumnType.TEXT,
    int: ColumnType.INTEGER,
    float: ColumnType.FLOAT,
    bool: ColumnType.BOOLEAN,
    bytes: ColumnType.BYTES,
    UUID: ColumnType.UUID,
    datetime: ColumnType.TIME,
}


def bucket_of(id: UUID) -> int:
    """Hash an id to one of a few bucket numbers, for use as a row's partition key.

    Background loops need to list whole tables. A table that is partitioned this way can be listed with one query for
    each bucket.
    """
    return zlib.crc32(id.bytes) % len(BUCKETS)


class Record(SQLModel):
    """The base class of stored records. Each field is a column, and nested values are stored as JSON.

    A field added in a later release needs a default. Rows that were written before the field existed are read with that
    default.
    """

    model_config = {"frozen": True, "defer_build": True}

    table_name: ClassVar[str]
    """The name of the table within its service's keyspace. It is part of the storage format, so it never changes."""
    partition_key: ClassVar[tuple[str, ...]]
    clustering_key: ClassVar[tuple[str, ...]] = ()

    revision: str = ""
    """A unique value that changes with every write of the row, so that a writer can detect a concurrent change.

    It is empty in a record that has not been stored.
    """
    keep_until: datetime | None = None
    """When the row expires, or None to keep it indefinitely."""

    def changed(self, **fields: Any) -> Self:
        """Return a copy with the given fields replaced."""
        return self.model_copy(update=fields)


R = TypeVar("R", bound=Record)


class RecordCodec(Generic[R]):
    """Converts the records of one class to and from rows, and derives their table's layout."""

    def __init__(self, keyspace: str, record: type[R]) -> None:
        self._record = record
        self._nested: dict[str, Callable[[], TypeAdapter[Any]]] = {}
        """For each field that is stored as JSON, a function that returns its adapter, which is slow to build."""
        columns = {}
        for name, field in record.model_fields.items():
            annotation: Any = field.annotation
            column_type = _column_type_of(annotation)
            if column_type is None:
                self._nested[name] = cache(partial(TypeAdapter, annotation))
                postpone(self._nested[name])
            columns[name] = column_type or ColumnType.TEXT
        self.layout = TableLayout(keyspace, record.table_name, columns, record.partition_key, record.clustering_key)

    def key(self, record: R) -> Key:
        return tuple(getattr(record, name) for name in self.layout.key)

    def encode(self, record: R) -> Row:
        row: Row = {}
        for name in self.layout.columns:
            value = getattr(record, name)
            if value is not None and name in self._nested:
                value = self._nested[name]().dump_json(value, exclude_none=True).decode()
            row[name] = value.value if isinstance(value, StrEnum) else value
        return row

    def decode(self, row: Row) -> R:
        fields: dict[str, Any] = {
            name: self._nested[name]().validate_json(str(cell)) if name in self._nested else cell
            for name, cell in row.items()
            if cell is not None
        }
        return self._record(**fields)


@cache
def codec_of(keyspace: str, record: type[R]) -> RecordCodec[R]:
    """Return the process's one codec for a table. Backends keep their prepared statements by the codec's layout."""
    return RecordCodec(keyspace, record)


def _column_type_of(annotation: Any) -> ColumnType | None:
    """Return the column type for a field's annotation, or None if the field is stored as JSON."""
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = (member for member in get_args(annotation) if member is not NoneType)
    if isinstance(annotation, type) and issubclass(annotation, StrEnum):
        return ColumnType.TEXT
    return _COLUMN_TYPES.get(annotation)
