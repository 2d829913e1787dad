"""Saves the counters of long rate windows and token buckets, so that they outlast the replica that keeps them.

A call only changes a counter in memory, and a loop saves it. The store is read for a call only if this replica has not
read that counter since replicas last came or went. Two replicas may count under one name for a while, so a save adds
what is new to whatever another has stored.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from fnplane_core import clock
from fnplane_core.errors import Unavailable
from fnplane_core.store import Record, Table
from fnplane_relay.load import LoadBoard

log = logging.getLogger(__name__)

SAVED_FROM_SECONDS = 3600
SAVE_SECONDS = 1
_HANDOVER_SECONDS = 3
_CLOCK_STEP_SECONDS = 5
_WRITES_AT_ONCE = 16
_LAST_SAVE_SECONDS = 5

Key = tuple[str, int]
"""A counter's name, and the length of its window in seconds."""


class RateCounter(Record):
    partition_key = ("id",)

    id: str
    """A digest of the key, which may be long and names a user."""
    amount: float
    size: int
    age: float
    """The seconds from the counter's `since` to `saved_at`."""
    saved_at: datetime
    writer: str


@dataclass(slots=True)
class Counter:
    """What has been spent in one window. It is void once the window's length has passed `since`."""

    amount: float
    since: float
    """By the monotonic clock: when a fixed window opened, or when a bucket last changed."""
    size: int = 0
    """What a bucket regains in a window's length. A fixed window regains nothing."""
    unsaved: float = 0
    """The part of `amount` that the store does not have."""

    def spent(self, seconds: int, now: float) -> float:
        age = max(0, now - self.since)
        return max(0, self.amount - age * self.size / seconds) if age < seconds else 0


class Counters:
    """The counters in one replica's memory."""

    def __init__(self) -> None:
        self.by_key: dict[Key, Counter] = {}
        self.changed: set[Key] = set()
        """Those that are to be saved."""

    def put(self, key: Key, counter: Counter) -> None:
        self.by_key[key] = counter
        if key[1] >= SAVED_FROM_SECONDS:
            self.changed.add(key)


