"""What a backend of the store must do. It is no more than Cassandra can promise."""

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


class Kind(Enum):
    TEXT = auto()
    INTEGER = auto()  # 64 bits
    FLOAT = auto()
    BOOLEAN = auto()
    BYTES = auto()
    UUID = auto()
    TIME = auto()  # UTC, to the millisecond


@dataclass(frozen=True, eq=False)
class Layout:
    """The shape of one table. Its columns always include `REVISION` and `KEEP_UNTIL`."""

    keyspace: str
    name: str
    columns: Mapping[str, Kind]
    partition_key: tuple[str, ...]
    clustering_key: tuple[str, ...]

    @property
    def key(self) -> tuple[str, ...]:
        return self.partition_key + self.clustering_key

    def page_rows(self, prefix: Key) -> int:
        """How many rows to read at once. A scan takes few if they hold bytes, as those can be large."""
        return _LARGE_PAGE_ROWS if not prefix and Kind.BYTES in self.columns.values() else PAGE_ROWS

    @cached_property
    def outline(self) -> "Layout":
        """The same table, for reading only which rows it has, and at what revisions."""
        return replace(self, columns={name: self.columns[name] for name in (*self.key, REVISION, KEEP_UNTIL)})


class Store(Protocol):
    """Rows in tables. A row is absent from its `KEEP_UNTIL` on, and a write leaves alone the columns it does not name.

    Every method raises `Unavailable` when the backend does not answer; a write may then have happened or not.
    """

    async def ensure(self, layout: Layout) -> None:
        """Create the table, or add the columns that it lacks. Safe to repeat; the loser of a race may have to."""

    async def columns(self, layout: Layout) -> set[str]:
        """Those that the table has now, whichever release made it. Empty if there is no such table."""

    async def get(self, layout: Layout, key: Key) -> Row | None: ...

    def select(self, layout: Layout, prefix: Key) -> AsyncIterator[list[Row]]:
        """Pages of the rows whose key begins with `prefix`: a whole partition key or more, or nothing for all rows.

        Within a partition rows come in clustering order. How UUIDs sort is the backend's own affair.
        """

    async def insert(self, layout: Layout, row: Row) -> bool:
        """Insert atomically; if the key is taken, change nothing and return False."""

    async def load(self, layout: Layout, rows: Sequence[Row]) -> None:
        """Insert, of many rows, those whose keys are free. Much quicker than one by one, but not atomic."""

    async def replace(self, layout: Layout, row: Row, *, if_revision: str) -> bool: ...

    async def delete(self, layout: Layout, key: Key, *, if_revision: str) -> bool: ...

    async def close(self) -> None: ...
