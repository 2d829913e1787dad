"""Stores the audit log.

Each service has its own tables, which hold the entries for the requests that it served. When a user reads the log, the
`api` service merges the entries of all services.
"""

from collections import deque
from datetime import timedelta
from uuid import UUID

from fnplane_contracts.audit import AuditLogEntry, AuditQuery
from fnplane_contracts.usage import hour_of, start_of_hour
from fnplane_core.store import Keyspace, Record


class AuditRow(Record):
    """A stored audit entry, partitioned by account and hour."""

    table_name = "audit_entry"
    partition_key = ("account", "hour")
    clustering_key = ("id",)

    account: str
    hour: int
    id: str
    entry: AuditLogEntry


class AuditHour(Record):
    """An index row which records that an account has audit entries in a particular hour.

    Code that reads the audit log uses these rows to know which hours to query. The index row is written before the
    audit entry. A crash between the two writes therefore cannot hide an entry. At worst, a reader queries an hour that
    has none.
    """

    table_name = "audit_hour"
    partition_key = ("account",)
    clustering_key = ("hour",)

    account: str
    hour: int


AUDIT_RECORDS = (AuditRow, AuditHour)
"""The record classes in which the audit log is stored.

A service turns on auditing by adding these classes to its database schema. Its management requests that change
something are then written to the audit log.
"""


class AuditLog:
    """Reads and writes one service's part of the audit log."""

    def __init__(self, keyspace: Keyspace, service: str, retention: timedelta) -> None:
        self.service = service
        self._entries = keyspace.table(AuditRow)
        self._hours = keyspace.table(AuditHour)
        self._retention = retention

    async def begin(self, account: str, entry: AuditLogEntry) -> AuditRow:
        """Record a request in an account's audit log before the request runs. Return the row to pass to `finish`."""
        hour = hour_of(entry.time)
        until = start_of_hour(hour + 1) + self._retention
        await self._hours.update(
            (account, hour), lambda existing: existing or AuditHour(account=account, hour=hour, keep_until=until)
        )
        row = AuditRow(account=account, hour=hour, id=entry.id, entry=entry, keep_until=entry.time + self._retention)
        return await self._entries.insert(row) or row

    async def finish(self, row: AuditRow, status: int, ids: dict[str, UUID] | None) -> None:
        """Complete an entry that `begin` stored, with the response's status and the ids of any created resources."""
        await self._entries.replace(row.changed(entry=row.entry.changed(status=status, ids=ids)))

    async def newest(self, account: str, query: AuditQuery) -> list[AuditLogEntry]:
        """Return up to `query.limit` of the account's entries that match the query, newest first."""
        entries: list[AuditLogEntry] = []
        for hour_row in reversed(await self._hours.list(account)):
            if len(entries) < query.limit and query.overlaps_hour(hour_row.hour):
                latest = deque[AuditLogEntry](maxlen=query.limit)
                async for row in self._entries.iterate(account, hour_row.hour):
                    if query.matches(row.entry):
                        latest.append(row.entry)
                entries += reversed(latest)
        return entries[: query.limit]
