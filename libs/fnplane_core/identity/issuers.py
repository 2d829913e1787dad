"""Verifies tokens against the published keys of a trusted issuer."""

import math
import time
from collections.abc import Awaitable, Callable

from joserfc.jwk import KeySet

from fnplane_contracts.errors import Unavailable
from fnplane_core.cache import Cache
from fnplane_core.identity import tokens

_REFETCH_SECONDS = 5


class TokenIssuer:
    """A trusted token issuer. It fetches and caches the issuer's keys, and verifies tokens with them."""

    _failure_backoff_seconds = 0
    """The seconds to wait before fetching the issuer's public keys again, after a fetch has failed.

    During that time, an attempt to fetch them fails at once, without sending a request.
    """

    def __init__(self, name: str, audience: str, fetch_keys: Callable[[], Awaitable[KeySet]]) -> None:
        self.name = name
        self._audience = audience
        self._key_source = fetch_keys
        self._last_failure: tuple[float, str] = (-math.inf, "")
        self._cache: Cache[None, KeySet] = Cache()
        self._refetched_at = -math.inf

    async def verify(self, token: str) -> tokens.Claims:
        """Verify a token, and return its claims.

        Raise `Unauthenticated` if the token is invalid or has expired, and `Unavailable` if the issuer's keys are
        needed and cannot be fetched.
        """
        key_id = tokens.UnverifiedToken.of(token).key_id
        keys = await self._cache.get(None, self._fetch_keys)
        # An unknown key id may be a newly rotated key. Anyone can send one, so refetches are rate limited.
        if key_id and all(key.kid != key_id for key in keys):
            if due := time.monotonic() - self._refetched_at > _REFETCH_SECONDS:
                self._refetched_at = time.monotonic()
            if due or self._cache.is_fetching(None):
                keys = await self._cache.refresh(None, self._fetch_keys)
        return tokens.verify(token, keys, issuer=self.name, audience=self._audience)

    async def _fetch_keys(self) -> KeySet:
        failed_at, reason = self._last_failure
        if time.monotonic() - failed_at < self._failure_backoff_seconds:
            raise Unavailable(reason)
        try:
            return await self._key_source()
        except Unavailable as error:
            self._last_failure = time.monotonic(), str(error)
            raise

    async def close(self) -> None:
        await self._cache.close()
