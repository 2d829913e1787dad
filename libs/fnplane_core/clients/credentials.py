"""The bearer credentials that clients send, and the server clock by which an agent dates its tokens."""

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
    """Return a credential that always gives the same token."""

    async def same() -> str:
        return credential

    return same


class Grant(Wire):
    """A token or assertion, with its lifetime."""

    token: str = Field(repr=False)
    """The token to send as a bearer credential."""
    seconds: int
    """The token's lifetime in seconds."""


class Renewing:
    """A credential that renews its token halfway through the token's lifetime.

    While renewal fails, the old token is used until it expires. `clock` should give the wall time of the server that
    verifies the token.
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
        """Renew the token on its next use, because a server rejected it.

        The server's clock may have stepped past the token's expiry.
        """
        if token == self._token:
            self._renew_after = -math.inf

    def _age(self) -> float:
        """Return the token's age by the wall clock or the monotonic clock, whichever is greater.

        That way, a clock step in either direction does not delay renewal.
        """
        return max(self._clock() - self._obtained_at, time.monotonic() - self._obtained_at_monotonic)

    async def _renew(self) -> None:
        async with self._renewing:
            if self._age() >= self._renew_after:
                began = self._clock(), time.monotonic()
                grant = await self._obtain()
                self._token, (self._obtained_at, self._obtained_at_monotonic) = grant.token, began
                self._renew_after, self._lasts = grant.seconds / 2, grant.seconds - _TRAVEL_SECONDS
