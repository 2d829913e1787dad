"""Saves rate limit counters in the database, so that they survive when a replica stops.

Only counters with a time window of an hour or longer are saved. Each counter is kept in the memory of one replica,
called its owner. A call changes only the owner's copy, and a background loop saves that copy.

When replicas join or leave, some counters get a new owner. The new owner reads such a counter from the database when a
call first needs it, and that call waits for the read. The old and the new owner may briefly both update the counter. So
a replica that saves a counter does not overwrite what the other has stored, but adds its own unsaved amount to it.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from fnplane_contracts.errors import Unavailable
from fnplane_core import clock
from fnplane_core.store import Record, Table
from fnplane_relay.protocol.load import LoadAggregator

log = logging.getLogger(__name__)

MIN_SAVED_WINDOW_SECONDS = 3600
SAVE_INTERVAL_SECONDS = 1
_HANDOVER_SECONDS = 3
_CLOCK_STEP_SECONDS = 5
_MAX_CONCURRENT_WRITES = 16
_FINAL_SAVE_TIMEOUT_SECONDS = 5

CounterKey = tuple[str, int]
"""A counter's name, and the length of its window in seconds."""


class RateCounter(Record):
    """The database row that stores one rate limit counter (a `WindowCounter`)."""

    table_name = "rate_counter"
    partition_key = ("id",)

    id: str
    """A hash of the counter's name and window length.

    The name itself is not stored, because it may be long and may identify a user.
    """
    amount: float
    size: int
    age: float
    """How old the counter was when it was saved, in seconds.

    The age counts from when the counter's fixed window opened or, for a token bucket, from the bucket's last change.
    """
    saved_at: datetime
    writer: str


@dataclass(slots=True)
class WindowCounter:
    """The number of calls or LLM tokens that have been used in one time window of a rate limit.

    The count is treated as 0 once a whole window has passed since the time in the `since` field.
    """

    amount: float
    since: float
    """A time on the monotonic clock, whose meaning depends on the kind of rate limit counter.

    For a counter of calls in fixed windows, it is when the current window opened. For a token bucket, it is when the
    bucket last changed.
    """
    size: int = 0
    """For a limit on LLM tokens, the number of tokens that are allowed in each time window.

    For a limit of 1000 tokens per minute, this is 1000. Such a limit is a token bucket, which gradually refills by this
    amount over one window. For a limit on calls, this is 0, because that counter resets all at once when its window
    ends.
    """
    unsaved: float = 0
    """How many of the calls or tokens that this counter has counted are not yet saved to the store."""

    def spent(self, seconds: int, now: float) -> float:
        """Return how many of the calls or LLM tokens that a rate limit allows are used up at the time `now`.

        `seconds` is the length of the limit's time window. A count of calls drops to 0 when its window ends. A count of
        LLM tokens is a token bucket: it falls gradually, and is 0 at the latest one window after it last changed.
        """
        age = max(0, now - self.since)
        return max(0, self.amount - age * self.size / seconds) if age < seconds else 0


class Counters:
    """The rate limit counters in one replica's memory."""

    def __init__(self) -> None:
        self.by_key: dict[CounterKey, WindowCounter] = {}
        self.changed: set[CounterKey] = set()
        """The keys of the counters that need saving."""

    def put(self, key: CounterKey, counter: WindowCounter) -> None:
        self.by_key[key] = counter
        if key[1] >= MIN_SAVED_WINDOW_SECONDS:
            self.changed.add(key)


