"""A minimal HTTP/1.1 client for proxying, which does not decode bodies, or merge or reorder headers."""

import asyncio
import ssl
import time

import httptools

from fnplane_relay.protocol.frames import CHUNK_BYTES, MAX_HEADER_BYTES, Headers

IDLE_SECONDS = 0.5
"""How many seconds a connection may stay idle and still be reused.

This is shorter than the keep-alive timeouts that HTTP servers use, so that no request is sent on a connection just as
the function's server closes it.
"""
_SWITCHING_PROTOCOLS = 101


class ConnectionBroken(Exception):
    """Raised when no complete response will arrive. The request may have reached the function."""


class HttpConnection(asyncio.Protocol):
    """An HTTP/1.1 client connection that carries one request at a time.

    One asyncio task may send the request's body while another reads the response.
    """

    def __init__(self) -> None:
        self.status = 0
        self.headers: Headers = []
        self.trailers: Headers = []
        self.idle_since = 0.0
        self._transport: asyncio.Transport
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._body: list[bytes] = []
        self._buffered = self._header_bytes = 0
        self.request_sent = self._complete = True
        self._is_head_request = self._chunked = self._keep_alive = self._paused = self._upgrade_requested = False
        self._error: str | None = None
        self._reader: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def is_reusable(self) -> bool:
        return self.request_sent and self._complete and self._keep_alive and not self._body and not self._error

    def request(
        self, method: str, target: bytes, headers: Headers, raw_header_lines: bytes, body: bytes, end: bool
    ) -> None:
        """Send the request line, `headers`, the preformatted `raw_header_lines`, and the start of the body."""
        self.status, self.headers, self.trailers, self._header_bytes = 0, [], [], 0
        self.request_sent, self._complete, self._keep_alive = end, False, False
        self._is_head_request = method == "HEAD"
        parts = [method.encode(), b" ", target, b" HTTP/1.1\r\n"]
        has_length = False
        for name, value in headers:
            parts += (name, b": ", value, b"\r\n")
            has_length = has_length or name == b"content-length"
        self._chunked = not (has_length or end)
        if self._chunked:
            parts.append(b"transfer-encoding: chunked\r\n")
        elif not has_length and (body or method in ("POST", "PUT", "PATCH")):
            parts.append(b"content-length: %d\r\n" % len(body))
        parts += (raw_header_lines, b"\r\n", self._encode_body(body, end))
        self._transport.write(b"".join(parts))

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
        body = b"".join(self._body)
        self._body = [body[CHUNK_BYTES:]] if len(body) > CHUNK_BYTES else []
        self._buffered = max(0, len(body) - CHUNK_BYTES)
        if self._paused and not self._body and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()
        return body[:CHUNK_BYTES], self._complete and not self._body

    async def read(self) -> tuple[bytes, bool]:
        """Wait for more of the response body. Return up to one chunk, and whether the body ends there."""
        while not self._body and not self._complete:
            await self._wait_for_data()
        return self.take()

    def close(self) -> None:
        self._error = self._error or "the connection was closed"
        self._transport.abort()

    def _encode_body(self, body: bytes, end: bool) -> bytes:
        if not self._chunked:
            return body
        return (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"0\r\n\r\n" if end else b"")

    async def _wait_for_data(self) -> None:
        if self._error:
            raise ConnectionBroken(self._error)
        self._reader = asyncio.get_running_loop().create_future()
        await self._reader

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _fail(self, reason: str) -> None:
        self._error = self._error or reason
        self._transport.abort()

    # Callbacks of asyncio.Protocol.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]  # uvloop's transports are not subclasses.

    def data_received(self, data: bytes) -> None:
        if self._complete or self._parser is None:
            self._fail("it sent data after the end of its response")
            return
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
        if not self.status and len(data) + self._header_bytes > 2 * MAX_HEADER_BYTES:
            self._fail(f"its headers are larger than {MAX_HEADER_BYTES} bytes")
        elif not self.status:
            self._header_bytes += len(data)
        elif self._buffered >= CHUNK_BYTES and not self._paused and not self._error:
            self._paused = True
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        has_framing = any(
            name == b"content-length" or (name == b"transfer-encoding" and b"chunked" in value.lower())
            for name, value in self.headers
        )
        if self.status and not (has_framing or exc or self._error):
            self._complete = True  # A body with no length and no chunking ends when the connection closes.
        self._error = self._error or "it closed the connection before the end of its response"
        self._parser = None  # Break the reference cycle with the parser.
        self._writable.set()
        self._wake()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    # Callbacks of the httptools parser.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second response")

    def on_header(self, name: bytes, value: bytes) -> None:
        (self.trailers if self.status else self.headers).append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        assert self._parser
        status = self._parser.get_status_code()
        if status < 200 and not (status == _SWITCHING_PROTOCOLS and self._upgrade_requested):
            self.headers = []
        elif status > 599:
            raise ValueError("no such status")
        elif sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES:
            self._fail(f"its headers are larger than {MAX_HEADER_BYTES} bytes")
        else:
            self.status = status
            # The parser would wait for a body after a HEAD request, so end the response here and do not reuse the
            # connection.
            self._complete = self._is_head_request

    def on_body(self, body: bytes) -> None:
        if self.status and not self._complete:
            self._body.append(body)
            self._buffered += len(body)

    def on_message_complete(self) -> None:
        assert self._parser
        if self.status >= 200 and not self._complete:
            self._complete, self._keep_alive = True, self._parser.should_keep_alive() and not self._upgrade_requested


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
