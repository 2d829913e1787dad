"""Stores the audit log. Each service logs its own routes in its own keyspace, and `api` merges the logs."""

from datetime import datetime, timedelta
from typing import Self
from uuid import UUID

from pydantic import AwareDatetime, Field

from fnplane_core.store import Keyspace, Record
from fnplane_core.usage import HOUR, hour_of, start_of
from fnplane_core.wire import Document, Wire


class Entry(Document):
    """One management request in an account's audit log."""

    id: str
    """The entry's id. Ids sort by time."""
    time: datetime
    """When the request arrived."""
    nca_id: str
    """The account that the request acted for."""
    subject: str
    """The API key's owner or the token's subject."""
    subject_nca_id: str
    """The account that the subject belongs to."""
    via: str = ""
    """How the subject authenticated: the token's issuer, or the last characters of the API key."""
    service: str
    """The service that handled the request."""
    operation: str
    """The name of the route."""
    method: str
    """The HTTP method."""
    path: str
    """The URL path as it was sent."""
    status: int | None = None
    """The response's HTTP status. Absent while the request runs, or if its service crashed or lost its store."""
    ids: dict[str, UUID] | None = None
    """The ids in the response to a POST, which identify what it created."""


class Window(Wire):
    """A query for the newest audit entries that pass all of its filters."""

    start: AwareDatetime | None = Field(None, alias="from")
    """Return only entries at or after this time."""
    end: AwareDatetime | None = Field(None, alias="to")
    """Return only entries before this time."""
    cursor: str | None = Field(None, pattern=r"^[0-9]{19}-[0-9a-f]{8}$")
    """The id of the last entry of the previous page."""
    limit: int = Field(100, ge=1, le=1000)
    """The maximum number of entries to return."""

    def within(self, start: datetime | None, end: datetime | None) -> Self:
        """Return a copy whose time range is the intersection of this query's range with the given one."""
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
        """Return whether an hour, counted from 1970, could hold entries that match this query."""
        return (
            (self.start is None or hour_of(self.start) <= hour)
            and (self.end is None or hour <= hour_of(self.end))
            and (self.cursor is None or hour * HOUR.seconds * 10**9 <= int(self.cursor.partition("-")[0]))
        )


class AuditEntry(Record):
    """A stored audit entry, partitioned by account and hour."""

    partition_key = ("account", "hour")
    clustering_key = ("id",)

    account: str
    hour: int
    id: str
    entry: Entry


class AuditHour(Record):
    """Marks an hour in which an account has audit entries.

    It is written before the entry, so at worst a crash leaves a marker for an empty hour.
    """

    partition_key = ("account",)
    clustering_key = ("hour",)

    account: str
    hour: int


AUDIT_RECORDS = (AuditEntry, AuditHour)
"""The audit log's record types. A service whose schema includes them audits every management write."""


class Trail:
    """Reads and writes one service's part of the audit log."""

    def __init__(self, keyspace: Keyspace, service: str, kept_for: timedelta) -> None:
        self.service = service
        self._entries = keyspace.table(AuditEntry)
        self._hours = keyspace.table(AuditHour)
        self._kept_for = kept_for

    async def begin(self, account: str, entry: Entry) -> AuditEntry:
        """Store an entry in an account's log before its request runs, and return the row to pass to `finish`."""
        hour = hour_of(entry.time)
        until = start_of(hour + 1) + self._kept_for
        await self._hours.update(
            (account, hour), lambda known: known or AuditHour(account=account, hour=hour, keep_until=until)
        )
        row = AuditEntry(account=account, hour=hour, id=entry.id, entry=entry, keep_until=entry.time + self._kept_for)
        return await self._entries.insert(row) or row

    async def end(self, row: AuditEntry, status: int, ids: dict[str, UUID] | None) -> None:
        """Add the response's status and the created ids to an entry that `begin` stored."""
        await self._entries.replace(row.changed(entry=row.entry.changed(status=status, ids=ids)))

    async def newest(self, account: str, window: Window) -> list[Entry]:
        """Return the account's entries that match the query, newest first."""
        found: list[Entry] = []
        for each in reversed(await self._hours.list(account)):
            if len(found) < window.limit and window.touches(each.hour):
                rows = await self._entries.list(account, each.hour)
                found += [row.entry for row in reversed(rows) if window.holds(row.entry)]
        return found[: window.limit]
