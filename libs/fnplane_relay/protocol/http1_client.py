"""A minimal HTTP/1.1 client for proxying, which does not decode bodies, or merge or reorder headers."""

import asyncio
import ssl
import time
from collections.abc import Callable
from contextlib import suppress

import httptools

from fnplane_relay.protocol.frames import CHUNK_BYTES, MAX_HEADER_BYTES, Headers
from fnplane_relay.protocol.headers import HOP_BY_HOP, without_connection_options

IDLE_SECONDS = 0.5
"""How many seconds a connection may stay idle and still be reused.

This is shorter than the keep-alive timeouts that HTTP servers use, so that no request is sent on a connection just as
the function's server closes it.
"""
_SWITCHING_PROTOCOLS = 101
_SLICE_BYTES = 8 * 1024
_MAX_CHUNKS_PER_TURN = 1000
_HEADERS_TOO_LARGE = f"its headers are larger than {MAX_HEADER_BYTES} bytes"


class _ParsingBudget:
    """Schedules the parsing of responses that come in tiny chunks, so that all of them get half of a core at most."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def call_after(self, seconds_used: float, resume: Callable[[], None]) -> None:
        now = time.monotonic()
        self._free_at = max(self._free_at, now) + 2 * seconds_used
        asyncio.get_running_loop().call_later(self._free_at - now, resume)


_parsing_budget = _ParsingBudget()


class ConnectionBroken(Exception):
    """Raised when no complete response will arrive. The request may have reached the function."""


class HttpConnection(asyncio.Protocol):
    """An HTTP/1.1 client connection that carries one request at a time.

    The response is read either by awaiting `read_headers` and `read`, or by calling `take` from `on_change`. Another
    task may send the request's body meanwhile.
    """

    def __init__(self) -> None:
        self.status = 0
        self.headers: Headers = []
        """The response's headers, in lower case and without the hop-by-hop ones."""
        self.trailers: Headers = []
        self.error: str | None = None
        """Why no more of the response will arrive, if it is incomplete."""
        self.on_change: Callable[[], None] | None = None
        """Runs when more of the response has arrived, or the connection has ended."""
        self.idle_since = 0.0
        self.request_sent = self.is_complete = True
        self.buffered = 0
        """The number of body bytes that have arrived and have not been taken."""
        self._transport: asyncio.Transport
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._body: list[bytes] = []
        self._unparsed = self._connection_options = b""
        self._bytes_read = self._bytes_without_body = 0
        self._is_head_request = self._sends_chunks = self._gets_chunks = False
        self._keep_alive = self._paused = self._upgrade_requested = False
        self._reader: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def is_reusable(self) -> bool:
        return self.request_sent and self.is_complete and self._keep_alive and not self._body and not self.error

    def request(
        self, method: str, target: bytes, headers: Headers, raw_header_lines: bytes, body: bytes, end: bool
    ) -> None:
        """Send the request line, `headers`, the preformatted `raw_header_lines`, and the start of the body."""
        self.status = self._bytes_read = self._bytes_without_body = 0
        self.headers, self.trailers = [], []
        self.request_sent, self._is_head_request = end, method == "HEAD"
        self.is_complete = self._keep_alive = self._sends_chunks = self._gets_chunks = False
        head = b"\r\n".join(
            [b"%b %b HTTP/1.1" % (method.encode(), target), *map(b": ".join, headers), raw_header_lines]
        )
        if head.find(b"\r\ncontent-length: ") < 0:
            if not end:
                self._sends_chunks = True
                head, body = head + b"transfer-encoding: chunked\r\n", self._encode_body(body, end)
            elif body or method in ("POST", "PUT", "PATCH"):
                head += b"content-length: %d\r\n" % len(body)
        self._transport.write(b"\r\n".join((head, body)))

    def handshake(self, target: bytes, headers: Headers, raw_header_lines: bytes) -> None:
        """Send a WebSocket upgrade request. After a 101, `upload` and `read` carry the connection's raw bytes."""
        self.request(
            "GET", target, headers, raw_header_lines + b"connection: Upgrade\r\nupgrade: websocket\r\n", b"", True
        )
        self._upgrade_requested = True

    async def upload(self, body: bytes, end: bool) -> None:
        """Send more of the request body, once the write buffer has room. Does nothing on a closed connection."""
        await self._writable.wait()
        if not self._transport.is_closing():
            self._transport.write(self._encode_body(body, end))
            self.request_sent = end

    async def read_headers(self) -> None:
        """Wait until the response's `status` and `headers` have arrived."""
        while not self.status:
            await self._wait_for_data()

    def take(self) -> tuple[bytes, bool]:
        """Remove and return response body bytes that have already arrived, and whether they are the last.

        This method never waits, and returns at most `CHUNK_BYTES` bytes.
        """
        body, self._body, self.buffered = b"".join(self._body), [], 0
        if len(body) > CHUNK_BYTES:
            self._body, self.buffered = [body[CHUNK_BYTES:]], len(body) - CHUNK_BYTES
            return body[:CHUNK_BYTES], False
        if self._paused:
            self._apply_backpressure()
        return body, self.is_complete

    async def read(self) -> tuple[bytes, bool]:
        """Wait for more of the response body. Return up to one chunk, and whether the body ends there."""
        while not self._body and not self.is_complete:
            await self._wait_for_data()
        return self.take()

    def close_for_writing(self) -> None:
        """Let the server see the connection end, while its response can still arrive."""
        self.request_sent = False  # No further request can follow.
        if not self._transport.is_closing():
            with suppress(OSError):  # The server has just reset the connection.
                self._transport.write_eof()

    def close(self) -> None:
        self._fail("the connection was closed")

    def _encode_body(self, body: bytes, end: bool) -> bytes:
        if not self._sends_chunks:
            return body
        return (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"0\r\n\r\n" if end else b"")

    async def _wait_for_data(self) -> None:
        if self.error:
            raise ConnectionBroken(self.error)
        self._reader = asyncio.get_running_loop().create_future()
        await self._reader

    def _notify(self) -> None:
        if self.on_change:
            self.on_change()
        elif self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _fail(self, reason: str) -> None:
        self.error, self._unparsed = self.error or reason, b""
        self._transport.abort()

    def _apply_backpressure(self) -> None:
        pause = self.buffered >= CHUNK_BYTES or bool(self._unparsed)
        if pause != self._paused and not self._transport.is_closing():
            self._paused = pause
            self._transport.pause_reading() if pause else self._transport.resume_reading()

    def _check_size(self, headers: Headers) -> None:
        if self._bytes_read > MAX_HEADER_BYTES and sum(len(a) + len(b) + 4 for a, b in headers) > MAX_HEADER_BYTES:
            self._fail(_HEADERS_TOO_LARGE)

    def _parse(self, data: bytes) -> None:
        if self.is_complete or self._parser is None:
            self._fail("it sent data after the end of its response")
            return
        self._bytes_read += len(data)
        self._bytes_without_body += len(data)
        try:
            if self.status == _SWITCHING_PROTOCOLS:
                self.on_body(data)
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self.status == _SWITCHING_PROTOCOLS:
                self.on_body(data[upgrade.args[0] :])
            else:
                self._fail("it switched protocols without an upgrade request")
        except httptools.HttpParserError:
            self._fail("its response is not valid HTTP/1.1")
        if self._bytes_without_body > 2 * MAX_HEADER_BYTES:
            self._fail(_HEADERS_TOO_LARGE)

    def _parse_slices(self, data: bytes) -> None:
        """Parse a large read in slices, and put the rest off if it has so many chunks that it would hold the loop."""
        started_at, limit, start = time.thread_time(), len(self._body) + _MAX_CHUNKS_PER_TURN, 0
        while start < len(data) and not self.error and len(self._body) < limit:
            end = start + _SLICE_BYTES if self._gets_chunks or not self.status else len(data)
            self._parse(data[start:end])
            start = end
        if len(self._body) >= limit:
            self._body = [b"".join(self._body)]
            if not self.error and (rest := data[start:]):
                self._unparsed = rest
                _parsing_budget.call_after(time.thread_time() - started_at, self._parse_rest)

    def _parse_rest(self) -> None:
        data, self._unparsed = self._unparsed, b""
        if data:
            self.data_received(data)

    # Callbacks of asyncio.Protocol.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]  # uvloop's transports are not subclasses.

    def data_received(self, data: bytes) -> None:
        if self._unparsed:  # TLS can deliver what it had decrypted before reading was paused.
            self._unparsed += data
        elif len(data) <= _SLICE_BYTES:
            self._parse(data)
        else:
            self._parse_slices(data)
        if self._paused or self._unparsed or self.buffered >= CHUNK_BYTES:
            self._apply_backpressure()
        self._notify()

    def connection_lost(self, exc: Exception | None) -> None:
        if data := self._unparsed:
            self._unparsed = b""
            self._parse(data)
        if self.status and not (self._gets_chunks or b"content-length" in dict(self.headers) or exc or self.error):
            self.is_complete = True  # A body with no length and no chunking ends when the connection closes.
        self.error = self.error or "it closed the connection before the end of its response"
        self._parser = None  # Break the reference cycle with the parser.
        self._writable.set()
        self._notify()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    # Callbacks of the httptools parser.

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("a second response")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if self.status:
            self.trailers.append((name, value.rstrip(b" \t")))
        elif name not in HOP_BY_HOP:
            self.headers.append((name, value.rstrip(b" \t")))
        elif name == b"transfer-encoding":
            self._gets_chunks = b"chunked" in value.lower()
        elif name == b"connection" and value != b"keep-alive":
            self._connection_options += b"," + value

    def on_headers_complete(self) -> None:
        assert self._parser
        status = self._parser.get_status_code()
        if self._connection_options:
            self.headers = without_connection_options(self.headers, self._connection_options)
            self._connection_options = b""
        self._check_size(self.headers)
        if self.error or status > 599:
            raise ValueError("headers that are too large, or no such status")
        if status < 200 and not (status == _SWITCHING_PROTOCOLS and self._upgrade_requested):
            self.headers = []
        else:
            # The parser would wait for a body after a HEAD request, so end the response here and do not reuse the
            # connection.
            self.status, self.is_complete = status, self._is_head_request

    def on_body(self, body: bytes) -> None:
        self._bytes_without_body = 0
        if self.status and not self.is_complete and not self.error:
            self._body.append(body)
            self.buffered += len(body)

    def on_message_complete(self) -> None:
        assert self._parser
        if self.trailers:
            self._check_size(self.trailers)
        if self.status >= 200 and not self.is_complete and not self.error:
            self.is_complete, self._keep_alive = True, self._parser.should_keep_alive() and not self._upgrade_requested


