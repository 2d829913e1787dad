"""Limits the rate and the concurrency of each account's management requests."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from weakref import WeakValueDictionary

from fnplane_contracts.errors import Overloaded

_BURST_SECONDS = 10
_MAX_DELAYED = 4
_LISTINGS_AT_ONCE = 2
_MIN_OWNERS_TO_SWEEP = 1000


class Throttle:
    """A token bucket and a count of the requests in progress, for each owner. An owner is usually an account.

    A bucket holds ten seconds' worth of requests. Once it is empty, a few requests wait for their tokens, and the rest
    are refused. So a script that sends one request at a time is slowed down, and never fails.
    """

    def __init__(self, rate: int, concurrency: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._rate = rate
        self._concurrency = concurrency
        self._clock = clock
        self._in_progress = Counter[str]()
        self._listings = WeakValueDictionary[str, asyncio.Semaphore]()
        self._full_at: dict[str, float] = {}
        """When each owner's bucket will be full again."""
        self._sweep_at_size = _MIN_OWNERS_TO_SWEEP

    @asynccontextmanager
    async def admitting(self, owner: str, *, takes_token: bool = True, lists: bool = False) -> AsyncIterator[None]:
        """Count a request as in progress for the `with` block, or raise `Overloaded`.

        A request that `lists` many rows holds them all in memory, so it waits while two others of its owner's do.
        """
        if self._in_progress[owner] >= self._concurrency:
            raise Overloaded(
                f"The account has {self._concurrency} management requests in progress "
                "(FNPLANE_MAX_MANAGEMENT_CONCURRENCY)."
            )
        delay = self._take_token(owner) if takes_token else 0
        self._in_progress[owner] += 1
        try:
            if delay > 0:
                await asyncio.sleep(delay)
            async with self._listing_slots(owner) if lists else nullcontext():
                yield
        finally:
            self._in_progress[owner] -= 1
            if not self._in_progress[owner]:
                del self._in_progress[owner]

    def _listing_slots(self, owner: str) -> asyncio.Semaphore:
        return self._listings.setdefault(owner, asyncio.Semaphore(_LISTINGS_AT_ONCE))

    def _take_token(self, owner: str) -> float:
        """Take a token from an owner's bucket, and return the seconds until it may be used."""
        now = self._clock()
        full_at = max(now, self._full_at.get(owner, now)) + 1 / self._rate
        delay = full_at - now - _BURST_SECONDS
        if delay * self._rate > _MAX_DELAYED:
            raise Overloaded(
                f"The account sends more than {self._rate} management requests a second (FNPLANE_MAX_MANAGEMENT_RATE).",
                retry_after=math.ceil(delay),
            )
        self._full_at[owner] = full_at
        if len(self._full_at) > self._sweep_at_size:
            self._full_at = {other: at for other, at in self._full_at.items() if at > now}
            self._sweep_at_size = _MIN_OWNERS_TO_SWEEP + 2 * len(self._full_at)
        return delay
