"""The entries of the audit log, and the queries that select them."""

from datetime import datetime
from typing import Self
from uuid import UUID

from pydantic import AwareDatetime, Field

from fnplane_contracts.base import ApiModel, ExtensibleModel
from fnplane_contracts.usage import HOUR, hour_of

AUDIT_PATH = "/internal/v1/audit/{account}"


class AuditLogEntry(ExtensibleModel):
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
    """The account of the user who made the request.

    `ncaId` is the account that the request acted on. The two differ if an admin acted for another account.
    """
    via: str = ""
    """How the caller authenticated: the issuer of its token, or the last characters of its API key."""
    service: str
    """The service that handled the request."""
    operation: str
    """The name of the API operation that was requested, such as `delete_version`."""
    method: str
    """The HTTP method."""
    path: str
    """The URL path as it was sent."""
    status: int | None = None
    """The response's HTTP status.

    It is absent while the request is running. It stays absent if the service crashed, or could not reach its database
    to record the status.
    """
    ids: dict[str, UUID] | None = None
    """The ids in the response to a POST, which identify what it created."""


class AuditQuery(ApiModel):
    """A query for the newest audit entries that pass all of its filters."""

    start: AwareDatetime | None = Field(None, alias="from")
    """Return only entries at or after this time."""
    end: AwareDatetime | None = Field(None, alias="to")
    """Return only entries before this time."""
    cursor: str | None = Field(None, pattern=r"^[0-9]{19}-[0-9a-f]{8}$")
    """The id of the last entry of the previous page."""
    limit: int = Field(100, ge=1, le=1000)
    """The maximum number of entries to return."""

    def narrowed_to(self, start: datetime | None, end: datetime | None) -> Self:
        """Return a copy whose time range is the intersection of this query's range with the given one."""
        return self.changed(
            start=max(filter(None, (self.start, start)), default=None),
            end=min(filter(None, (self.end, end)), default=None),
        )

    def matches(self, entry: AuditLogEntry) -> bool:
        return (
            (self.start is None or self.start <= entry.time)
            and (self.end is None or entry.time < self.end)
            and (self.cursor is None or entry.id < self.cursor)
        )

    def overlaps_hour(self, hour: int) -> bool:
        """Return whether any entry written during `hour` could match this query. `hour` is in hours since 1970."""
        return (
            (self.start is None or hour_of(self.start) <= hour)
            and (self.end is None or hour <= hour_of(self.end))
            and (self.cursor is None or hour * HOUR.seconds * 10**9 <= int(self.cursor.partition("-")[0]))
        )


class AuditPage(ApiModel):
    """One page of an audit log."""

    entries: list[AuditLogEntry]
    """The entries, newest first."""
    cursor: str | None = None
    """The cursor of the next page, which may turn out to be empty.

    Absent if this page has fewer than `limit` entries.
    """
