"""How `api` collects the other services' parts of an account's usage."""

from typing import Self

from fnplane_core.clients.base import Client
from fnplane_core.usage import Line, Period
from fnplane_core.wire import Wire

PATH = "/internal/v1/usage/{account}"
_DEADLINE_SECONDS = 60


class Lines(Wire):
    lines: list[Line]


class UsageClient(Client):
    def of(self, service: str) -> Self:
        self.service = service
        return self

    async def lines(self, account: str, period: Period) -> list[Line]:
        path = PATH.format(account=account)
        return (await self._ask(Lines, "GET", path, params=period.model_dump(), deadline=_DEADLINE_SECONDS)).lines
