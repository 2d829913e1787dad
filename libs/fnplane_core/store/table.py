"""The one typed table, the same on every backend."""

import asyncio
import random
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic

from fnplane_core.errors import Unavailable
from fnplane_core.store.port import Cell, Key, Store
from fnplane_core.store.record import Codec, R

_UPDATE_ATTEMPTS = 50


class Table(Generic[R]):
    """Records of one class. There are no joins and no transactions: each write is one row, guarded by its revision."""

    def __init__(self, store: Store, codec: Codec[R], migrated: Callable[[], Awaitable[None]]) -> None:
        self._store = store
        self._codec = codec
        self._layout = codec.layout
        self._migrated = migrated

    async def get(self, *key: Cell) -> R | None:
        await self._migrated()
        row = await self._store.get(self._layout, key)
        return None if row is None else self._codec.decode(row)

    async def list(self, *prefix: Cell) -> list[R]:
        """One partition in clustering order, narrowed by as much of the clustering key as is given."""
        if len(prefix) < len(self._layout.partition_key):
            raise TypeError(f"Listing {self._layout.name} needs its whole partition key.")
        return [record async for record in self._select(prefix)]

    def scan(self) -> AsyncIterator[R]:
        """The whole table, for backups, migrations and slow repairs. Never for a request."""
        return self._select(())

    async def insert(self, record: R) -> R | None:
        """Store a new record and return it as stored, or return None if its key is taken."""
        await self._migrated()
        stored = _revised(record)
        return stored if await self._store.insert(self._layout, self._codec.encode(stored)) else None

    async def replace(self, record: R) -> R | None:
        """Store a changed record and return it as stored, or return None if the row has changed since it was read."""
        await self._migrated()
        stored = _revised(record)
        replaced = await self._store.replace(self._layout, self._codec.encode(stored), if_revision=record.revision)
        return stored if replaced else None

    async def save(self, record: R) -> R | None:
        """Replace a record that was read from the table; insert one that was not."""
        return await (self.replace(record) if record.revision else self.insert(record))

    async def delete(self, record: R) -> bool:
        """Delete the row, unless it has changed since it was read."""
        await self._migrated()
        return await self._store.delete(self._layout, self._codec.key(record), if_revision=record.revision)

    async def discard(self, *key: Cell) -> None:
        """Delete the row, whatever it holds."""
        while (record := await self.get(*key)) and not await self.delete(record):
            pass

    async def update(self, key: Key, change: Callable[[R | None], R]) -> R:
        """Read, change and write, again and again until no other writer gets in between. `change` raises to give up."""
        for attempt in range(_UPDATE_ATTEMPTS):
            current = await self.get(*key)
            wanted = change(current)
            if wanted == current:
                return wanted
            if stored := await self.save(wanted.changed(revision=current.revision if current else "")):
                return stored
            await asyncio.sleep(random.uniform(0, 0.005 * attempt))
        raise Unavailable(f"Too many writers are changing the same {self._layout.name.replace('_', ' ')}.")

    async def _select(self, prefix: Key) -> AsyncIterator[R]:
        await self._migrated()
        async for page in self._store.select(self._layout, prefix):
            for row in page:
                yield self._codec.decode(row)


def _revised(record: R) -> R:
    # Random, where a counter would start again after a delete and let a stale writer through.
    return record.changed(revision=secrets.token_hex(12))
