"""Write intents, which make a change to both the store and `ess` recoverable although no transaction spans the two."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from typing import Generic, TypeVar
from uuid import UUID

from fnplane_core.clock import Clock, age
from fnplane_core.errors import DomainError, Invalid, NotFound, Unavailable
from fnplane_core.store import BUCKETS, Record, Table

SETTLED_AFTER = timedelta(minutes=5)


class Doubt(Record):
    """A record that is written before a change to both the store and `ess`, and deleted afterwards.

    If a crash or an outage interrupts the change, the record remains, and a periodic sweep repairs `ess`.
    """

    partition_key = ("bucket",)
    clustering_key = ("id",)

    bucket: int
    id: UUID
    """Unique to each operation, so that concurrent operations do not delete each other's intents."""
    since: datetime


D = TypeVar("D", bound=Doubt)


class Doubts(Generic[D]):
    """Records write intents of one kind, and repairs `ess` for each of them.

    The `repair` callback must make `ess` agree with the store, and must be idempotent.
    """

    def __init__(self, table: Table[D], mend: Callable[[D], Awaitable[None]], clock: Clock) -> None:
        self._table = table
        self._mend = mend
        self._clock = clock

    @asynccontextmanager
    async def holding(self, doubt: D, *other_refusals: type[DomainError]) -> AsyncIterator[None]:
        """Store an intent while the `with` block makes its change, then repair `ess` and delete the intent.

        This happens if the block succeeds, or if it raises `NotFound`, `Invalid` or one of `other_refusals`. After any
        other error, the intent is left for the sweep.
        """
        await self._table.insert(doubt)
        refusals: tuple[type[DomainError], ...] = (NotFound, Invalid, *other_refusals)
        try:
            yield
        except refusals:
            await self._settle(doubt)
            raise
        with suppress(Unavailable):
            await self._settle(doubt)

    async def sweep(self, meanwhile: Callable[[D], Awaitable[None]] | None = None) -> None:
        """Repair stale write intents, and pass recent ones, whose requests may still be running, to `on_recent`."""
        for bucket in BUCKETS:
            for doubt in await self._table.list(bucket):
                if age(doubt.since, self._clock()) > SETTLED_AFTER:
                    await self._settle(doubt)
                elif meanwhile:
                    await meanwhile(doubt)

    async def _settle(self, doubt: D) -> None:
        await self._mend(doubt)
        await self._table.discard(doubt.bucket, doubt.id)
