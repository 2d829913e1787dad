"""Limits the requests to `api` that one account's calls can cause.

The route cache cannot absorb them, because a caller can make up any number of function ids.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from fnplane_contracts.errors import DomainError

_MAX_CONCURRENT = 8
_MAX_REFUSALS_PER_SECOND = 50


class LookupLimit:
    """Lets each account have a few lookups running, and a few each second that end in a refusal."""

    def __init__(self) -> None:
        self._running: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._refusals: Counter[str] = Counter()
        self._since = 0.0

    @asynccontextmanager
    async def turn(self, account: str) -> AsyncIterator[bool]:
        """Wait for the account's turn, and yield whether it may look a function up. An error counts as a refusal."""
        async with self._running.setdefault(account, asyncio.Semaphore(_MAX_CONCURRENT)):
            if (now := time.monotonic()) - self._since > 1:
                self._refusals, self._since = Counter(), now
            try:
                yield self._refusals[account] < _MAX_REFUSALS_PER_SECOND
            except DomainError:
                self._refusals[account] += 1
                raise
