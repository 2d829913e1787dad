"""Remembers refused credentials briefly, and limits the lookups that made-up API keys can cause."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

from fnplane_contracts.errors import DomainError, Forbidden, Overloaded, Unauthenticated
from fnplane_core.identity.tokens import UnknownSigner

V = TypeVar("V")

REFUSE_FOR = 5.0
"""How many seconds a refusal is repeated without checking the credential again."""
_MAX_REFUSALS = 10_000
_MAX_KNOWN_KEYS = 100_000
_LOOKUPS_AT_ONCE = 8
_PAUSE_SECONDS = 0.05
_MAX_WAITING = 1000


class RefusalCache:
    """A bounded cache of refusals. It is apart from the cache of valid credentials, so it never evicts one of those."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._refusals: OrderedDict[Hashable, tuple[float, type[DomainError], str]] = OrderedDict()
        self._invalidations = 0

    async def check(self, key: Hashable, verify: Callable[[], Awaitable[V]]) -> V:
        """Return the result of `verify`, or raise its recent refusal again without calling it."""
        started_at, invalidations = self._clock(), self._invalidations
        if (refusal := self._refusals.get(key)) and started_at < refusal[0]:
            raise refusal[1](refusal[2])
        try:
            return await verify()
        except UnknownSigner:
            raise  # The issuer may be about to publish the key, and refusing such a token needs no lookup.
        except (Forbidden, Unauthenticated) as error:
            if invalidations == self._invalidations:  # Otherwise the refusal may already be outdated.
                self._refusals[key] = (self._clock() + REFUSE_FOR, type(error), str(error))
                self._refusals.move_to_end(key)
                if len(self._refusals) > _MAX_REFUSALS:
                    self._refusals.popitem(last=False)
            raise

    def invalidate(self, *keys: Hashable) -> None:
        self._invalidations += 1
        for key in keys:
            self._refusals.pop(key, None)

    def clear(self) -> None:
        self._invalidations += 1
        self._refusals.clear()


class KeyLookupLimiter:
    """Limits the lookups of API keys that may not exist.

    A few run at once, and one that finds no key keeps its slot for a moment longer. So made-up keys cause at most 160
    lookups a second, while real keys are looked up as fast as `apikeys` responds. A key that is known to exist does not
    wait for a slot.
    """

    def __init__(self) -> None:
        self._known: OrderedDict[str, None] = OrderedDict()
        self._slots = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._waiting = 0

    def mark_known(self, digest: str) -> None:
        self._known[digest] = None
        self._known.move_to_end(digest)
        if len(self._known) > _MAX_KNOWN_KEYS:
            self._known.popitem(last=False)

    async def look_up(self, digest: str, fetch: Callable[[], Awaitable[V | None]]) -> V | None:
        """Return the result of `fetch`, which is None for a refused key. Raise `Overloaded` if too many are waiting."""
        if digest in self._known:
            return await fetch()
        if self._waiting >= _MAX_WAITING:
            raise Overloaded("Too many unknown API keys are being checked. Try again.")
        self._waiting += 1
        try:
            await self._slots.acquire()
        finally:
            self._waiting -= 1
        try:
            found = await fetch()
        except BaseException:
            self._slots.release()
            raise
        if found is None:
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._slots.release)
        else:
            self._slots.release()
            self.mark_known(digest)
        return found
