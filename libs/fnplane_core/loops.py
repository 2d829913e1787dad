"""Runs background work, such as reconcile loops and retries.

Every asyncio task that this module starts belongs to a `with` block or a coroutine, and is cancelled when that ends.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

from fnplane_contracts.errors import Misconfigured, Unavailable

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_OUTAGE_RETRY_SECONDS = 2
_UNCHANGED_PER_RESYNC = 50
_COALESCE_SECONDS = 0.05


def backoff(failures: int, *, first: float, maximum: float) -> float:
    """Return the seconds to wait after consecutive failures: `first`, doubling each time up to `maximum`."""
    return min(maximum, first * 2.0 ** min(failures - 1, 30))


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Open an `asyncio.TaskGroup` that raises a lone exception as itself, not inside an `ExceptionGroup`.

    Callers can then catch the exception with an ordinary `except`.
    """
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        if len(failures.exceptions) > 1:
            raise
        (failure,) = failures.exceptions
        raise failure from failure.__cause__


@asynccontextmanager
async def background(*work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run coroutines in the background until the block exits. If one of them fails, the block fails too."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
        yield
        await asyncio.sleep(0)  # A task that is cancelled before its first step would skip its own clean-up.
        for task in tasks:
            task.cancel()


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], *, at_once: int) -> None:
    """Run `work` on each item, `at_once` of them at a time. The first error cancels the rest, and is raised."""
    remaining = deque(items)

    async def run_worker() -> None:
        while remaining:
            await work(remaining.popleft())

    if len(remaining) <= 1:
        return await run_worker()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(at_once, len(remaining))):
                group.create_task(run_worker())
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def repeat(name: str, work: Callable[[], Awaitable[object]], *, every: float) -> None:
    """Run `work` immediately, and again `every` seconds after each run ends, until cancelled.

    A failure is logged, and `work` then runs again after a short backoff instead.
    """
    failures = 0
    while True:
        try:
            await work()
            failures = 0
        except Exception as error:
            failures += 1
            _log_failure(name, error, failures)
        await asyncio.sleep(backoff(failures, first=0.1, maximum=_OUTAGE_RETRY_SECONDS) if failures else every)


async def retry_while_unavailable(
    name: str, work: Callable[[], Awaitable[T]], *, unless: asyncio.Event | None = None
) -> T | None:
    """Return the result of `work`, retrying while it raises `Unavailable`.

    If the event `unless` is set, stop retrying and return None.
    """
    failures, unless = 0, unless or asyncio.Event()
    while not unless.is_set():
        try:
            return await work()
        except Unavailable as error:
            failures += 1
            _log_failure(name, error, failures)
        with suppress(TimeoutError):
            async with asyncio.timeout(backoff(failures, first=0.1, maximum=_OUTAGE_RETRY_SECONDS)):
                await unless.wait()
    return None


class ResyncTracker(Generic[K]):
    """Chooses which keys a background loop visits in a resync, its periodic pass that looks for missed work.

    A key identifies one thing that the loop manages, such as a deployment. Each key has a fingerprint, which is a value
    that changes when the key may need work. A resync visits every key whose fingerprint has changed. It also visits a
    few unchanged keys, in rotation, in case a change did not show in a fingerprint. Only a fixed number of unchanged
    keys is visited, so a resync stays cheap however many there are.
    """

    def __init__(self, unchanged_per_sweep: int) -> None:
        self._unchanged_per_sweep = unchanged_per_sweep
        self._visited: dict[K, object] = {}
        """For each key, the fingerprint that it had when the background loop last checked it for work.

        A fingerprint is a value that changes when the key may need work. The key that was checked longest ago comes
        first.
        """

    def due(self, fingerprints: Mapping[K, object]) -> list[K]:
        """Return the keys of the items, such as deployments, that a background loop should check for work now.

        `fingerprints` maps each key to a value that changes when the item may need work. The result has every key whose
        value has changed since the loop last checked it, and a few unchanged keys as a safeguard. A key keeps being
        returned until the loop calls `mark_visited` to say that it has checked the item.
        """
        unchanged = [
            (key, fingerprint)
            for key, fingerprint in self._visited.items()
            if key in fingerprints and fingerprints[key] == fingerprint
        ]
        self._visited = dict(unchanged[self._unchanged_per_sweep :])
        return [key for key in fingerprints if key not in self._visited]

    def mark_visited(self, key: K, fingerprint: object) -> None:
        self._visited[key] = fingerprint

    def mark_due(self, key: K) -> None:
        """Make the background loop check this key in its next periodic pass, even if the key appears unchanged."""
        self._visited.pop(key, None)


