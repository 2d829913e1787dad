"""Running control loops and other background work, each with an owner."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

from fnplane_core.errors import Misconfigured, Unavailable

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_OUTAGE_RETRY_SECONDS = 2
_UNCHANGED_PER_SWEEP = 50


def backoff(failures: int, *, first: float, most: float) -> float:
    """The seconds to wait after that many failures in a row."""
    return min(most, first * 2.0 ** min(failures - 1, 30))


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A `TaskGroup` that raises a lone failure as it is, so that callers can catch it by its class."""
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
    """Run coroutines for as long as the block lasts. If one fails, so does the block."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
        yield
        await asyncio.sleep(0)  # A task that is cancelled before its first step would skip its own clean-up.
        for task in tasks:
            task.cancel()


async def repeat(name: str, work: Callable[[], Awaitable[object]], *, every: float) -> None:
    """Do `work` now and then every so many seconds, for ever. After a failure, try again within moments."""
    failures = 0
    while True:
        try:
            await work()
            failures = 0
        except Exception as error:
            failures += 1
            _report(name, error, failures)
        await asyncio.sleep(backoff(failures, first=0.1, most=_OUTAGE_RETRY_SECONDS) if failures else every)


async def persist(name: str, work: Callable[[], Awaitable[T]], *, unless: asyncio.Event | None = None) -> T | None:
    """Do `work`, again and again while what it needs is unavailable. Returns None once `unless` is set."""
    failures, unless = 0, unless or asyncio.Event()
    while not unless.is_set():
        try:
            return await work()
        except Unavailable as error:
            failures += 1
            _report(name, error, failures)
        with suppress(TimeoutError):
            async with asyncio.timeout(backoff(failures, first=0.1, most=_OUTAGE_RETRY_SECONDS)):
                await unless.wait()
    return None


class Rounds(Generic[K]):
    """Keeps a repair sweep from costing more the more there is that has not changed.

    Each key has a mark, such as a revision, that changes when the key may need work. A sweep visits every key with a
    new mark. For whatever marks miss, it also visits some of the others, in turn.
    """

    def __init__(self, unchanged_per_sweep: int) -> None:
        self._unchanged_per_sweep = unchanged_per_sweep
        self._visited: dict[K, object] = {}
        """The longest ago first."""

    def due(self, marks: Mapping[K, object]) -> list[K]:
        """Each stays due until it is `visited`."""
        unchanged = [(key, mark) for key, mark in self._visited.items() if key in marks and marks[key] == mark]
        self._visited = dict(unchanged[self._unchanged_per_sweep :])
        return [key for key in marks if key not in self._visited]

    def visited(self, key: K, mark: object) -> None:
        self._visited[key] = mark

    def doubt(self, key: K) -> None:
        self._visited.pop(key, None)


class Loop(Generic[K]):
    """Calls `reconcile` for a key when woken, and for all keys on a timer, so that a lost wake-up costs only time.

    `reconcile` rereads the state, decides and applies. It returns the seconds after which it wants to run again, or
    None. One key is never reconciled twice at once, and wake-ups during a pass cause one more. If `keys` gives a
    mapping, its values are marks, and the timer goes by `Rounds`.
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
        # Neither line holds a key twice, which bounds them. Woken keys go before those of the timer's sweep.
        self._woken: dict[K, None] = {}
        self._swept: dict[K, None] = {}
        self._rounds: Rounds[K] = Rounds(_UNCHANGED_PER_SWEEP)
        self._running: set[K] = set()
        self._again: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}
        self._work_waits = asyncio.Event()

    def wake(self, key: K) -> None:
        if key in self._running:
            self._again.add(key)
        else:
            self._swept.pop(key, None)
            self._woken[key] = None
            self._work_waits.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(repeat(self._name, self._sweep, every=self._every))
                for _ in range(self._workers):
                    group.create_task(self._work())
        finally:
            for timer in self._timers.values():
                timer.cancel()

    async def _sweep(self) -> None:
        keys = await self._keys()
        if isinstance(marks := keys, Mapping):
            # A pass that is under way may have begun before the change, so its key stays due.
            keys = [key for key in self._rounds.due(marks) if key not in self._running]
            for key in keys:
                self._rounds.visited(key, marks[key])
        for key in keys:
            if key not in self._running and key not in self._woken:
                self._swept[key] = None
        self._work_waits.set()

    async def _work(self) -> None:
        while True:
            if line := self._woken or self._swept:
                key = next(iter(line))
                del line[key]
                await self._pass(key)
                await asyncio.sleep(0)
            else:
                self._work_waits.clear()
                await self._work_waits.wait()

    async def _pass(self, key: K) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        self._running.add(key)
        try:
            delay = await self._reconcile(key)
            self._failures.pop(key, None)
        except Exception as error:
            failures = self._failures[key] = self._failures.get(key, 0) + 1
            _report(self._name, error, failures, key=str(key))
            delay = backoff(
                failures, first=0.1, most=_OUTAGE_RETRY_SECONDS if isinstance(error, Unavailable) else self._every
            )
        self._running.remove(key)
        if key in self._again:
            self._again.remove(key)
            self.wake(key)
        elif delay is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.wake, key)


def _report(name: str, error: Exception, failures: int, **context: str) -> None:
    if not isinstance(error, Unavailable | Misconfigured):
        log.error("%s failed", name, exc_info=error, extra=context)
    elif failures.bit_count() == 1:  # An outage is reported ever more rarely.
        log.warning("%s is waiting: %s", name, error, extra=context)
