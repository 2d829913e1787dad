"""Caches responses from other services, so that most calls need no request to them."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from fnplane_contracts.errors import DomainError, Unavailable

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

REFRESH_AFTER = 20.0
"""Reading a cached value that is at least this many seconds old starts a refresh in the background."""
TRUST_FOR = 30.0
"""Once a cached value is this many seconds old, a reader waits for a fresh one.

If the service that supplies the value is down, or takes more than a second to respond, the reader still gets the old
value, until that value is `OUTAGE_GRACE` seconds old.
"""
OUTAGE_GRACE = 3600.0
"""The maximum age, in seconds, of a cached value that is served while the service that supplies it is down."""
_RETRY_AFTER = 1.0
_FETCH_WAIT_SECONDS = 1.0


@dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    fetched_at: float
    refresh_at: float
    source_down: bool = False


@dataclass(slots=True)
class Epoch:
    """A number that rises whenever a value in one of several caches is changed or evicted.

    Whatever is derived from those caches stays valid for as long as the number stays the same.
    """

    number: int = 0


class Cache(Generic[K, V]):
    """A cache that refreshes values in the background, and serves stale ones during an outage.

    Values are fetched from a source, usually another service. While the source responds within a second, a returned
    value is never older than `TRUST_FOR` seconds. If a fetch takes longer, or raises `Unavailable`, the source is taken
    to be down, and the cached value is served until it is `OUTAGE_GRACE` seconds old. If a fetch raises any other
    error, the cached value is evicted.
    """

    def __init__(
        self, *, size: int = 100_000, clock: Callable[[], float] = time.monotonic, epoch: Epoch | None = None
    ) -> None:
        self._epoch = epoch or Epoch()
        self._size = size
        self._clock = clock
        self._entries: OrderedDict[K, _Entry[V]] = OrderedDict()
        self._fetches: dict[K, asyncio.Task[V]] = {}
        self._tasks: set[asyncio.Task[V]] = set()

    async def get(self, key: K, fetch: Callable[[], Awaitable[V]]) -> V:
        """Return the key's cached value, or call `fetch` if there is none or it is too old.

        A value that is only due for a refresh is returned at once, while `fetch` runs in the background. Concurrent
        callers share one fetch.
        """
        entry = self._entries.get(key)
        now = self._clock()
        if entry and now < entry.refresh_at:
            return entry.value
        task = self._fetches.get(key) or self._start_fetch(key, fetch)
        if entry and (age := now - entry.fetched_at) < OUTAGE_GRACE:
            if age < TRUST_FOR or (entry.source_down and now - entry.refresh_at < TRUST_FOR):
                return entry.value
            await asyncio.wait([task], timeout=_FETCH_WAIT_SECONDS)
            has_fetched = task.done() and not task.cancelled() and not task.exception()
            if self._entries.get(key) is entry and not has_fetched:
                entry.source_down, entry.refresh_at = True, self._clock() + _RETRY_AFTER
                return entry.value
        return await asyncio.shield(task)

    async def get_latest(self, key: K, fetch: Callable[[], Awaitable[V]]) -> V:
        """Fetch and return a fresh value, without reusing a fetch that began before this call.

        If the service that supplies the value is down, or takes more than a second, fall back to `get`. That returns
        the cached value if there is one, and otherwise waits for a fetch, which may raise.
        """
        entry = self._entries.get(key)
        if not (entry and entry.source_down):
            with suppress(TimeoutError, Unavailable):
                async with asyncio.timeout(_FETCH_WAIT_SECONDS):
                    if earlier := self._fetches.get(key):
                        await asyncio.wait([earlier])
                    return await self.refresh(key, fetch)
        return await self.get(key, fetch)

    async def refresh(self, key: K, fetch: Callable[[], Awaitable[V]]) -> V:
        """Fetch and return the key's value now. If a fetch for the key is already running, wait for that one.

        Other readers keep getting the cached value until the fetch completes.
        """
        return await asyncio.shield(self._fetches.get(key) or self._start_fetch(key, fetch))

    def __contains__(self, key: K) -> bool:
        """Return whether the key has a cached value, however old, or is being fetched."""
        return key in self._entries or key in self._fetches

    def is_fetching(self, key: K) -> bool:
        return key in self._fetches

    def invalidate(self, key: K) -> None:
        """Evict a value. A running fetch may have read the old value, so its result will not be cached."""
        self._epoch.number += 1
        self._entries.pop(key, None)
        self._fetches.pop(key, None)

    def expire(self, key: K) -> None:
        """Make readers wait for a fresh value, but keep the old one to serve if the source turns out to be down."""
        self._epoch.number += 1
        self._fetches.pop(key, None)
        if entry := self._entries.get(key):
            entry.fetched_at = entry.refresh_at = min(entry.fetched_at, self._clock() - TRUST_FOR - _RETRY_AFTER)
            entry.source_down = False

    def reload(self, key: K, fetch: Callable[[], Awaitable[V]]) -> None:
        """Do as `expire` does, and start to fetch the new value now if an old one is cached.

        The old value can then be served only if the source goes down within moments of changing it.
        """
        self.expire(key)
        if key in self._entries:
            self._start_fetch(key, fetch)

    def invalidate_where(self, is_outdated: Callable[[V], bool]) -> None:
        """Evict every value for which `is_outdated` returns True.

        A fetch that is already running might return an outdated value too, so no running fetch will have its result
        cached.
        """
        self._epoch.number += 1
        for key in [key for key, entry in self._entries.items() if is_outdated(entry.value)]:
            del self._entries[key]
        self._fetches.clear()

    def clear(self) -> None:
        self._epoch.number += 1
        self._entries.clear()
        self._fetches.clear()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start_fetch(self, key: K, fetch: Callable[[], Awaitable[V]]) -> asyncio.Task[V]:
        task = self._fetches[key] = asyncio.create_task(self._fetch(key, fetch))
        self._tasks.add(task)
        task.add_done_callback(self._on_fetch_done)
        return task

    async def _fetch(self, key: K, fetch: Callable[[], Awaitable[V]]) -> V:
        started_at = self._clock()
        try:
            value = await fetch()
        except Exception as error:
            if self._end_fetch(key) and (entry := self._entries.get(key)):
                if isinstance(error, Unavailable) and started_at - entry.fetched_at < OUTAGE_GRACE:
                    entry.source_down, entry.refresh_at = True, self._clock() + _RETRY_AFTER
                else:
                    self.invalidate(key)
            raise
        if self._end_fetch(key):
            if (entry := self._entries.get(key)) and entry.value != value:
                self._epoch.number += 1
            self._entries[key] = _Entry(value, started_at, started_at + REFRESH_AFTER)
            self._entries.move_to_end(key)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return value

    def _end_fetch(self, key: K) -> bool:
        """Record that the current asyncio task has finished fetching `key`. Return whether to cache the result.

        Return False if `key` was invalidated while the fetch ran, because the result could then be outdated.
        """
        is_current = self._fetches.get(key) is asyncio.current_task()
        if is_current:
            del self._fetches[key]
        return is_current

    def _on_fetch_done(self, task: asyncio.Task[V]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, DomainError):
            log.error("A cache could not be filled", exc_info=error)