class CounterStore:
    def __init__(self, kind: str, counters: Counters, table: Table[RateCounter], board: LoadBoard, name: str) -> None:
        self._kind = kind
        self._counters = counters
        self._table = table
        self._board = board
        self._name = name
        self._loaded: set[Key] = set()
        self._revisions: dict[Key, str] = {}
        """Of the rows that are already part of their counters."""
        self._syncs: dict[Key, asyncio.Task[None]] = {}
        self._replicas: set[str] = set()
        self._handover_ends: float | None = None
        self._clock_offset = time.time() - time.monotonic()

    def missing(self, keys: Iterable[Key]) -> list[Key]:
        """Those that must be loaded before they are used."""
        if saved := [key for key in keys if key[1] >= SAVED_FROM_SECONDS]:
            self._notice_replicas()
        return [key for key in saved if key not in self._loaded]

    async def load(self, keys: list[Key], *, within: float) -> None:
        """If the store does not answer in time, calls go on with what is in memory, and the next save adds the two."""
        await asyncio.wait([self._sync(key) for key in keys], timeout=within)
        self._loaded.update(keys)

    async def save(self) -> None:
        """Call every `SAVE_SECONDS`."""
        self._notice_replicas()
        self._notice_clock_step()
        keys = list(self._counters.changed)
        for start in range(0, len(keys), _WRITES_AT_ONCE):
            syncs = [self._sync(key) for key in keys[start : start + _WRITES_AT_ONCE]]
            await asyncio.wait(syncs)
            for sync in syncs:
                sync.result()

    async def forget_ended(self) -> None:
        now, counters = time.monotonic(), self._counters
        counters.by_key = {key: it for key, it in counters.by_key.items() if now - it.since < key[1]}
        counters.changed &= counters.by_key.keys()
        self._loaded &= counters.by_key.keys()
        self._revisions = {key: revision for key, revision in self._revisions.items() if key in counters.by_key}

    async def close(self) -> None:
        try:
            async with asyncio.timeout(_LAST_SAVE_SECONDS):
                if self._syncs:
                    await asyncio.wait(self._syncs.values())
                while self._counters.changed:
                    await self.save()
        except (Unavailable, TimeoutError):
            log.error("The latest counts of rate limits are lost, as the store does not answer")
        finally:
            for sync in self._syncs.values():
                sync.cancel()
            await asyncio.gather(*self._syncs.values(), return_exceptions=True)

    def _notice_replicas(self) -> None:
        """Counters move when replicas come or go. Their old keeper saves a moment later, so they are loaded twice."""
        replicas, now = set(self._board.dispatchers) - {self._name}, time.monotonic()
        if replicas != self._replicas:
            self._replicas, self._handover_ends = replicas, now + _HANDOVER_SECONDS
            self._loaded.clear()
        elif self._handover_ends and now > self._handover_ends:
            self._handover_ends = None
            self._loaded.clear()

    def _notice_clock_step(self) -> None:
        """Rows are dated by the wall clock, so after a step they would all seem older or newer than they are."""
        offset = time.time() - time.monotonic()
        if abs(offset - self._clock_offset) > _CLOCK_STEP_SECONDS:
            self._clock_offset = offset
            self._counters.changed.update(key for key in self._counters.by_key if key[1] >= SAVED_FROM_SECONDS)

    def _sync(self, key: Key) -> asyncio.Task[None]:
        def finish(task: asyncio.Task[None]) -> None:
            del self._syncs[key]
            if (task.cancelled() or task.exception()) and key in self._counters.by_key:
                self._counters.changed.add(key)

        if key not in self._syncs:
            self._syncs[key] = asyncio.create_task(self._read_and_write(key))
            self._syncs[key].add_done_callback(finish)
        return self._syncs[key]

    async def _read_and_write(self, key: Key) -> None:
        id = hashlib.sha256(f"{self._kind} {key!a}".encode()).hexdigest()
        row = await self._table.get(id)
        # This replica's own row holds nothing new, even if the write that made it seemed to fail.
        if row and row.writer != self._name and row.revision != self._revisions.get(key):
            self._merge(key, row)
        if key not in self._counters.changed:
            return
        self._counters.changed.remove(key)
        counter, now = self._counters.by_key[key], clock.utc_now()
        saving, age = counter.unsaved, time.monotonic() - counter.since
        if age >= key[1]:
            return
        wanted = RateCounter(
            id=id,
            amount=counter.amount,
            size=counter.size,
            age=age,
            saved_at=now,
            writer=self._name,
            revision=row.revision if row else "",
            keep_until=now + timedelta(seconds=key[1] - age),
        )
        if await self._table.save(wanted):
            counter.unsaved -= saving
        elif key in self._counters.by_key:
            self._counters.changed.add(key)

    def _merge(self, key: Key, row: RateCounter) -> None:
        """Add what is unsaved to another replica's row, unless the counter in memory has spent more than that."""
        now, seconds = time.monotonic(), key[1]
        merged = Counter(row.amount, now - row.age - clock.age(row.saved_at).total_seconds(), row.size)
        stored = merged.spent(seconds, now)
        if not stored:
            return
        self._revisions[key] = row.revision
        own = self._counters.by_key.get(key)
        if merged.size:
            merged.amount, merged.since = stored, now
        if own and now - own.since < seconds:
            merged.amount, merged.unsaved = merged.amount + own.unsaved, own.unsaved
        if own is None or merged.amount > own.spent(seconds, now):
            self._counters.by_key[key] = merged
        if row.saved_at.timestamp() > time.time() + _CLOCK_STEP_SECONDS:  # Until it is dated again, it does not age.
            self._counters.changed.add(key)
