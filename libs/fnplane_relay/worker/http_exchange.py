"""Forwards one call to a function over HTTP/1.1.

A call runs on the callbacks of its connection. It needs a task only to connect, to receive assets, to upload a long
body, or to collect a response for `pexec` that is slow, large or comes with files.
"""

import asyncio
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from uuid import UUID

from opentelemetry.trace import Span

from fnplane_relay.protocol import tracing
from fnplane_relay.protocol.frames import CHUNK_BYTES, TIMED_OUT_STATUS, Abort, CallMode, Chunk, Headers, RequestStart
from fnplane_relay.protocol.http1_client import ConnectionBroken, ConnectionPool, HttpConnection
from fnplane_relay.protocol.link import CallAborted, Link
from fnplane_relay.worker.exchange import Exchange
from fnplane_relay.worker.redirects import with_redirect_path
from fnplane_relay.worker.results import with_content_length
from fnplane_relay.worker.upstream import Upstream, connecting_upstream

_QUICK_SECONDS = 0.1


class HttpExchange(Exchange):
    """A call that streams the function's response back as it arrives, as fast as the dispatcher's credit allows."""

    def __init__(
        self,
        request: RequestStart,
        link: Link,
        upstream: Upstream,
        pool: ConnectionPool,
        on_end: Callable[[Exchange], None],
    ) -> None:
        super().__init__(request, link, on_end)
        self.connection: HttpConnection | None = None
        self.output_dir = ""
        """The directory for the call's output files. A call in a sticky session has none."""
        self.timed_out = False
        """Whether the call was given up because it took too long, and not because its caller left."""
        self.on_abandoned: Callable[[HttpExchange], None] = HttpExchange.release
        """Runs if the call is given up before the function has begun to respond. It must lead to `release`."""
        self.on_slow_result: Callable[[HttpExchange], None] | None = None
        """Set for `pexec`. It takes over the response, unless that is small, successful, without files and quick."""
        self._upstream = upstream
        self._pool = pool
        self._has_assets = self._has_ended = False
        self._upload: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._span: Span | None = None
        self._owner_span: tracing.OwnerSpan | None = None

    def start(self, assets: Sequence[tuple[UUID, int]] = ()) -> None:
        """Send the request to the function."""
        request, upstream = self.request, self._upstream
        try:
            if request.trace:
                self._span, request.headers = tracing.start_span(
                    "call function", request.trace, request.headers, tracing.CLIENT
                )
            if upstream.sampler:
                self._owner_span = upstream.sampler.start_span(request)
            if not assets and (connection := self._pool.take_idle()):
                self._send(connection)
            else:
                self.spawn(self._connect_and_send(assets))
        except Exception as error:
            self.report(error)

    def fail(self, error: Exception) -> None:
        if isinstance(error, CallAborted) and error.abort.status == TIMED_OUT_STATUS:
            self.timed_out = True
        super().fail(error)

    def end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self.detach()
        if self._upload:
            self._upload.cancel()
        if self._timer:
            self._timer.cancel()
        connection = self.connection
        if connection and not connection.status and not connection.error and connection.request_sent:
            self.on_abandoned(self)
        else:
            self.release()

    def release(self) -> None:
        """Give up the call's connection and directories, once the function is done with them."""
        status = self.connection.status if self.connection else 0
        if self.connection:
            self._pool.release(self.connection)
            self.connection = None
        if status >= 500:
            self._upstream.outputs.on_server_error()
        if self.output_dir:
            self._upstream.outputs.remove(self.output_dir)
        if self._has_assets:
            self._upstream.assets.remove(self.request.request_id)
        if self._span:
            self._span.set_attribute("faas.instance", self._upstream.instance_id)
            tracing.end_span(self._span, status)
        if self._owner_span:
            self._owner_span.end(status, completed=self.is_answered)
        super().end()

    def on_credit(self, total: int) -> None:
        super().on_credit(total)
        if self.connection and not self.on_slow_result:
            self._stream()

    def with_redirect_path(self, status: int, headers: Headers) -> Headers:
        """Return the headers of the function's response, with the path that any redirect within the function has."""
        return with_redirect_path(status, headers, self.request, self._upstream.host, self._upstream.port)

    def _send(self, connection: HttpConnection) -> None:
        request, upstream, self.connection = self.request, self._upstream, connection
        header_lines = b"host: %b\r\n" % upstream.hosts.host_for(request)
        if not request.in_session:
            self.output_dir = upstream.outputs.create(request.request_id)
            header_lines += b"%bnvcf-large-output-dir: %b\r\nnvcf-poll-seconds: %d\r\n" % (
                upstream.header_lines,
                os.fsencode(upstream.path_in_function(self.output_dir)),
                math.ceil(request.timeout_seconds),
            )
        if request.mode is CallMode.UPGRADE:
            connection.handshake(request.target, request.headers, header_lines)
        else:
            connection.request(request.method, request.target, request.headers, header_lines, request.body, request.end)
        if not request.end:
            self.give_credit()
            self._upload = asyncio.create_task(self._forward_body(connection))
        if self.on_slow_result:
            connection.on_change = self._collect
            self._timer = asyncio.get_running_loop().call_later(_QUICK_SECONDS, self._collect_slowly)
        else:
            connection.on_change = self._stream

    def _stream(self) -> None:
        """Send the dispatcher as much of the response as has arrived and as it has given credit for."""
        connection, end = self.connection, False
        assert connection
        if (status := connection.status) and not self.sent:
            body, end = connection.take()
            headers = self.with_redirect_path(status, connection.headers) if status >= 300 else connection.headers
            self.start_response(status, headers, body, end)
        while not end and (connection.buffered or connection.is_complete) and self.may_send:
            body, end = connection.take()
            self.send_chunk(body, end, connection.trailers)
        if end:
            self.is_answered = True
            self.end()
        elif connection.error and not (connection.buffered or connection.is_complete):
            self.report(ConnectionBroken(connection.error))

    def _collect(self) -> None:
        connection = self.connection
        assert connection
        inline_bytes = min(CHUNK_BYTES - 1, self._upstream.max_result_bytes)
        if connection.error or connection.status >= 300 or connection.buffered > inline_bytes:
            self._collect_slowly()
        elif connection.is_complete:
            if not self._upstream.outputs.remove_if_empty(self.output_dir):
                self._collect_slowly()
                return
            body, _ = connection.take()
            self.output_dir, self.is_answered = "", True
            self.start_response(connection.status, with_content_length(connection.headers, len(body)), body, True)
            self.end()

    def _collect_slowly(self) -> None:
        assert self.connection
        assert self.on_slow_result
        assert self._timer
        self._timer.cancel()
        self.connection.on_change = None
        self.on_slow_result(self)

    async def _connect_and_send(self, assets: Sequence[tuple[UUID, int]]) -> None:
        if assets:
            await self._receive_assets(assets)
        connection = self._pool.take_idle() or await self._connect()
        self._send(connection)
        self.task = None
        if connection.error and connection.on_change:  # It was closed as soon as it was accepted.
            connection.on_change()

    async def _connect(self) -> HttpConnection:
        async with connecting_upstream():
            return await self._pool.connect()

    async def _receive_assets(self, assets: Sequence[tuple[UUID, int]]) -> None:
        # Test the connection first: until the assets are requested, the call can still go to another instance.
        (await self._connect()).close()
        self._has_assets = True
        self.give_credit()
        try:
            self.request.headers += await self._upstream.assets.write_assets(self.request.request_id, assets, self)
        except OSError as error:
            abort = Abort(self.id, f"The call did not run: its assets cannot be stored: {error.strerror}.", 502)
            self.abort(abort)
            raise CallAborted(abort) from error

    async def _forward_body(self, connection: HttpConnection) -> None:
        chunk: Chunk = self.request
        with suppress(CallAborted):
            while not chunk.end:
                chunk = await self.read()
                await connection.upload(chunk.body, chunk.end)
