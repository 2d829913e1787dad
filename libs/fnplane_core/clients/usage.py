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
        path, params = PATH.format(account=account), period.model_dump(mode="json", exclude_none=True)
        return (await self._ask(Lines, "GET", path, params=params, deadline=_DEADLINE_SECONDS)).lines
