"""Limits the requests to `api` that one account's calls can cause.

The route cache cannot absorb them, because a caller can make up any number of function ids.
"""

import asyncio
import time
from collections import defaultdict
from uuid import UUID
from weakref import WeakValueDictionary

_MAX_CONCURRENT = 8
_MAX_REFUSED_PER_SECOND = 50


class LookupLimit:
    """Lets each account look up a few functions at once, and be refused by a few different ones each second."""

    def __init__(self) -> None:
        self._running: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._refused: defaultdict[str, set[UUID]] = defaultdict(set)
        self._since = 0.0

    def turn(self, account: str) -> asyncio.Semaphore:
        return self._running.setdefault(account, asyncio.Semaphore(_MAX_CONCURRENT))

    def is_spent(self, account: str) -> bool:
        if (now := time.monotonic()) - self._since > 1:
            self._refused, self._since = defaultdict(set), now
        return len(self._refused[account]) >= _MAX_REFUSED_PER_SECOND

    def count_refusal(self, account: str, function_id: UUID) -> None:
        self._refused[account].add(function_id)
