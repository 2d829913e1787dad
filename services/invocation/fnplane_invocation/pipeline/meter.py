"""Counts each account's calls and LLM tokens, for usage reports.

A call only updates counters in memory. A background loop saves them to the database.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from uuid import UUID, uuid4

from fnplane_contracts.errors import Unavailable
from fnplane_contracts.routing import Route
from fnplane_contracts.usage import USAGE_RETENTION, UsageLine, UsagePeriod, UsageTotals, hour_of, start_of_hour
from fnplane_core.clock import Clock
from fnplane_core.store import Table
from fnplane_invocation.store import UsageBatch

log = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 5
_MAX_LINES_PER_BATCH = 200
_MAX_CONCURRENT_WRITES = 16
_FINAL_SAVE_TIMEOUT_SECONDS = 10


@dataclass(slots=True)
class UsageCount:
    """One account's calls and LLM tokens for one function version, since usage was last saved to the store."""

    route: Route
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(eq=False)
class _Batch:
    account: str
    generation: int
    hour: int
    id: UUID = field(default_factory=uuid4)
    lines: UsageTotals = field(default_factory=UsageTotals)


class UsageMeter:
    """Counts usage in memory, saves it in hourly `UsageBatch` records, and totals those records on request."""

    def __init__(self, table: Table[UsageBatch], clock: Clock) -> None:
        self.before_save: Callable[[], None] = lambda: None
        """Adds to the counters whatever has been recorded elsewhere and is not in them yet."""
        self._table = table
        self._clock = clock
        self._counts: dict[tuple[str, int, str], UsageCount] = {}
        self._hour = 0
        self._batches: dict[tuple[str, int], list[_Batch]] = {}
        """The usage records that this process is writing for the current hour.

        The key is the account's id and its generation, a number that distinguishes it from deleted accounts with the
        same id.
        """
        self._unsaved: dict[_Batch, None] = {}
        self._saving = asyncio.Lock()

    def counter(self, account: str, route: Route, generation: int) -> UsageCount:
        """Return the in-memory counter to which an account's usage of a function version should be added.

        Do not keep the counter across an await. Each periodic save replaces it, and later additions to the old counter
        would be lost.
        """
        count = self._counts.get((account, generation, route.version))
        if count is None:
            count = self._counts[account, generation, route.version] = UsageCount(route)
        return count

    async def save(self) -> None:
        async with self._saving:
            self.before_save()
            self._move_counts_to_batches()
            while to_write := list(islice(self._unsaved, _MAX_CONCURRENT_WRITES)):
                for failure in await asyncio.gather(*map(self._write, to_write), return_exceptions=True):
                    if failure:
                        raise failure

    async def close(self) -> None:
        try:
            async with asyncio.timeout(_FINAL_SAVE_TIMEOUT_SECONDS):
                await self.save()
        except (Unavailable, TimeoutError):
            log.error("The usage of the last calls is lost, because the store is not responding")

    async def lines(self, account: str, period: UsagePeriod) -> list[UsageLine]:
        """Return an account's usage totals for a period, by function version.

        This replica's latest counts are saved first, so that the totals include them.
        """
        await self.save()
        totals = UsageTotals()
        for day in range(period.first // 24, (period.end + 23) // 24):
            async for batch in self._table.iterate(account, day):
                if batch.generation == period.generation and period.first <= batch.hour < period.end:
                    totals.add((it.changed(hour=batch.hour) for it in batch.lines) if period.by_hour else batch.lines)
        return list(totals.values())

    def _move_counts_to_batches(self) -> None:
        if (hour := hour_of(self._clock())) != self._hour:
            self._hour, self._batches = hour, {}
        counts, self._counts = self._counts, {}
        for (account, generation, _), count in counts.items():
            batch = self._batch_for(account, generation, count.route.version_id)
            line = UsageLine(
                function_id=count.route.function_id,
                version_id=count.route.version_id,
                shared=count.route.account != account,
                requests=count.requests,
                input_tokens=count.input_tokens,
                output_tokens=count.output_tokens,
            )
            batch.lines.add([line])
            self._unsaved[batch] = None

    def _batch_for(self, account: str, generation: int, version_id: UUID) -> _Batch:
        batches = self._batches.setdefault((account, generation), [])
        for batch in batches:
            if (None, version_id) in batch.lines or len(batch.lines) < _MAX_LINES_PER_BATCH:
                return batch
        batches.append(_Batch(account, generation, self._hour))
        return batches[-1]

    async def _write(self, batch: _Batch) -> None:
        record = UsageBatch(
            account=batch.account,
            generation=batch.generation,
            day=batch.hour // 24,
            id=batch.id,
            hour=batch.hour,
            lines=list(batch.lines.values()),
            keep_until=start_of_hour(batch.hour + 1) + USAGE_RETENTION,
        )
        await self._table.update((record.account, record.day, record.id), lambda _: record)
        del self._unsaved[batch]
