"""Sends an instance's log to the control plane, which keeps it after the instance has ended.

The log is sent in batches. After an initial burst, the rate is limited to one full batch every `_STEADY_SECONDS`. If an
instance keeps logging faster than that, the agent skips ahead to the instance's latest lines. The skipped lines are
never sent, and the stored log shows a gap in their place.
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
    """Limits how often batches of log lines are sent to the control plane.

    It is a token bucket: it allows a burst of batches, and then one batch every `_STEADY_SECONDS`.
    """

    def __init__(self) -> None:
        self._next = -math.inf

    def reserve(self) -> float:
        """Count one batch of log lines against the rate limit, and return the seconds to wait before sending it."""
        now = time.monotonic()
        self._next = min(max(self._next, now - _BURST_BATCHES * _STEADY_SECONDS), now) + _STEADY_SECONDS
        return max(0, self._next - now)


class LogShipper:
    """Sends the log of one process or container to the control plane, in batches of lines.

    At most two batches are held in memory. Further lines stay unread in the runtime's log until a batch has been sent.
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
        """Tell the shipper that the log has ended, so that it sends the remaining lines promptly.

        This does not block. It returns the maximum number of seconds that the caller should still wait for those lines
        to be sent. It returns 0 once they have been sent, or once sending them has taken too long.
        """
        self._flush_requested.set()
        self._flush_requested_at = min(self._flush_requested_at, now := time.monotonic())
        stalled_at = max(self._flush_requested_at, self._delivered_at) + _STALL_SECONDS
        return (
            0
            if self.is_done.is_set()
            else max(0, min(stalled_at, self._flush_requested_at + _LAST_LINES_SECONDS) - now)
        )

    async def finish(self) -> None:
        """Wait until the remaining lines of a log that has ended are sent, or until a timeout passes."""
        while seconds := self.request_flush():
            await _wait(self.is_done, seconds)

    async def run(self, send: SendBatch, on_done: Callable[[], None]) -> None:
        """Send an instance's log to the control plane until the log ends, and then call `on_done`.

        An error is not raised. It stops the sending, and `on_done` is still called.
        """
        try:
            await self._ship(send)
        except NotFound:
            pass  # The control plane has dropped its record of the instance.
        except Exception:
            log.exception("Stopped sending a log of version %s", self._empty_batch.version_id)
        self.is_done.set()
        on_done()

    async def _ship(self, send: SendBatch) -> None:
        """Send the log to the control plane in batches, until the log ends.

        The first batch is empty. The control plane replies to it with the position up to which it already has the log,
        and sending resumes from there.
        """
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
        """Read the log's lines into batches, and return True when the log ends.

        Return False if lines arrive faster than the rate limit allows. The caller then skips ahead to the latest lines.
        """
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
    """Send a batch of log lines to the control plane, retrying through outages.

    If the control plane rejects the batch as too large, send a marker that says that lines are missing instead.
    """
    try:
        await retry_while_unavailable("Sending a log", partial(send, batch))
    except TooLarge:  # The control plane's body size limit is set lower than a batch.
        await retry_while_unavailable("Sending a log", partial(send, batch.changed(lines=[(batch.lines[0][0], None)])))


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class LogShipperGroup:
    """Sends all the logs of one instance to the control plane, with one `LogShipper` for each process or container."""

    def __init__(self, version_id: UUID) -> None:
        self._version_id = version_id
        self._shippers: dict[str, LogShipper] = {}
        self._runs: dict[str, object] = {}
        self._unstarted = asyncio.Queue[LogShipper]()

    def add(self, follow: FollowLog, source: str = "", run: object = None) -> None:
        """Start sending the log of the process or container named `source`, unless it was already added.

        A container that restarts keeps its name but begins a new log. To show that, the caller passes a `run` value
        that changes at each restart. A call with a new `run` starts sending the new log, provided that the previous log
        has been sent completely.
        """
        existing = self._shippers.get(source)
        if existing is None or (self._runs[source] != run and existing.is_done.is_set()):
            self._shippers[source], self._runs[source] = LogShipper(self._version_id, source, follow), run
            self._unstarted.put_nowait(self._shippers[source])

    def forget_all_but(self, sources: Set[str]) -> None:
        """Stop tracking each log that has been sent completely, unless its container is named in `sources`.

        `sources` should name the instance's current containers, so that only the logs of containers that are gone are
        dropped.
        """
        for source in self._shippers.keys() - sources:
            if self._shippers[source].is_done.is_set():
                del self._shippers[source], self._runs[source]

    async def run(self, send: SendBatch, on_done: Callable[[], None]) -> None:
        """Send each log that is added to this group to the control plane, until cancelled.

        `on_done` is called each time that the sending of a log finishes.
        """
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task((await self._unstarted.get()).run(send, on_done))

    def try_finish(self) -> bool:
        """Ask for the remaining log lines of an ended instance to be sent, without blocking.

        Return True once the lines have been sent, or a timeout has passed. The timeout starts at the first call, so the
        caller can simply call this again until it returns True.
        """
        return not sum(shipper.request_flush() for shipper in self._shippers.values())

    async def finish(self, only: Set[str] | None = None) -> None:
        """Tell the shippers that their logs have ended, and wait until the remaining lines are sent.

        The wait ends early if sending stalls, and lasts at most `_LAST_LINES_SECONDS`. If `only` is given, this applies
        only to the logs of the processes or containers that it names.
        """
        await asyncio.gather(
            *(shipper.finish() for source, shipper in self._shippers.items() if only is None or source in only)
        )
