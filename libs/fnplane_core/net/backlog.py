"""Shares the event loop's time among the connections that have input waiting to be parsed.

The cost of parsing depends on what the client sends: 256 KiB may be one piece of a body, or 40,000 chunks of one byte.
So a connection parses only a small read at once. It keeps any other input, and parses that in short turns.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

Parse = Callable[[float], None]
"""A function that parses a connection's input, and stops soon after the given time on the monotonic clock."""

_ALLOWANCE_BYTES = 128 * 1024
_TURN_SECONDS = 0.0002
_ROUND_SECONDS = 0.004


class Backlog:
    """Gives connections turns at parsing, for a few milliseconds in each iteration of the event loop."""

    def __init__(self) -> None:
        self.allowance = _ALLOWANCE_BYTES
        """How many more bytes connections may parse without a turn. They subtract from it, and each round resets it.

        It bounds the work when thousands of connections each deliver a small read in one iteration of the loop.
        """
        self._new: deque[Parse] = deque()
        self._old: deque[Parse] = deque()
        self._waiting: set[Parse] = set()
        self._is_scheduled = False

    def add(self, parse: Parse, *, is_new: bool) -> None:
        """Give `parse` one turn, unless it is already waiting for one.

        `is_new` says that its input has just arrived. Such input has a queue of its own, as in FQ-CoDel, so that an
        ordinary request does not wait behind every connection that is flooding the server.
        """
        if parse not in self._waiting:
            self._waiting.add(parse)
            (self._new if is_new else self._old).append(parse)
            self._schedule()

    def _schedule(self) -> None:
        if self._waiting and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._run_round)

    def _run_round(self) -> None:
        self.allowance = _ALLOWANCE_BYTES
        end = time.monotonic() + _ROUND_SECONDS
        try:
            while self._waiting and time.monotonic() < end:
                for queue in (self._new, self._old):
                    if queue:
                        parse = queue.popleft()
                        self._waiting.remove(parse)
                        parse(time.monotonic() + _TURN_SECONDS)
        finally:
            self._is_scheduled = False
            self._schedule()
