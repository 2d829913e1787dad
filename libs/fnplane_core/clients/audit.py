"""The clients that `api` uses to collect an account's audit log and usage from each of the other services."""

from typing import Self

from fnplane_core.audit import Entry, Window
from fnplane_core.clients.base import Client
from fnplane_core.wire import Wire

PATH = "/internal/v1/audit/{account}"


class Entries(Wire):
    """One page of an audit log."""

    entries: list[Entry]
    """The entries, newest first."""
    cursor: str | None = None
    """The cursor of the next page. Absent on the last page."""


class AuditClient(Client):
    """Reads another service's part of the audit log."""

    def of(self, service: str) -> Self:
        """Point this client at a service, and return it."""
        self.service = service
        return self

    async def newest(self, account: str, window: Window) -> list[Entry]:
        params = window.model_dump(mode="json", exclude_none=True)
        return (await self._ask(Entries, "GET", PATH.format(account=account), params=params)).entries
