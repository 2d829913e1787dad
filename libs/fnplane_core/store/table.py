"""Typed tables of records, which behave the same on every store backend."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Generic, TypeVar

from fnplane_contracts.errors import Unavailable
from fnplane_core.pacing import paced
from fnplane_core.store import revisions
from fnplane_core.store.interface import REVISION, Cell, Key, Row, Store
from fnplane_core.store.record import R, RecordCodec

V = TypeVar("V")

_UPDATE_ATTEMPTS = 50
_ROWS_PER_GET = 20  # A listing reads about this many rows in the time of one single-row read.


class Table(Generic[R]):
    """A table of records of one class.

    There are no joins or transactions. Each write changes one row, and succeeds only if the row has not changed since
    it was read.
    """

    def __init__(self, store: Store, codec: RecordCodec[R], ensure_migrated: Callable[[], Awaitable[None]]) -> None:
        self._store = store
        self._codec = codec
        self._layout = codec.layout
        self._ensure_migrated = ensure_migrated

    async def get(self, *key: Cell) -> R | None:
        await self._ensure_migrated()
        row = await self._store.get(self._layout, key)
        return None if row is None else self._codec.decode(row)

    async def revision(self, *key: Cell) -> Cell:
        """Return a row's revision without reading the rest of it, or None if there is no such row."""
        await self._ensure_migrated()
        row = await self._store.get(self._layout.keys_only, key)
        return row[REVISION] if row else None

    async def keys(self, *partition: Cell) -> set[Key]:
        """Return the keys of one partition's rows. Much faster than `list`, as no record is built."""
        await self._ensure_migrated()
        pages = self._store.select(self._layout.keys_only, partition)
        return {tuple(row[name] for name in self._layout.key) async for page in pages for row in page}

    async def list(self, *prefix: Cell) -> list[R]:
        """Return one partition's records, sorted by their clustering key.

        `prefix` is the partition key. It may be followed by the first values of the clustering key, to select only the
        records that have them.
        """
        return [record async for record in self.iterate(*prefix)]

    def iterate(self, *prefix: Cell) -> AsyncIterator[R]:
        """Iterate over the records that `list` would return, holding only one page of them in memory."""
        if len(prefix) < len(self._layout.partition_key):
            raise TypeError(f"Listing {self._layout.name} needs its whole partition key.")
        return self._select(prefix)

    def scan(self) -> AsyncIterator[R]:
        """Iterate over the whole table. Use it for backups, migrations and slow repairs, never to serve a request."""
        return self._select(())

    async def insert(self, record: R) -> R | None:
        """Store a new record and return it as stored, or return None if its key is taken."""
        await self._ensure_migrated()
        stored = record.changed(revision=revisions.next_revision())
        return stored if await self._store.insert(self._layout, self._codec.encode(stored)) else None

    async def replace(self, record: R) -> R | None:
        """Store a changed record and return it as stored, or return None if the row has changed since it was read."""
        await self._ensure_migrated()
        stored = record.changed(revision=revisions.next_revision(record.revision))
        replaced = await self._store.replace(self._layout, self._codec.encode(stored), if_revision=record.revision)
        return stored if replaced else None

    async def save(self, record: R) -> R | None:
        """Replace a record that was read from the table, or insert a new one. Return None on a conflict."""
        return await (self.replace(record) if record.revision else self.insert(record))

    async def delete(self, record: R) -> bool:
        """Delete a record's row unless it has changed since it was read, and return whether it was deleted."""
        await self._ensure_migrated()
        return await self._store.delete(self._layout, self._codec.key(record), if_revision=record.revision)

    async def discard(self, *key: Cell) -> None:
        """Delete the row with this key, if there is one, even if another writer has just changed it."""
        while (record := await self.get(*key)) and not await self.delete(record):
            pass

    async def update(
        self, key: Key, change: Callable[[R | None], R], read: Callable[[], Awaitable[R | None]] | None = None
    ) -> R:
        """Read a record, apply `change` and write the result, retrying if another writer got in between.

        `change` gets None if there is no row, and can raise to abort. Raises `Unavailable` after too many conflicts.
        `read` replaces `get`, for a caller that can get the current record more cheaply.
        """
        for attempt in range(_UPDATE_ATTEMPTS):
            current = await (read() if read else self.get(*key))
            updated = change(current)
            if updated == current:
                return updated
            if stored := await self.save(updated.changed(revision=current.revision if current else "")):
                return stored
            await asyncio.sleep(random.uniform(0, 0.005 * attempt))
        raise Unavailable(f"Too many writers are changing the same {self._layout.name.replace('_', ' ')}.")

    async def _select(self, prefix: Key) -> AsyncIterator[R]:
        await self._ensure_migrated()
        async for page in self._store.select(self._layout, prefix):
            async for row in paced(page):
                yield self._codec.decode(row)


class CachedProjection(Generic[R, V]):
    """Lists a table's records with a function applied to each, and caches the function's results.

    Use it for a listing that is repeated often. Each listing still reads every row's revision (a value that changes
    with each write), so the results are never stale. But only changed rows are decoded and passed to the function,
    which avoids most of the cost. If few rows have changed, only those are fetched in full.
    """

    def __init__(self, table: Table[R], project: Callable[[R], V]) -> None:
        self._table = table
        self._project = project
        self._by_revision: dict[Cell, V] = {}
        """The values that the last call of `list` computed from the table's rows, keyed by each row's revision.

        The next call reuses a value if its row's revision has not changed.
        """

    async def list(self, partitions: Iterable[Key]) -> list[V]:
        """Return the result of `project`, the function given to the constructor, for each record in `partitions`.

        Each item of `partitions` is a partition key. The empty key `()` stands for the whole table.
        """
        await self._table._ensure_migrated()
        by_revision: dict[Cell, V] = {}
        for partition in partitions:
            by_revision |= await self._read_partition(partition)
        self._by_revision = by_revision
        return [*by_revision.values()]

    async def _read_partition(self, partition: Key) -> dict[Cell, V]:
        store, layout, cached = self._table._store, self._table._layout, self._by_revision
        rows = [row async for page in store.select(layout.keys_only, partition) for row in page]
        uncached_indexes = [index for index, row in enumerate(rows) if row[REVISION] not in cached]
        if len(uncached_indexes) * _ROWS_PER_GET > len(rows):
            pages = store.select(layout, partition)
            return {row[REVISION]: self._project_row(row, cached) async for page in pages async for row in paced(page)}
        for index in uncached_indexes:
            rows[index] = await store.get(layout, tuple(rows[index][name] for name in layout.key)) or {}
        return {row[REVISION]: self._project_row(row, cached) for row in rows if row}

    def _project_row(self, row: Row, cached: dict[Cell, V]) -> V:
        return cached[row[REVISION]] if row[REVISION] in cached else self._project(self._table._codec.decode(row))
