"""How `api` collects the other services' parts of the audit record."""

from typing import Self

from fnplane_core.audit import Entry, Window
from fnplane_core.clients.base import Client
from fnplane_core.wire import Wire

PATH = "/internal/v1/audit/{account}"


class Entries(Wire):
    entries: list[Entry]
    cursor: str | None = None


class AuditClient(Client):
    def of(self, service: str) -> Self:
        self.service = service
        return self

    async def newest(self, account: str, window: Window) -> list[Entry]:
        params = window.model_dump(mode="json", exclude_none=True)
        return (await self._ask(Entries, "GET", PATH.format(account=account), params=params)).entries
