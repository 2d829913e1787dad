"""Counts how much an account stores of something too numerous to list for each check, such as assets."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self
from weakref import WeakValueDictionary

from fnplane_contracts.errors import DomainError, TooLarge, Unavailable
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace
from fnplane_core.store.quota import QuotaLedger, QuotaUse

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MIN_STEP_BYTES, _MAX_STEP_BYTES = 64 * 1024, 256 * 1024 * 1024


@dataclass(frozen=True)
class Bucket:
    """A part of a running total. It holds the amounts of things that are removed together, or that expire together."""

    id: str
    until: datetime | None = None

    @classmethod
    def expiring(cls, time: datetime, step: timedelta) -> Self:
        """Return the bucket for something that expires at `time`. It is counted for up to `step` longer."""
        until = _EPOCH + ((time - _EPOCH) // step + 1) * step
        return cls(until.isoformat(), until)


@dataclass(frozen=True)
class Limit:
    """The most that a running total may reach, and a function that builds the error from the current total."""

    amount: int
    error: Callable[[int], DomainError]


def storage_limit(things: str, quota: int) -> Limit:
    """Return the limit on the bytes of an account's `things`, given its `maxStorageBytesAllowed`."""
    return Limit(
        quota,
        lambda used: TooLarge(
            f"The account's {things} take {used:,} bytes, and this would exceed its quota (maxStorageBytesAllowed) of "
            f"{quota:,}. Delete some."
        ),
    )


class RunningTotal:
    """Keeps one total for each account, in a `QuotaLedger` row, so the service's schema must include that record.

    An amount is added before its thing is stored, and subtracted after it is removed. So a crash can leave the total
    too high, and only until the bucket expires or is dropped.
    """

    def __init__(self, keyspace: Keyspace, name: str, clock: Clock) -> None:
        self._ledgers = keyspace.table(QuotaLedger)
        self._name = name
        self._clock = clock
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        """Spares this replica's writers from conflicts with each other. Correctness does not depend on it."""

    async def add(self, account: str, bucket: Bucket, amount: int, limit: Limit) -> None:
        """Add to an account's total, or raise the limit's error."""
        await self._change(account, bucket, amount, limit)

    async def subtract(self, account: str, bucket: Bucket, amount: int) -> None:
        with suppress(Unavailable):
            await self._change(account, bucket, -amount, None)

    async def drop(self, account: str, bucket: Bucket) -> None:
        if (ledger := await self._ledgers.get(self._name, account)) and bucket.id in ledger.uses:
            await self._change(account, bucket, -ledger.uses[bucket.id].amount, None)

    @asynccontextmanager
    async def counting(
        self, account: str, bucket: Bucket, chunks: AsyncIterable[bytes], declared: int, limit: Limit
    ) -> AsyncIterator["CountedStream"]:
        """Yield a stream of `chunks` that adds their bytes to the total. If the block fails, subtract them again.

        The `declared` size is added at once. Bytes beyond it are added in growing steps, ahead of their arrival.
        """
        added = 0

        async def cover(size: int) -> None:
            nonlocal added
            if size > added:
                ahead = 0 if size == declared else min(max(size, _MIN_STEP_BYTES), _MAX_STEP_BYTES)
                added += await self._change(account, bucket, size - added, limit, ahead)

        await cover(declared)
        stream, kept = CountedStream(chunks, cover), 0
        try:
            yield stream
            kept = stream.size
        finally:
            await self.subtract(account, bucket, added - kept)

    async def _change(self, account: str, bucket: Bucket, amount: int, limit: Limit | None, extra: int = 0) -> int:
        """Add `amount`, and as much of `extra` as fits. Return what was added."""
        added = amount

        def change(ledger: QuotaLedger | None) -> QuotaLedger:
            nonlocal added
            ledger, now = ledger or QuotaLedger(quota=self._name, account=account), self._clock()
            uses = {id: use for id, use in ledger.uses.items() if use.until is None or now < use.until}
            if limit:
                if (room := limit.amount - (total := sum(use.amount for use in uses.values()))) < amount:
                    raise limit.error(total)
                added = min(amount + extra, room)
            use = uses.pop(bucket.id, None) or QuotaUse(amount=0, since=now, until=bucket.until)
            if use.amount + added > 0:
                uses[bucket.id] = use.changed(amount=use.amount + added)
            return ledger.changed(uses=uses)

        if amount:
            async with self._locks.setdefault(account, asyncio.Lock()):
                await self._ledgers.update((self._name, account), change)
        return added


class CountedStream:
    """A stream of chunks that awaits `on_size`, with the number of bytes so far, before it yields each."""

    def __init__(self, chunks: AsyncIterable[bytes], on_size: Callable[[int], Awaitable[None]]) -> None:
        self.size = 0
        self._chunks = chunks
        self._on_size = on_size

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._chunks:
            self.size += len(chunk)
            await self._on_size(self.size)
            yield chunk
