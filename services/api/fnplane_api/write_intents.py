"""Write intents, which make a change to both the store and `ess` recoverable although no transaction spans the two."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from typing import Generic, TypeVar
from uuid import UUID

from fnplane_contracts.errors import DomainError, Invalid, NotFound, Unavailable
from fnplane_core.clock import Clock, age
from fnplane_core.store import BUCKETS, Record, Table

STALE_AFTER = timedelta(minutes=5)


class WriteIntent(Record):
    """A record that is written before a change to both the store and `ess`, and deleted afterwards.

    If a crash or an outage interrupts the change, the record remains, and a periodic sweep repairs `ess`.
    """

    partition_key = ("bucket",)
    clustering_key = ("id",)

    bucket: int
    id: UUID
    """Unique to each operation, so that concurrent operations do not delete each other's intents."""
    since: datetime


IntentT = TypeVar("IntentT", bound=WriteIntent)


class WriteIntentLog(Generic[IntentT]):
    """Records write intents of one kind, and repairs `ess` for each of them.

    The `repair` callback must make `ess` agree with the store, and must be idempotent.
    """

    def __init__(self, table: Table[IntentT], repair: Callable[[IntentT], Awaitable[None]], clock: Clock) -> None:
        self._table = table
        self._repair = repair
        self._clock = clock

    @asynccontextmanager
    async def recording(self, intent: IntentT, *other_refusals: type[DomainError]) -> AsyncIterator[None]:
        """Store an intent while the `with` block makes its change, then repair `ess` and delete the intent.

        This happens if the block succeeds, or if it raises `NotFound`, `Invalid` or one of `other_refusals`. After any
        other error, the intent is left for the sweep.
        """
        await self._table.insert(intent)
        refusals: tuple[type[DomainError], ...] = (NotFound, Invalid, *other_refusals)
        try:
            yield
        except refusals:
            await self._resolve(intent)
            raise
        with suppress(Unavailable):
            await self._resolve(intent)

    async def sweep(self, on_recent: Callable[[IntentT], Awaitable[None]] | None = None) -> None:
        """Repair stale write intents, and pass recent ones, whose requests may still be running, to `on_recent`."""
        for bucket in BUCKETS:
            for intent in await self._table.list(bucket):
                if age(intent.since, self._clock()) > STALE_AFTER:
                    await self._resolve(intent)
                elif on_recent:
                    await on_recent(intent)

    async def _resolve(self, intent: IntentT) -> None:
        await self._repair(intent)
        await self._table.discard(intent.bucket, intent.id)
