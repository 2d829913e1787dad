"""Keeps the slots of calls that were given up while their function still works on them.

If such a slot were freed at once, each further call would add to work that nobody waits for, without limit.
"""

import asyncio
import time
from functools import partial

from fnplane_relay.worker.http_exchange import HttpExchange

_THREADED_SERVERS = (b"BaseHTTP", b"SimpleHTTP", b"WSGIServer", b"Werkzeug", b"gunicorn")
"""Servers that keep a connection open until its handler has returned, by the start of their `Server` header.

Others, such as uvicorn, close it as soon as they see it end, while the handler works on. The end of the work can then
no longer be seen.
"""


class AbandonedCalls:
    """Holds each abandoned call until the function begins to respond to it, or closes its connection."""

    def __init__(self, timeout_seconds: float) -> None:
        self.server = b""
        """The function's `Server` header, if it is known."""
        self.answered_at = 0.0
        """When the function last responded to a call, on the monotonic clock."""
        self.stuck = asyncio.Event()
        """Set once an abandoned call has been held for the timeout, and the function has finished no call since."""
        self._timeout_seconds = timeout_seconds
        self._since: dict[HttpExchange, float] = {}

    def __len__(self) -> int:
        return len(self._since)

    def add(self, exchange: HttpExchange) -> None:
        """Hold a call. The function is told if the caller has left, or if telling it does not hide the work's end."""
        assert exchange.connection
        self._since[exchange] = time.monotonic()
        exchange.connection.on_change = partial(self._on_change, exchange)
        if not exchange.timed_out or self.server.startswith(_THREADED_SERVERS):
            exchange.connection.close_for_writing()

    def tick(self, *, has_other_calls: bool) -> None:
        """Give up the calls that have been held for the timeout, or set `stuck`. Call this once a second.

        Other calls may be long and healthy, so the function is not judged until they have ended or are abandoned too.
        """
        for exchange, since in list(self._since.items()):
            if time.monotonic() - since <= self._timeout_seconds:
                continue
            if self.answered_at > since:
                self._release(exchange)
            elif not has_other_calls:
                self.stuck.set()

    def close(self) -> None:
        for exchange in list(self._since):
            self._release(exchange)

    def _on_change(self, exchange: HttpExchange) -> None:
        assert exchange.connection
        if exchange.connection.status:
            self.answered_at = time.monotonic()
        if exchange.connection.status or exchange.connection.error:
            self._release(exchange)

    def _release(self, exchange: HttpExchange) -> None:
        del self._since[exchange]
        exchange.release()
