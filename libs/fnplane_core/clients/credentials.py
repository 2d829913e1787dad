"""What a client sends as its bearer."""

import asyncio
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
    """A token that is renewed at half-life. While renewing fails, the old one is used for as long as it lasts."""

    def __init__(self, obtain: Callable[[], Awaitable[Grant]]) -> None:
        self._obtain = obtain
        self._token = ""
        self._renew_at = self._expires_at = 0.0
        self._renewing = asyncio.Lock()

    async def __call__(self) -> str:
        usable = time.time() < self._expires_at
        if time.time() >= self._renew_at and not (usable and self._renewing.locked()):
            try:
                await self._renew()
            except Unavailable:
                if not usable:
                    raise
                self._renew_at = min(time.time() + _RETRY_SECONDS, self._expires_at)
        return self._token

    async def _renew(self) -> None:
        async with self._renewing:
            now = time.time()
            if now >= self._renew_at:
                grant = await self._obtain()
                self._token = grant.token
                self._renew_at, self._expires_at = now + grant.seconds / 2, now + grant.seconds - _TRAVEL_SECONDS
