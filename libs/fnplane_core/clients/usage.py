"""The clients that `api` uses to collect an account's audit log and usage from each of the other services."""

from typing import Self

from fnplane_core.clients.base import Client
from fnplane_core.usage import Line, Period
from fnplane_core.wire import Wire

PATH = "/internal/v1/usage/{account}"
_DEADLINE_SECONDS = 60


class Lines(Wire):
    """One service's part of an account's usage."""

    lines: list[Line]
    """One line for each version and, if requested, each hour."""


class UsageClient(Client):
    """Reads another service's part of an account's usage."""

    def of(self, service: str) -> Self:
        """Point this client at a service, and return it."""
        self.service = service
        return self

    async def lines(self, account: str, period: Period) -> list[Line]:
        path, params = PATH.format(account=account), period.model_dump(mode="json", exclude_none=True)
        return (await self._ask(Lines, "GET", path, params=params, deadline=_DEADLINE_SECONDS)).lines
