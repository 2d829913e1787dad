"""The interface that a store backend implements.

It promises only what Cassandra can guarantee, even where SQLite could guarantee more.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum, auto
from functools import cached_property
from typing import Protocol
from uuid import UUID

Cell = str | int | float | bool | bytes | UUID | datetime | None
Row = dict[str, Cell]
Key = tuple[Cell, ...]

REVISION = "revision"
KEEP_UNTIL = "keep_until"
PAGE_ROWS = 1000
_LARGE_PAGE_ROWS = 16


class ColumnType(Enum):
    """The column types that every store backend supports."""

    TEXT = auto()
    INTEGER = auto()  # 64 bits
    FLOAT = auto()
    BOOLEAN = auto()
    BYTES = auto()
    UUID = auto()
    TIME = auto()  # UTC, to the millisecond


@dataclass(frozen=True, eq=False)
class TableLayout:
    """The name, columns and keys of one database table.

    Every table has two standard columns. `REVISION` changes with each write of a row, and `KEEP_UNTIL` holds the row's
    expiry time.
    """

    keyspace: str
    name: str
    columns: Mapping[str, ColumnType]
    partition_key: tuple[str, ...]
    clustering_key: tuple[str, ...]

    @property
    def key(self) -> tuple[str, ...]:
        return self.partition_key + self.clustering_key

    def page_rows(self, prefix: Key) -> int:
        """Return how many rows to fetch in each page when reading the rows whose key begins with `prefix`.

        An empty `prefix` reads the whole table. Such a read uses smaller pages if the table has a column of bytes,
        because those values can be large.
        """
        return _LARGE_PAGE_ROWS if not prefix and ColumnType.BYTES in self.columns.values() else PAGE_ROWS

    @cached_property
    def keys_only(self) -> "TableLayout":
        """The same table with only its key, revision and expiry columns, for cheaply listing which rows it has."""
        return replace(self, columns={name: self.columns[name] for name in (*self.key, REVISION, KEEP_UNTIL)})


class Store(Protocol):
    """A backend that stores rows in tables, with conditional writes of single rows.

    A row counts as absent once the time in its `KEEP_UNTIL` column is reached. A write leaves alone the columns that it
    does not name. Every method raises `Unavailable` if the backend does not respond. A write that raises it may or may
    not have been applied.
    """

    async def ensure(self, *layouts: TableLayout) -> None:
        """Create the tables, or add their missing columns. Safe to repeat.

        If two processes do this at once, one of them may fail and have to call it again.
        """

    async def columns(self, layout: TableLayout) -> set[str]:
        """Return the table's current column names, whichever release added them. Empty if the table does not exist."""

    async def get(self, layout: TableLayout, key: Key) -> Row | None: ...

    def select(self, layout: TableLayout, prefix: Key) -> AsyncIterator[list[Row]]:
        """Yield pages of the rows whose key begins with `prefix`.

        `prefix` must either contain the whole partition key, or be empty to select all rows. Within a partition, rows
        are sorted by their clustering key. The sort order of UUIDs depends on the backend.
        """

    async def insert(self, layout: TableLayout, row: Row) -> bool:
        """Insert a row atomically. If its key is taken, change nothing and return False."""

    async def load(self, layout: TableLayout, rows: Sequence[Row]) -> None:
        """Insert many rows, skipping those whose keys are taken. Much faster than `insert`, but not atomic."""

    async def replace(self, layout: TableLayout, row: Row, *, if_revision: str) -> bool:
        """Overwrite a row only if its stored revision equals `if_revision`. Return whether the row was overwritten."""

    async def delete(self, layout: TableLayout, key: Key, *, if_revision: str) -> bool:
        """Delete a row if its revision is still `if_revision`. Return whether the row was deleted."""

    async def close(self) -> None: ...