class CounterStore:
    """Saves this replica's rate limit counters to the database, if their window is an hour or longer.

    It also loads such a counter from the database when this replica first needs it, for example after a restart or
    after taking the counter over from another replica.
    """

    def __init__(
        self, kind: str, counters: Counters, table: Table[RateCounter], load_aggregator: LoadAggregator, name: str
    ) -> None:
        self._kind = kind
        self._counters = counters
        self._table = table
        self._load_aggregator = load_aggregator
        self._name = name
        self._loaded: set[CounterKey] = set()
        self._revisions: dict[CounterKey, str] = {}
        """For each counter, the revision of the database row that was last merged into memory.

        This keeps the same row from being merged twice.
        """
        self._syncs: dict[CounterKey, asyncio.Task[None]] = {}
        self._replicas: set[str] = set()
        self._handover_ends: float | None = None
        self._clock_offset = time.time() - time.monotonic()

    def unloaded_keys(self, keys: Iterable[CounterKey]) -> list[CounterKey]:
        """Return the keys, among `keys`, whose counters must be loaded from the database before they are used."""
        if saved := [key for key in keys if key[1] >= MIN_SAVED_WINDOW_SECONDS]:
            self._check_membership()
        return [key for key in saved if key not in self._loaded]

    async def load(self, keys: list[CounterKey], *, timeout_seconds: float) -> None:
        """Load rate limit counters from the database into memory.

        If the database does not respond within `timeout_seconds`, return anyway, so that calls proceed with the
        in-memory counts. The next save then merges the stored counts with them.
        """
        await asyncio.wait([self._sync(key) for key in keys], timeout=timeout_seconds)
        self._loaded.update(keys)

    async def save(self) -> None:
        """Save all changed counters. Call this every `SAVE_INTERVAL_SECONDS`."""
        self._check_membership()
        self._check_clock_step()
        keys = list(self._counters.changed)
        for start in range(0, len(keys), _MAX_CONCURRENT_WRITES):
            syncs = [self._sync(key) for key in keys[start : start + _MAX_CONCURRENT_WRITES]]
            await asyncio.wait(syncs)
            for sync in syncs:
                sync.result()

    async def remove_expired(self) -> None:
        now, counters = time.monotonic(), self._counters
        counters.by_key = {key: it for key, it in counters.by_key.items() if now - it.since < key[1]}
        counters.changed &= counters.by_key.keys()
        self._loaded &= counters.by_key.keys()
        self._revisions = {key: revision for key, revision in self._revisions.items() if key in counters.by_key}

    async def close(self) -> None:
        try:
            async with asyncio.timeout(_FINAL_SAVE_TIMEOUT_SECONDS):
                if self._syncs:
                    await asyncio.wait(self._syncs.values())
                while self._counters.changed:
                    await self.save()
        except (Unavailable, TimeoutError):
            log.error("The latest rate limit counts are lost, because the store is not responding")
        finally:
            for sync in self._syncs.values():
                sync.cancel()
            await asyncio.gather(*self._syncs.values(), return_exceptions=True)

    def _check_membership(self) -> None:
        """If replicas have joined or left, mark all rate limit counters as needing to be loaded from the database.

        Each counter is kept by one replica, and such a change moves some counters to another. The replica that kept a
        counter before may save its last counts a moment after the move. To pick those counts up, the counters are
        marked a second time after a short delay.
        """
        replicas, now = set(self._load_aggregator.dispatchers) - {self._name}, time.monotonic()
        if replicas != self._replicas:
            self._replicas, self._handover_ends = replicas, now + _HANDOVER_SECONDS
            self._loaded.clear()
        elif self._handover_ends and now > self._handover_ends:
            self._handover_ends = None
            self._loaded.clear()

    def _check_clock_step(self) -> None:
        """Mark all rate limit counters for saving if the wall clock has jumped.

        A replica that loads a counter from the database computes its age from the wall-clock time at which it was
        saved. After a jump of the clock, that age would be wrong. Saving the counter again gives it a timestamp from
        the new clock.
        """
        offset = time.time() - time.monotonic()
        if abs(offset - self._clock_offset) > _CLOCK_STEP_SECONDS:
            self._clock_offset = offset
            self._counters.changed.update(key for key in self._counters.by_key if key[1] >= MIN_SAVED_WINDOW_SECONDS)

    def _sync(self, key: CounterKey) -> asyncio.Task[None]:
        """Return the task that is synchronising a counter with the store, starting one if necessary."""

        def finish(task: asyncio.Task[None]) -> None:
            del self._syncs[key]
            if (task.cancelled() or task.exception()) and key in self._counters.by_key:
                self._counters.changed.add(key)

        if key not in self._syncs:
            self._syncs[key] = asyncio.create_task(self._read_and_write(key))
            self._syncs[key].add_done_callback(finish)
        return self._syncs[key]

    async def _read_and_write(self, key: CounterKey) -> None:
        id = hashlib.sha256(f"{self._kind} {key!a}".encode()).hexdigest()
        row = await self._table.get(id)
        # A row that this replica wrote holds nothing new, even if that write appeared to fail.
        if row and row.writer != self._name and row.revision != self._revisions.get(key):
            self._merge(key, row)
        if key not in self._counters.changed:
            return
        self._counters.changed.remove(key)
        counter, now = self._counters.by_key[key], clock.utc_now()
        saving, age = counter.unsaved, time.monotonic() - counter.since
        if age >= key[1]:
            return
        new_row = RateCounter(
            id=id,
            amount=counter.amount,
            size=counter.size,
            age=age,
            saved_at=now,
            writer=self._name,
            revision=row.revision if row else "",
            keep_until=now + timedelta(seconds=key[1] - age),
        )
        if await self._table.save(new_row):
            counter.unsaved -= saving
        elif key in self._counters.by_key:
            self._counters.changed.add(key)

    def _merge(self, key: CounterKey, row: RateCounter) -> None:
        """Merge a counter that another replica saved into this replica's in-memory counter.

        The new count is the saved count plus what this replica has counted but not yet saved. If the in-memory count is
        already higher than that, it is kept.
        """
        now, seconds = time.monotonic(), key[1]
        merged = WindowCounter(row.amount, now - row.age - clock.age(row.saved_at).total_seconds(), row.size)
        stored = merged.spent(seconds, now)
        if not stored:
            return
        self._revisions[key] = row.revision
        local = self._counters.by_key.get(key)
        if merged.size:
            merged.amount, merged.since = stored, now
        if local and now - local.since < seconds:
            merged.amount, merged.unsaved = merged.amount + local.unsaved, local.unsaved
        if local is None or merged.amount > local.spent(seconds, now):
            self._counters.by_key[key] = merged
        # A row dated in the future does not age until it is saved again.
        if row.saved_at.timestamp() > time.time() + _CLOCK_STEP_SECONDS:
            self._counters.changed.add(key)
