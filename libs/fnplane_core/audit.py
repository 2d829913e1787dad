"""The audit record. Each service keeps that of its own routes, in its own keyspace, and `api` merges them."""

from datetime import datetime, timedelta
from typing import Self
from uuid import UUID

from pydantic import AwareDatetime, Field

from fnplane_core.store import Keyspace, Record
from fnplane_core.usage import HOUR, hour_of, start_of
from fnplane_core.wire import Document, Wire


class Entry(Document):
    id: str
    """Sorts by time."""
    time: datetime
    nca_id: str
    subject: str
    subject_nca_id: str
    via: str = ""
    """What vouches for the subject: a token's issuer, or the end of an API key."""
    service: str
    operation: str
    method: str
    path: str
    status: int | None = None
    """Absent while the request is under way, and for good if its service died or lost its store meanwhile."""
    ids: dict[str, UUID] | None = None
    """Those in the reply to a POST, which say what it made."""


class Window(Wire):
    """The newest entries that pass all of these."""

    start: AwareDatetime | None = Field(None, alias="from")
    end: AwareDatetime | None = Field(None, alias="to")
    cursor: str | None = Field(None, pattern=r"^[0-9]{19}-[0-9a-f]{8}$")
    """The id of the last entry of the page before."""
    limit: int = Field(100, ge=1, le=1000)

    def within(self, start: datetime | None, end: datetime | None) -> Self:
        return self.changed(
            start=max(filter(None, (self.start, start)), default=None),
            end=min(filter(None, (self.end, end)), default=None),
        )

    def holds(self, entry: Entry) -> bool:
        return (
            (self.start is None or self.start <= entry.time)
            and (self.end is None or entry.time < self.end)
            and (self.cursor is None or entry.id < self.cursor)
        )

    def touches(self, hour: int) -> bool:
        return (
            (self.start is None or hour_of(self.start) <= hour)
            and (self.end is None or hour <= hour_of(self.end))
            and (self.cursor is None or hour * HOUR.seconds * 10**9 <= int(self.cursor.partition("-")[0]))
        )


class AuditEntry(Record):
    partition_key = ("account", "hour")
    clustering_key = ("id",)

    account: str
    hour: int
    id: str
    entry: Entry


class AuditHour(Record):
    """The hours in which an account has entries. Written first, so a crash leaves at worst an empty one."""

    partition_key = ("account",)
    clustering_key = ("hour",)

    account: str
    hour: int


AUDIT_RECORDS = (AuditEntry, AuditHour)
"""A service whose schema has these records every management write that it is sent."""


class Trail:
    def __init__(self, keyspace: Keyspace, service: str, kept_for: timedelta) -> None:
        self.service = service
        self._entries = keyspace.table(AuditEntry)
        self._hours = keyspace.table(AuditHour)
        self._kept_for = kept_for

    async def begin(self, account: str, entry: Entry) -> AuditEntry:
        hour = hour_of(entry.time)
        until = start_of(hour + 1) + self._kept_for
        await self._hours.update(
            (account, hour), lambda known: known or AuditHour(account=account, hour=hour, keep_until=until)
        )
        row = AuditEntry(account=account, hour=hour, id=entry.id, entry=entry, keep_until=entry.time + self._kept_for)
        return await self._entries.insert(row) or row

    async def end(self, row: AuditEntry, status: int, ids: dict[str, UUID] | None) -> None:
        await self._entries.replace(row.changed(entry=row.entry.changed(status=status, ids=ids)))

    async def newest(self, account: str, window: Window) -> list[Entry]:
        found: list[Entry] = []
        for each in reversed(await self._hours.list(account)):
            if len(found) < window.limit and window.touches(each.hour):
                rows = await self._entries.list(account, each.hour)
                found += [row.entry for row in reversed(rows) if window.holds(row.entry)]
        return found[: window.limit]
