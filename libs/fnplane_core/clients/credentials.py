"""The bearer credentials that service clients send, and a clock that follows the control plane's time.

An agent on a host without Kubernetes signs its own tokens, and the control plane checks their expiry. So that agent
uses the control plane's time, and not its own, to set the tokens' issue and expiry times.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx2 as httpx

from fnplane_contracts.assertions import TokenGrant
from fnplane_contracts.errors import Unavailable

Credential = Callable[[], Awaitable[str]]
"""A function that returns the bearer token for the next request."""

_RETRY_SECONDS = 30
_EXPIRY_MARGIN_SECONDS = 5


def fixed_credential(token: str) -> Credential:
    """Return an async function that always returns `token`, for use as a client's source of bearer tokens."""

    async def get_token() -> str:
        return token

    return get_token


class RenewingCredential:
    """A credential that renews its token by calling the callback `obtain`.

    The token is renewed on its first use after half of its lifetime has passed. If `obtain` raises `Unavailable`, the
    old token stays in use until shortly before it expires. `clock` should give the wall time of the server that
    verifies the token.
    """

    def __init__(self, obtain: Callable[[], Awaitable[TokenGrant]], clock: Callable[[], float] = time.time) -> None:
        self._obtain = obtain
        self._clock = clock
        self._token = ""
        self._obtained_at = self._obtained_at_monotonic = 0.0
        self._renew_after = self._usable_for = -math.inf
        self._renewing = asyncio.Lock()

    async def __call__(self) -> str:
        usable = self._age() < self._usable_for
        if self._age() >= self._renew_after and not (usable and self._renewing.locked()):
            try:
                await self._renew()
            except Unavailable:
                if not usable:
                    raise
                self._renew_after = min(self._age() + _RETRY_SECONDS, self._usable_for)
        return self._token

    def mark_rejected(self, token: str) -> None:
        """Record that a server rejected this token, so that the next request obtains a new one.

        A token can be rejected before its renewal is due, if the server's clock has jumped past the token's expiry.
        """
        if token == self._token:
            self._renew_after = -math.inf

    def _age(self) -> float:
        """Return the token's age in seconds, which decides when the token is renewed.

        The age is measured on both the wall clock and the monotonic clock, and the larger value is returned. After a
        forward jump of the wall clock, the token expires early, and the wall clock gives the larger age. After a
        backward jump, the monotonic clock gives the larger age, so the renewal is not delayed.
        """
        return max(self._clock() - self._obtained_at, time.monotonic() - self._obtained_at_monotonic)

    async def _renew(self) -> None:
        async with self._renewing:
            if self._age() >= self._renew_after:
                started_at = self._clock(), time.monotonic()
                grant = await self._obtain()
                self._token, (self._obtained_at, self._obtained_at_monotonic) = grant.token, started_at
                self._renew_after, self._usable_for = grant.seconds / 2, grant.seconds - _EXPIRY_MARGIN_SECONDS


class ServerClock:
    """Tracks a server's time from the `Date` headers of its responses.

    The control plane checks a token's expiry by its own clock, which may differ from an agent's. So an agent that signs
    a token takes the token's issue and expiry times from this class.
    """

    def __init__(self) -> None:
        self._offset: float | None = None

    def now(self) -> float:
        """Return the server's time in Unix seconds, or this machine's time until a response has arrived."""
        return time.time() if self._offset is None else time.monotonic() + self._offset

    async def observe(self, response: httpx.Response) -> None:
        """Set the clock from a response's `Date` header. Register this as an httpx response hook."""
        with suppress(IndexError, ValueError):
            self._offset = parsedate_to_datetime(response.headers.get_list("date")[0]).timestamp() - time.monotonic()
