"""The worker's side of a sticky session, which keeps a client's calls on one function instance.

The session occupies one slot (the capacity for one concurrent call). Several client connections can join it, and all
their calls share that slot.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from fnplane_relay.protocol.frames import Abort, CallMode, RequestStart
from fnplane_relay.protocol.http1_client import ConnectionPool
from fnplane_relay.protocol.link import Link
from fnplane_relay.worker.exchange import Exchange
from fnplane_relay.worker.http_exchange import HttpExchange
from fnplane_relay.worker.upstream import Upstream

if TYPE_CHECKING:
    from fnplane_relay.protocol.http2_client import Http2Channel


class WorkerSession:
    """A sticky session, which reserves one of a worker's slots for a client's calls.

    A slot is the capacity for one concurrent call. The session ends when the client closes its last connection. If that
    connection breaks instead, the session stays open for a reconnect, unless a queued call needs the slot or the worker
    is shutting down.

    The session also ends after it has had no call for its idle timeout, even if a client is still connected. This frees
    the slot if the client never returns, or if the message that reports a closed connection is lost.
    """

    def __init__(self, first: Exchange, upstream: Upstream, on_unreachable: Callable[[], None]) -> None:
        request = first.request
        self.first = first
        self._on_unreachable = on_unreachable
        self.request_id = request.request_id
        self.owner = request.target
        self._upstream = upstream
        self._idle_seconds = request.poll_seconds
        self._pool = ConnectionPool(upstream.host, upstream.port)
        self._connections = 1
        self._calls: set[Exchange] = set()
        self._used_at = time.monotonic()
        self._ended = asyncio.Event()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    @property
    def is_disconnected(self) -> bool:
        """Whether this sticky session has no client connection.

        If a session's last connection breaks, the session stays open so that the client can reconnect.
        """
        return self._connections <= 0

    def join(self) -> None:
        self._connections += 1

    def leave(self, *, broken: bool) -> None:
        """Record that a client connection has left the session, and end the session if it was the last one.

        If the connection was `broken` and not closed deliberately, the session stays open for a reconnect.
        """
        self._connections -= 1
        if self.is_disconnected and not broken:
            self.end()

    def end(self) -> None:
        self._ended.set()

    def start(self, request: RequestStart, link: Link) -> None:
        """Run one call of this sticky session. The call is aborted if the session ends first."""
        if request.mode is CallMode.HTTP2:
            from fnplane_relay.worker import grpc

            self._calls.add(exchange := Exchange(request, link, self._on_end))
            exchange.spawn(grpc.forward(exchange, self._channel, self._upstream.sampler))
        else:
            self._calls.add(http_exchange := HttpExchange(request, link, self._upstream, self._pool, self._on_end))
            http_exchange.start()

    async def run(self) -> None:
        """Wait until this sticky session ends or reaches its idle timeout.

        Then abort its calls and close its connections.
        """
        try:
            while not self.has_ended and (seconds := self._idle_seconds_left()) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._ended.wait()
        finally:
            self.end()
            tasks = [exchange.task for exchange in self._calls if exchange.task]
            for exchange in list(self._calls):
                exchange.abort(Abort(exchange.id, "The session has ended."))
            self._pool.close()
            await asyncio.gather(*tasks, return_exceptions=True)
            if "_channel" in vars(self):
                self._channel.close()

    @cached_property
    def _channel(self) -> "Http2Channel":
        from fnplane_relay.protocol.http2_client import Http2Channel

        return Http2Channel(self._upstream.host, self._upstream.port)

    def _idle_seconds_left(self) -> float:
        return self._idle_seconds - (0 if self._calls else time.monotonic() - self._used_at)

    def _on_end(self, exchange: Exchange) -> None:
        self._calls.remove(exchange)
        self._used_at = time.monotonic()
        self.first.is_answered |= bool(exchange.status)
        if exchange.is_unreachable:
            self._on_unreachable()
