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

from fnplane_agent.logs.reading import FollowLog
from fnplane_contracts.agents import MAX_LOG_LINES, LogBatch
from fnplane_contracts.errors import NotFound, TooLarge
from fnplane_core.loops import background, retry_while_unavailable

log = logging.getLogger(__name__)

SendBatch = Callable[[LogBatch], Awaitable[str]]

_BATCH_BYTES = 256 * 1024
_BURST_BATCHES, _STEADY_SECONDS, _GATHER_SECONDS = 10, 2, 0.1
_LINES_AFTER_SKIP = 500
_STALL_SECONDS, _LAST_LINES_SECONDS = 4, 30
_LINES_PER_YIELD = 100  # Yield to the event loop often, because workers may share it.


class _RateLimiter:
    """A token bucket that allows a burst of batches, and then one batch every `_STEADY_SECONDS`."""

    def __init__(self) -> None:
        self._next = -math.inf

    def reserve(self) -> float:
        """Reserve one batch, and return the number of seconds to wait before sending it."""
        now = time.monotonic()
        self._next = min(max(self._next, now - _BURST_BATCHES * _STEADY_SECONDS), now) + _STEADY_SECONDS
        return max(0, self._next - now)


class LogShipper:
    """Sends the log of one process or container.

    It holds at most two batches in memory, and leaves the rest in the runtime's own log until there is room.
    """

    def __init__(self, version_id: UUID, source: str, follow: FollowLog) -> None:
        self.is_done = asyncio.Event()
        self._empty_batch = LogBatch(version_id=version_id, source=source)
        self._follow = follow
        self._lines: list[tuple[int, str | None]] = []
        self._size = 0
        self._cursor = ""
        self._has_lines, self._is_due, self._has_room = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._flush_requested = asyncio.Event()
        self._is_all_read = False
        self._flush_requested_at, self._delivered_at = math.inf, -math.inf
        self._batch_limiter, self._full_batch_limiter = _RateLimiter(), _RateLimiter()

    def request_flush(self) -> float:
        """Signal that the log has ended, and return how many more seconds to wait for its last lines to be sent."""
        self._flush_requested.set()
        self._flush_requested_at = min(self._flush_requested_at, now := time.monotonic())
        stalled_at = max(self._flush_requested_at, self._delivered_at) + _STALL_SECONDS
        return (
            0
            if self.is_done.is_set()
            else max(0, min(stalled_at, self._flush_requested_at + _LAST_LINES_SECONDS) - now)
        )

    async def finish(self) -> None:
        """Wait until the last lines of an ended log are sent, or until the time allowed for that is over."""
        while seconds := self.request_flush():
            await _wait(self.is_done, seconds)

    async def run(self, send: SendBatch, on_done: Callable[[], None]) -> None:
        """Send the log until it ends, then call `on_done`. An error stops the sending, and is not raised."""
        try:
            await self._ship(send)
        except NotFound:
            pass  # The control plane has dropped its record of the instance.
        except Exception:
            log.exception("Stopped sending a log of version %s", self._empty_batch.version_id)
        self.is_done.set()
        on_done()

    async def _ship(self, send: SendBatch) -> None:
        """Send batches until the log ends. A first, empty batch asks the control plane where to resume."""
        self._cursor = await retry_while_unavailable("Sending a log", partial(send, self._empty_batch)) or ""
        async with background(self._read()):
            while self._lines or not self._is_all_read:
                await self._has_lines.wait()
                await _wait(self._is_due, max(_GATHER_SECONDS, self._batch_limiter.reserve()))
                self._has_lines.clear()
                self._is_due.clear()
                batch = self._empty_batch.changed(id=secrets.token_hex(8), place=self._cursor, lines=self._lines)
                self._lines, self._size = [], 0
                self._has_room.set()
                if batch.lines:
                    await _deliver(send, batch)
                    self._delivered_at = time.monotonic()

    async def _read(self) -> None:
        last = None
        while not await self._read_until_skip(last):
            last = _LINES_AFTER_SKIP
        self._is_all_read = True
        self._has_lines.set()
        self._is_due.set()

    async def _read_until_skip(self, last: int | None) -> bool:
        """Read lines into batches. Return True at the end of the log, or False to skip ahead at the rate limit."""
        is_final = last is not None and self._flush_requested.is_set()
        async with aclosing(self._follow(self._cursor, last)) as lines:
            async for line in lines:
                if line.is_after_gap:
                    self._lines.append((line.time_ns // 1000, None))
                self._lines.append((line.time_ns // 1000, line.text))
                self._size, self._cursor = self._size + len(to_json(line.text)), line.cursor
                self._has_lines.set()
                if self._size >= _BATCH_BYTES or len(self._lines) >= MAX_LOG_LINES - 1:
                    self._has_room.clear()
                    self._is_due.set()
                    await self._has_room.wait()
                    if (seconds := self._full_batch_limiter.reserve()) > 0 and not is_final:
                        await _wait(self._flush_requested, seconds)
                        return False
                elif len(self._lines) % _LINES_PER_YIELD == 0:
                    await asyncio.sleep(0)
        return True


async def _deliver(send: SendBatch, batch: LogBatch) -> None:
    """Send a batch, retrying through outages. A batch that is too large is replaced by a marker of a gap."""
    try:
        await retry_while_unavailable("Sending a log", partial(send, batch))
    except TooLarge:  # The control plane's body size limit is set lower than a batch.
        await retry_while_unavailable("Sending a log", partial(send, batch.changed(lines=[(batch.lines[0][0], None)])))


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class LogShipperGroup:
    """The log shippers of one instance, with one shipper for each source (a process or a container)."""

    def __init__(self, version_id: UUID) -> None:
        self._version_id = version_id
        self._shippers: dict[str, LogShipper] = {}
        self._runs: dict[str, object] = {}
        self._unstarted = asyncio.Queue[LogShipper]()

    def add(self, follow: FollowLog, source: str = "", run: object = None) -> None:
        """Start shipping a source's log, unless it is being shipped already.

        A source whose log has ended is shipped again if `run` has changed, as it does when a container restarts.
        """
        existing = self._shippers.get(source)
        if existing is None or (self._runs[source] != run and existing.is_done.is_set()):
            self._shippers[source], self._runs[source] = LogShipper(self._version_id, source, follow), run
            self._unstarted.put_nowait(self._shippers[source])

    def forget_all_but(self, sources: Set[str]) -> None:
        """Drop the finished shippers whose sources are not in `sources`."""
        for source in self._shippers.keys() - sources:
            if self._shippers[source].is_done.is_set():
                del self._shippers[source], self._runs[source]

    async def run(self, send: SendBatch, on_done: Callable[[], None]) -> None:
        """Run each shipper as it is added, until cancelled. `on_done` is called whenever one finishes."""
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task((await self._unstarted.get()).run(send, on_done))

    def try_finish(self) -> bool:
        """Flush the logs of an ended instance without blocking, and return whether the wait for them is over.

        The wait is over when the last lines have been sent, or have timed out, counting from the first call.
        """
        return not sum(shipper.request_flush() for shipper in self._shippers.values())

    async def finish(self, only: Set[str] | None = None) -> None:
        """Wait briefly for the last lines of ended logs to be sent. `only` limits the wait to those sources."""
        await asyncio.gather(
            *(shipper.finish() for source, shipper in self._shippers.items() if only is None or source in only)
        )