class Reconciler(Generic[K]):
    """A work queue that calls `reconcile(key)` when `wake(key)` is called, and for all keys on a timer.

    A key identifies one thing to keep up to date, such as a deployment. `reconcile` must reread that thing's state and
    make whatever changes are needed. It returns the seconds after which it should run again, or None. Because of the
    timer, a missed `wake` only causes a delay.

    A key is never reconciled twice at once. If it is woken while it is being reconciled, it is reconciled once more
    afterwards.

    `keys` is a function that lists all keys for the timer. It may instead return a mapping from each key to a
    fingerprint, a value that changes when the key may need work. The timer then visits only the keys whose fingerprints
    changed, and a few others in rotation.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[float | None]],
        keys: Callable[[], Awaitable[Iterable[K]]],
        *,
        every: float,
        workers: int = 8,
    ) -> None:
        self._name = name
        self._reconcile = reconcile
        self._keys = keys
        self._every = every
        self._workers = workers
        # Neither queue holds a key twice, which bounds its size. Woken keys go before those from the timer.
        self._woken_queue: dict[K, None] = {}
        self._resync_queue: dict[K, None] = {}
        self._resync: ResyncTracker[K] = ResyncTracker(_UNCHANGED_PER_RESYNC)
        self._running: set[K] = set()
        self._woken_while_running: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._delayed_wakes: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}
        self._has_work = asyncio.Event()

    def wake(self, key: K) -> None:
        """Queue the object that `key` identifies, to be reconciled as soon as possible."""
        if key in self._running:
            self._woken_while_running.add(key)
        else:
            self._resync_queue.pop(key, None)
            self._woken_queue[key] = None
            self._has_work.set()

    def wake_soon(self, key: K) -> None:
        """Call `wake` after a short delay, unless a pass for the key starts before then.

        Use it for changes that come in quick succession, such as the steps of an instance's start. One pass then covers
        several of them, and does not compete with the work that causes them.
        """
        if key not in self._delayed_wakes:
            self._delayed_wakes[key] = asyncio.get_running_loop().call_later(_COALESCE_SECONDS, self.wake, key)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(repeat(self._name, self._queue_resync, every=self._every))
                for _ in range(self._workers):
                    group.create_task(self._run_worker())
        finally:
            for timer in (*self._timers.values(), *self._delayed_wakes.values()):
                timer.cancel()

    async def _queue_resync(self) -> None:
        keys = await self._keys()
        if isinstance(fingerprints := keys, Mapping):
            # A running reconcile pass may have started before the change, so its key stays due.
            keys = [key for key in self._resync.due(fingerprints) if key not in self._running]
            for key in keys:
                self._resync.mark_visited(key, fingerprints[key])
        for key in keys:
            if key not in self._running and key not in self._woken_queue:
                self._resync_queue[key] = None
        self._has_work.set()

    async def _run_worker(self) -> None:
        while True:
            if queue := self._woken_queue or self._resync_queue:
                key = next(iter(queue))
                del queue[key]
                await self._run_pass(key)
                await asyncio.sleep(0)
            else:
                self._has_work.clear()
                await self._has_work.wait()

    async def _run_pass(self, key: K) -> None:
        for timers in (self._timers, self._delayed_wakes):
            if timer := timers.pop(key, None):
                timer.cancel()
        self._running.add(key)
        try:
            delay = await self._reconcile(key)
            self._failures.pop(key, None)
        except Exception as error:
            failures = self._failures[key] = self._failures.get(key, 0) + 1
            _log_failure(self._name, error, failures, key=str(key))
            delay = backoff(
                failures, first=0.1, maximum=_OUTAGE_RETRY_SECONDS if isinstance(error, Unavailable) else self._every
            )
        self._running.remove(key)
        if key in self._woken_while_running:
            self._woken_while_running.remove(key)
            self.wake(key)
        elif delay is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.wake, key)


def _log_failure(name: str, error: Exception, failures: int, **context: str) -> None:
    if not isinstance(error, Unavailable | Misconfigured):
        log.error("%s failed", name, exc_info=error, extra=context)
    elif failures.bit_count() == 1:  # Log an outage at exponentially growing intervals.
        log.warning("%s is waiting: %s", name, error, extra=context)
