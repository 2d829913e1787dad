"""What a client sends as its bearer."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from pydantic import Field

from fnplane_core.errors import Unavailable
from fnplane_core.wire import Wire

Credential = Callable[[], Awaitable[str]]

_RETRY_SECONDS = 30
_TRAVEL_SECONDS = 5


def fixed(credential: str) -> Credential:
    async def same() -> str:
        return credential

    return same


class Grant(Wire):
    token: str = Field(repr=False)
    seconds: int


class Renewing:
    """A token that is renewed at half-life. While renewing fails, the old one is used for as long as it lasts.

    `clock` stands for the wall clock of whoever verifies the token.
    """

    def __init__(self, obtain: Callable[[], Awaitable[Grant]], clock: Callable[[], float] = time.time) -> None:
        self._obtain = obtain
        self._clock = clock
        self._token = ""
        self._obtained_at = self._obtained_at_monotonic = 0.0
        self._renew_after = self._lasts = -math.inf
        self._renewing = asyncio.Lock()

    async def __call__(self) -> str:
        usable = self._age() < self._lasts
        if self._age() >= self._renew_after and not (usable and self._renewing.locked()):
            try:
                await self._renew()
            except Unavailable:
                if not usable:
                    raise
                self._renew_after = min(self._age() + _RETRY_SECONDS, self._lasts)
        return self._token

    def refused(self, token: str) -> None:
        """Renew on the next use, as a server has refused the token. Its clock may have stepped past the expiry."""
        if token == self._token:
            self._renew_after = -math.inf

    def _age(self) -> float:
        """The token's age by whichever clock makes it older, so that a step in either direction delays no renewal."""
        return max(self._clock() - self._obtained_at, time.monotonic() - self._obtained_at_monotonic)

    async def _renew(self) -> None:
        async with self._renewing:
            if self._age() >= self._renew_after:
                began = self._clock(), time.monotonic()
                grant = await self._obtain()
                self._token, (self._obtained_at, self._obtained_at_monotonic) = grant.token, began
                self._renew_after, self._lasts = grant.seconds / 2, grant.seconds - _TRAVEL_SECONDS