class ConnectionPool:
    """Keep-alive connections to one address.

    A connection is opened only when none is idle. So the pool never holds more connections than the peak number of
    concurrent requests.
    """

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        self._tls = tls
        self._host = host
        self._port = port
        self._idle: list[HttpConnection] = []
        self._expiry: asyncio.TimerHandle | None = None

    def take_idle(self) -> HttpConnection | None:
        """Remove and return a reusable idle connection, if there is one."""
        while self._idle:
            connection = self._idle.pop()
            if connection.is_reusable and time.monotonic() - connection.idle_since < IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def connect(self) -> HttpConnection:
        """Open a new connection. An `OSError` from this method proves that nothing reached the function."""
        _, connection = await asyncio.get_running_loop().create_connection(
            HttpConnection, self._host, self._port, ssl=self._tls
        )
        return connection

    def release(self, connection: HttpConnection) -> None:
        """Return a connection to the pool, or close it if it cannot be reused."""
        connection.on_change = None
        if not connection.is_reusable:
            connection.close()
            return
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        if self._expiry is None:
            self._expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._expire)

    def close(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        while self._idle:
            self._idle.pop().close()

    def _expire(self) -> None:
        """Close the connections that have been idle too long.

        This matters for a function whose server handles only one connection at a time. An idle connection that stayed
        open would keep that server from accepting any other.
        """
        now = time.monotonic()
        while self._idle and now - self._idle[0].idle_since >= IDLE_SECONDS:
            self._idle.pop(0).close()
        self._expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS / 2, self._expire) if self._idle else None
