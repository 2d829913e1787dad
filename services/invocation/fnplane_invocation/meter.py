"""Meters each account's calls and tokens. A call only updates in-memory counters, which a background loop saves."""

import asyncio
import logging
from dataclasses import dataclass, field
from itertools import islice
from uuid import UUID, uuid4

from fnplane_core.clients.api import Route
from fnplane_core.clock import Clock
from fnplane_core.errors import Unavailable
from fnplane_core.store import Table
from fnplane_core.usage import KEPT, Line, Period, Totals, hour_of, start_of
from fnplane_invocation.store import UsageSheet

log = logging.getLogger(__name__)

SAVE_SECONDS = 5
_LINES_PER_SHEET = 200
_WRITES_AT_ONCE = 16
_LAST_SAVE_SECONDS = 10


@dataclass(slots=True)
class Count:
    """One account's usage of one function version since the last save."""

    route: Route
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(eq=False)
class _Sheet:
    account: str
    generation: int
    hour: int
    id: UUID = field(default_factory=uuid4)
    lines: Totals = field(default_factory=Totals)


class Meter:
    """Counts usage in memory, saves it in hourly `UsageBatch` records, and totals those records on request."""

    def __init__(self, table: Table[UsageSheet], clock: Clock) -> None:
        self._table = table
        self._clock = clock
        self._counts: dict[tuple[str, int, str], Count] = {}
        self._hour = 0
        self._sheets: dict[tuple[str, int], list[_Sheet]] = {}
        """The current hour's batches, by account and account generation."""
        self._unsaved: dict[_Sheet, None] = {}
        self._saving = asyncio.Lock()

    def of(self, account: str, route: Route, generation: int) -> Count:
        """Return the live counter of an account's usage of a version.

        Do not keep the counter across an await, because the next save replaces it.
        """
        count = self._counts.get((account, generation, route.version))
        if count is None:
            count = self._counts[account, generation, route.version] = Count(route)
        return count

    async def save(self) -> None:
        async with self._saving:
            self._enter_counts()
            while batch := list(islice(self._unsaved, _WRITES_AT_ONCE)):
                for failure in await asyncio.gather(*map(self._write, batch), return_exceptions=True):
                    if failure:
                        raise failure

    async def close(self) -> None:
        try:
            async with asyncio.timeout(_LAST_SAVE_SECONDS):
                await self.save()
        except (Unavailable, TimeoutError):
            log.error("The usage of the last calls is lost, because the store is not responding")

    async def lines(self, account: str, period: Period) -> list[Line]:
        """Save this replica's counts, and return an account's stored usage totals for a period."""
        await self.save()
        totals = Totals()
        for day in range(period.first // 24, (period.end + 23) // 24):
            for sheet in await self._table.list(account, day):
                if sheet.generation == period.generation and period.first <= sheet.hour < period.end:
                    totals.add((it.changed(hour=sheet.hour) for it in sheet.lines) if period.by_hour else sheet.lines)
        return list(totals.values())

    def _enter_counts(self) -> None:
        if (hour := hour_of(self._clock())) != self._hour:
            self._hour, self._sheets = hour, {}
        counts, self._counts = self._counts, {}
        for (account, generation, _), count in counts.items():
            sheet = self._sheet_for(account, generation, count.route.version_id)
            line = Line(
                function_id=count.route.function_id,
                version_id=count.route.version_id,
                shared=count.route.account != account,
                requests=count.requests,
                input_tokens=count.input_tokens,
                output_tokens=count.output_tokens,
            )
            sheet.lines.add([line])
            self._unsaved[sheet] = None

    def _sheet_for(self, account: str, generation: int, version_id: UUID) -> _Sheet:
        sheets = self._sheets.setdefault((account, generation), [])
        for sheet in sheets:
            if (None, version_id) in sheet.lines or len(sheet.lines) < _LINES_PER_SHEET:
                return sheet
        sheets.append(_Sheet(account, generation, self._hour))
        return sheets[-1]

    async def _write(self, sheet: _Sheet) -> None:
        record = UsageSheet(
            account=sheet.account,
            generation=sheet.generation,
            day=sheet.hour // 24,
            id=sheet.id,
            hour=sheet.hour,
            lines=list(sheet.lines.values()),
            keep_until=start_of(sheet.hour + 1) + KEPT,
        )
        await self._table.update((record.account, record.day, record.id), lambda _: record)
        del self._unsaved[sheet]
