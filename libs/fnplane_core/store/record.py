"""Declaring a record, and turning it into a row of plain columns and back."""

import zlib
from datetime import datetime
from enum import StrEnum
from types import NoneType, UnionType
from typing import Any, ClassVar, Generic, Self, TypeVar, Union, get_args, get_origin
from uuid import UUID

from pydantic import TypeAdapter
from pydantic.alias_generators import to_snake
from sqlmodel import SQLModel

from fnplane_core.store.port import Key, Kind, Layout, Row

BUCKETS = range(16)

_KINDS: dict[Any, Kind] = {
    str: Kind.TEXT,
    int: Kind.INTEGER,
    float: Kind.FLOAT,
    bool: Kind.BOOLEAN,
    bytes: Kind.BYTES,
    UUID: Kind.UUID,
    datetime: Kind.TIME,
}


def bucket_of(id: UUID) -> int:
    """The partition for a row that a control loop must find without knowing its id."""
    return zlib.crc32(id.bytes) % len(BUCKETS)


class Record(SQLModel):
    """One row. The table is named after the class, and each field is a column; nested values are kept as JSON.

    A field added in a later release needs a default, which is what older rows read as.
    """

    model_config = {"frozen": True}

    partition_key: ClassVar[tuple[str, ...]]
    clustering_key: ClassVar[tuple[str, ...]] = ()

    revision: str = ""
    """Set by each write to a value that never repeats. Empty in a record that has not been stored."""
    keep_until: datetime | None = None

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


R = TypeVar("R", bound=Record)


class Codec(Generic[R]):
    def __init__(self, keyspace: str, record: type[R]) -> None:
        self._record = record
        self._nested: dict[str, TypeAdapter[Any]] = {}
        columns = {}
        for name, field in record.model_fields.items():
            annotation: Any = field.annotation
            kind = _kind_of(annotation)
            if kind is None:
                self._nested[name] = TypeAdapter(annotation)
            columns[name] = kind or Kind.TEXT
        self.layout = Layout(keyspace, to_snake(record.__name__), columns, record.partition_key, record.clustering_key)

    def key(self, record: R) -> Key:
        return tuple(getattr(record, name) for name in self.layout.key)

    def encode(self, record: R) -> Row:
        row: Row = {}
        for name in self.layout.columns:
            value = getattr(record, name)
            if value is not None and name in self._nested:
                value = self._nested[name].dump_json(value, exclude_none=True).decode()
            row[name] = value.value if isinstance(value, StrEnum) else value
        return row

    def decode(self, row: Row) -> R:
        fields: dict[str, Any] = {
            name: self._nested[name].validate_json(str(cell)) if name in self._nested else cell
            for name, cell in row.items()
            if cell is not None
        }
        return self._record(**fields)


def _kind_of(annotation: Any) -> Kind | None:
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = (member for member in get_args(annotation) if member is not NoneType)
    if isinstance(annotation, type) and issubclass(annotation, StrEnum):
        return Kind.TEXT
    return _KINDS.get(annotation)
