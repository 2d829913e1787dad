"""Changes to both the store and `ess`, which no transaction joins."""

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
    """Written before such a change and removed after it, so that a sweep finds what a crash or an outage leaves."""

    partition_key = ("bucket",)
    clustering_key = ("id",)

    bucket: int
    id: UUID
    """One for each operation, so that of two that race, neither clears the other's."""
    since: datetime


D = TypeVar("D", bound=Doubt)


class Doubts(Generic[D]):
    """`mend` makes `ess` agree with the store, and is safe to repeat."""

    def __init__(self, table: Table[D], mend: Callable[[D], Awaitable[None]], clock: Clock) -> None:
        self._table = table
        self._mend = mend
        self._clock = clock

    @asynccontextmanager
    async def holding(self, doubt: D, *other_refusals: type[DomainError]) -> AsyncIterator[None]:
        """Make the change within the block. Unless that ends well or is refused, the doubt is left to the sweep."""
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
        """`meanwhile` is given each doubt whose request may still be under way."""
        for bucket in BUCKETS:
            for doubt in await self._table.list(bucket):
                if age(doubt.since, self._clock()) > SETTLED_AFTER:
                    await self._settle(doubt)
                elif meanwhile:
                    await meanwhile(doubt)

    async def _settle(self, doubt: D) -> None:
        await self._mend(doubt)
        await self._table.discard(doubt.bucket, doubt.id)
