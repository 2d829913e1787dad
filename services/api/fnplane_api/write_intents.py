"""Write intents: records that mark a change to both the database and `ess` (the secret store) as in progress.

No transaction spans the two. If a change is interrupted, its intent remains and shows what must be repaired.
"""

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
    """A record that marks a change to both the database and `ess` (the secret store) as in progress.

    It is written before the change and deleted afterwards. If a crash or an outage interrupts the change, the record
    remains, and a periodic job then makes `ess` match the database.
    """

    partition_key = ("bucket",)
    clustering_key = ("id",)

    bucket: int
    id: UUID
    """The id of this record, which marks one operation as in progress.

    Each operation uses a new id, so that an operation that finishes does not delete the record of a concurrent one.
    """
    since: datetime


IntentT = TypeVar("IntentT", bound=WriteIntent)


class WriteIntentLog(Generic[IntentT]):
    """Keeps track of unfinished changes that span the database and `ess`, the secret store.

    Before each change, a record called an intent is written. When the change has ended or was abandoned, that record is
    passed to the constructor's `repair` callback. The callback must make `ess` match the database, and must be
    idempotent.
    """

    def __init__(self, table: Table[IntentT], repair: Callable[[IntentT], Awaitable[None]], clock: Clock) -> None:
        self._table = table
        self._repair = repair
        self._clock = clock

    @asynccontextmanager
    async def recording(self, intent: IntentT, *other_refusals: type[DomainError]) -> AsyncIterator[None]:
        """Keep the database and `ess` (the secret store) consistent across a `with` block that changes both.

        First store `intent`, a record that the change is in progress. If the block succeeds, make `ess` match the
        database and delete the record. Do the same if the block refuses the change by raising `NotFound`, `Invalid` or
        one of `other_refusals`. After any other error, it is unknown which of the block's writes took effect. The
        record is then kept, and the periodic `sweep` does the repair later.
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
        """Make `ess` (the secret store) match the database after each change that was interrupted.

        A change that is in progress has a record, called an intent. An intent that is over 5 minutes old is taken to be
        from an interrupted change. A newer one may belong to a request that is still running, so it is not repaired,
        and is only passed to the optional callback `on_recent`.
        """
        for bucket in BUCKETS:
            for intent in await self._table.list(bucket):
                if age(intent.since, self._clock()) > STALE_AFTER:
                    await self._resolve(intent)
                elif on_recent:
                    await on_recent(intent)

    async def _resolve(self, intent: IntentT) -> None:
        await self._repair(intent)
        await self._table.discard(intent.bucket, intent.id)
