"""Shares the event loop's time among the connections that have input waiting to be parsed.

The cost of parsing depends on what the client sends: 256 KiB may be one piece of a body, or 40,000 chunks of one byte.
So a connection parses only a small read at once. It keeps any other input, and parses that in short turns.
"""

import asyncio
import heapq
import itertools
import math
import time
from collections.abc import Callable

Parse = Callable[[float], int]
"""A function that parses a connection's input, and stops soon after the given time on the monotonic clock.

It returns the number of bytes for which it needs another turn.
"""

_ALLOWANCE_BYTES = 128 * 1024
_TURN_SECONDS, _LONG_TURN_SECONDS = 0.0002, 0.001
_MIN_ROUND_SECONDS, _MAX_ROUND_SECONDS = 0.004, 0.02
_HALF_LIFE_SECONDS = 1
_EXPECTED_SECONDS_PER_BYTE = 1e-8
_HEAVY_USE_SECONDS = 0.002
_MAX_HANDICAP_SECONDS = 2
_DELAY_FACTOR, _MAX_DELAY_SECONDS = 10, 10
_SECONDS_PER_WAKE_UP = 2e-5


class Usage:
    """How much time one connection has recently spent in turns. Older turns count for less and less."""

    def __init__(self) -> None:
        self.is_waiting = False
        self.queues_from = 0.0
        """The earliest time at which the connection counts as having arrived in the queue."""
        self._seconds = self._at = 0.0

    def seconds(self, now: float) -> float:
        return self._seconds * math.exp2((self._at - now) / _HALF_LIFE_SECONDS)

    def add(self, seconds: float, now: float) -> None:
        self._seconds, self._at = self.seconds(now) + seconds, now


class Backlog:
    """Gives connections turns at parsing, for a few milliseconds in each iteration of the event loop.

    A connection queues as if it had arrived later, by a handicap that grows with the time it has recently used and with
    its input. So an ordinary request passes a flood. The handicap has a maximum, so busy connections take equal turns.

    One frame can take far longer than a turn. Its connection is then delayed further, by several times what all the
    waiting connections would need to overrun as much. So such connections wait for each other, and others pass them.
    """

    def __init__(self) -> None:
        self.allowance = _ALLOWANCE_BYTES
        """How many more bytes connections may parse without a turn. They subtract from it, and each round resets it.

        It bounds the work when thousands of connections each deliver a small read in one iteration of the loop.
        """
        self.wake_ups = 0
        """How many tasks the current turn has woken. Connections add to it, and that work counts as the turn's."""
        self._waiting: list[tuple[float, int, Parse, Usage]] = []
        self._tiebreakers = itertools.count()
        self._is_scheduled = False
        self._scheduled_at = 0.0

    def add(self, parse: Parse, usage: Usage, unparsed_bytes: int) -> None:
        """Give a connection one turn, unless it is already waiting for one."""
        if not usage.is_waiting:
            usage.is_waiting, now = True, time.monotonic()
            seconds = usage.seconds(now) + unparsed_bytes * _EXPECTED_SECONDS_PER_BYTE
            rank = max(now, usage.queues_from) + _MAX_HANDICAP_SECONDS * min(1, seconds / _HEAVY_USE_SECONDS)
            heapq.heappush(self._waiting, (rank, next(self._tiebreakers), parse, usage))
            self._schedule()

    def _schedule(self) -> None:
        if self._waiting and not self._is_scheduled:
            self._is_scheduled, self._scheduled_at = True, time.monotonic()
            asyncio.get_running_loop().call_soon(self._run_round)

    def _run_round(self) -> None:
        self.allowance = _ALLOWANCE_BYTES
        now = time.monotonic()
        # A round may last as long as the loop's other work did, so that parsing keeps its share of a busy loop.
        end = now + min(max(now - self._scheduled_at, _MIN_ROUND_SECONDS), _MAX_ROUND_SECONDS)
        try:
            while self._waiting and now < end:
                _, _, parse, usage = heapq.heappop(self._waiting)
                cpu_started, self.wake_ups = time.thread_time(), 0
                try:
                    unparsed_bytes = parse(now + _TURN_SECONDS)
                finally:
                    usage.is_waiting = False
                started, now = now, time.monotonic()
                deferred = self.wake_ups * _SECONDS_PER_WAKE_UP
                end -= deferred
                usage.add(now - started + deferred, now)
                if now - started + deferred > _LONG_TURN_SECONDS:
                    # CPU time, as a connection is not to blame if the process was preempted.
                    overrun = time.thread_time() - cpu_started + deferred - _LONG_TURN_SECONDS
                    usage.queues_from = now + min(_DELAY_FACTOR * overrun * len(self._waiting), _MAX_DELAY_SECONDS)
                if unparsed_bytes:
                    self.add(parse, usage, unparsed_bytes)
        finally:
            self._is_scheduled = False
            self._schedule()
