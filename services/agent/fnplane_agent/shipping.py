"""Sends an instance's log to the control plane, which keeps it after the instance has ended.

A short burst of output is sent in full. If a function keeps writing more than one batch every `_STEADY_SECONDS`, only
its latest lines are sent, and the rest are marked as dropped without being read.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Set
from contextlib import aclosing, suppress
from functools import partial
from uuid import UUID

from pydantic_core import to_json

from fnplane_agent.logs import FollowLog
from fnplane_core.clients.agent_link import MOST_LOG_LINES, LogBatch
from fnplane_core.errors import NotFound, TooLarge
from fnplane_core.loops import background, persist

log = logging.getLogger(__name__)

Send = Callable[[LogBatch], Awaitable[str]]

_BATCH_BYTES = 256 * 1024
_BURST_BATCHES, _STEADY_SECONDS, _GATHER_SECONDS = 10, 2, 0.1
_LINES_AFTER_A_SKIP = 500
_STALL_SECONDS, _LAST_LINES_SECONDS = 4, 30
_LINES_AT_ONCE = 100  # Yield to the event loop often, because workers may share it.


class _Pace:
    """A token bucket that allows a burst of batches, and then one batch every `_STEADY_SECONDS`."""

    def __init__(self) -> None:
        self._next = -math.inf

    def take(self) -> float:
        """Reserve one batch, and return the number of seconds to wait before sending it."""
        now = time.monotonic()
        self._next = min(max(self._next, now - _BURST_BATCHES * _STEADY_SECONDS), now) + _STEADY_SECONDS
        return max(0, self._next - now)


class Shipper:
    """Sends the log of one process or container.

    It holds at most two batches in memory, and leaves the rest in the runtime's own log until there is room.
    """

    def __init__(self, version_id: UUID, source: str, follow: FollowLog) -> None:
        self.is_done = asyncio.Event()
        self._blank = LogBatch(version_id=version_id, source=source)
        self._follow = follow
        self._lines: list[tuple[int, str | None]] = []
        self._size = 0
        self._place = ""
        self._has_news, self._is_due, self._has_room = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._hurried = asyncio.Event()
        self._is_all_read = False
        self._hurried_at, self._delivered_at = math.inf, -math.inf
        self._batches, self._full_batches = _Pace(), _Pace()

    def hurry(self) -> float:
        """Signal that the log has ended, and return how many more seconds to wait for its last lines to be sent."""
        self._hurried.set()
        self._hurried_at = min(self._hurried_at, now := time.monotonic())
        stalled_at = max(self._hurried_at, self._delivered_at) + _STALL_SECONDS
        return 0 if self.is_done.is_set() else max(0, min(stalled_at, self._hurried_at + _LAST_LINES_SECONDS) - now)

    async def finish(self) -> None:
        """Wait until the last lines of an ended log are sent, or until the time allowed for that is over."""
        while seconds := self.hurry():
            await _wait(self.is_done, seconds)

    async def run(self, send: Send, on_done: Callable[[], None]) -> None:
        try:
            await self._ship(send)
        except NotFound:
            pass  # The control plane has dropped its record of the instance.
        except Exception:
            log.exception("Stopped sending a log of version %s", self._blank.version_id)
        self.is_done.set()
        on_done()

    async def _ship(self, send: Send) -> None:
        """Send batches until the log ends. A first, empty batch asks the control plane where to resume."""
        self._place = await persist("Sending a log", partial(send, self._blank)) or ""
        async with background(self._read()):
            while self._lines or not self._is_all_read:
                await self._has_news.wait()
                await _wait(self._is_due, max(_GATHER_SECONDS, self._batches.take()))
                self._has_news.clear()
                self._is_due.clear()
                batch = self._blank.changed(id=secrets.token_hex(8), place=self._place, lines=self._lines)
                self._lines, self._size = [], 0
                self._has_room.set()
                if batch.lines:
                    await _deliver(send, batch)
                    self._delivered_at = time.monotonic()

    async def _read(self) -> None:
        last = None
        while not await self._read_on(last):
            last = _LINES_AFTER_A_SKIP
        self._is_all_read = True
        self._has_news.set()
        self._is_due.set()

    async def _read_on(self, last: int | None) -> bool:
        """Read lines into batches. Return True at the end of the log, or False to skip ahead at the rate limit."""
        is_final = last is not None and self._hurried.is_set()
        async with aclosing(self._follow(self._place, last)) as lines:
            async for line in lines:
                if line.is_after_gap:
                    self._lines.append((line.time_ns // 1000, None))
                self._lines.append((line.time_ns // 1000, line.text))
                self._size, self._place = self._size + len(to_json(line.text)), line.place
                self._has_news.set()
                if self._size >= _BATCH_BYTES or len(self._lines) >= MOST_LOG_LINES - 1:
                    self._has_room.clear()
                    self._is_due.set()
                    await self._has_room.wait()
                    if (seconds := self._full_batches.take()) > 0 and not is_final:
                        await _wait(self._hurried, seconds)
                        return False
                elif len(self._lines) % _LINES_AT_ONCE == 0:
                    await asyncio.sleep(0)
        return True


async def _deliver(send: Send, batch: LogBatch) -> None:
    """Send a batch, retrying through outages. A batch that is too large is replaced by a marker of a gap."""
    try:
        await persist("Sending a log", partial(send, batch))
    except TooLarge:  # The control plane's body size limit is set lower than a batch.
        await persist("Sending a log", partial(send, batch.changed(lines=[(batch.lines[0][0], None)])))


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class Shipping:
    """The log shippers of one instance, with one shipper for each source (a process or a container)."""

    def __init__(self, version_id: UUID) -> None:
        self._version_id = version_id
        self._shippers: dict[str, Shipper] = {}
        self._runs: dict[str, object] = {}
        self._new = asyncio.Queue[Shipper]()

    def add(self, follow: FollowLog, source: str = "", run: object = None) -> None:
        """Start shipping a source's log, unless it is being shipped already.

        A source whose log has ended is shipped again if `run` has changed, as it does when a container restarts.
        """
        known = self._shippers.get(source)
        if known is None or (self._runs[source] != run and known.is_done.is_set()):
            self._shippers[source], self._runs[source] = Shipper(self._version_id, source, follow), run
            self._new.put_nowait(self._shippers[source])

    def forget_all_but(self, sources: Set[str]) -> None:
        """Drop the finished shippers whose sources are not in `sources`."""
        for source in self._shippers.keys() - sources:
            if self._shippers[source].is_done.is_set():
                del self._shippers[source], self._runs[source]

    async def run(self, send: Send, on_done: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task((await self._new.get()).run(send, on_done))

    def conclude(self) -> bool:
        """Flush the logs of an ended instance without blocking, and return whether the wait for them is over.

        The wait is over when the last lines have been sent, or have timed out, counting from the first call.
        """
        return not sum(shipper.hurry() for shipper in self._shippers.values())

    async def finish(self, only: Set[str] | None = None) -> None:
        """Wait briefly for the last lines of ended logs to be sent. `only` limits the wait to those sources."""
        await asyncio.gather(*(it.finish() for source, it in self._shippers.items() if only is None or source in only))
