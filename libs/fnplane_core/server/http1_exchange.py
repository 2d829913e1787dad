"""One HTTP/1.1 request and its response, which an app sees as ASGI's `receive` and `send`."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

from starlette.types import Message

from fnplane_core.server.problem_details import problem_response
from fnplane_core.server.response_headers import BAD_VALUE_MESSAGE, CONTROL_BYTES, checked_headers, ordinary_names
from fnplane_core.server.state import ServerState

BUFFER_BYTES = 64 * 1024
"""The amount of unread input above which a connection stops reading."""

# What `Exchange._bytes_left` holds for a response that has no Content-Length to count down.
_NOT_STARTED, _CHUNKED, _UNTIL_CLOSE, _NO_BODY = -1, -2, -3, -4


class ExchangeConnection(Protocol):
    """What an exchange needs of the connection that carries it."""

    server: ServerState
    transport: asyncio.Transport
    unparsed: memoryview
    has_eof: bool
    is_write_paused: bool

    def advance(self) -> None:
        """Parse and read on, now that there may be room."""

    def write(self, data: bytes) -> None:
        """Send bytes, unless the connection is closing."""

    async def wait_until_writable(self) -> None:
        """Wait until the client has read enough, or has left."""

    def end_response(self, keep_alive: bool) -> None:
        """Go on to the next request, or close the connection."""

    def cut(self, *, reset: bool) -> None:
        """Close the connection in mid-response. `reset` is for a response that an orderly close would complete."""


class Exchange:
    """One request and its response.

    The response's head is held until the first body message, so that a small response takes one write. If the app waits
    for something between the two, the head is sent by itself.
    """

    __slots__ = (
        "_bytes_left",
        "_changed",
        "_connection",
        "_has_read_all",
        "_head",
        "body",
        "expects_continue",
        "has_whole_body",
        "is_over",
        "keep_alive",
        "scope",
    )

    def __init__(self, connection: ExchangeConnection, scope: dict[str, Any], keep_alive: bool) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self.body = b""
        """The part of the request's body that has arrived, and that the app has not read."""
        self.has_whole_body = self.expects_continue = False
        self.is_over = False
        """Whether the response has ended, or can no longer be sent."""
        self._connection = connection
        self._has_read_all = False
        self._head = b""
        self._bytes_left = _NOT_STARTED
        self._changed: asyncio.Event | None = None  # Most requests never wait, so it is made on demand.

    def add_body(self, data: bytes) -> None:
        if not self.is_over:
            self.body += data
            self.expects_continue = False
            if self._changed:
                self._changed.set()

    def wake(self) -> None:
        if self._changed:
            self._changed.set()

    async def receive(self) -> Message:
        connection = self._connection
        while not self.is_over:
            if (body := self.body) or (self.has_whole_body and not self._has_read_all):
                self.body, self._has_read_all = b"", self.has_whole_body
                if len(body) > BUFFER_BYTES:
                    connection.advance()
                return {"type": "http.request", "body": body, "more_body": not self.has_whole_body}
            if connection.has_eof and (self.has_whole_body or not connection.unparsed):
                break
            if self.expects_continue and self._bytes_left == _NOT_STARTED:
                connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.expects_continue = False
            self._changed = self._changed or asyncio.Event()
            self._changed.clear()
            await self._changed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        is_start = self._bytes_left == _NOT_STARTED
        if self._connection.is_write_paused:
            await self._connection.wait_until_writable()
        if self.is_over:
            return
        if message["type"] != ("http.response.start" if is_start else "http.response.body"):
            raise RuntimeError(f"The app sent {message['type']} out of order.")
        if is_start:
            self._start(message["status"], message.get("headers", ()))
            self._connection.server.flush_soon(self)
        else:
            self._write(message.get("body", b""), message.get("more_body", False))

    def flush_head(self) -> None:
        if self._head:
            self._connection.write(self._head)
            self._head = b""

    def fail(self, status: int, detail: str) -> None:
        """Respond with an error and close the connection. If a response has begun, cut it short instead."""
        if self.is_over:
            return
        if self._bytes_left != _NOT_STARTED:
            self.cut()
            return
        response = problem_response(status, detail, self.scope["path"])
        self.keep_alive = False
        self._start(status, response.raw_headers)
        self._write(bytes(response.body), False)

    def cut(self) -> None:
        """Close the connection in such a way that the client can tell that the response is incomplete."""
        if self._bytes_left > 0 or self._bytes_left == _CHUNKED:
            self.flush_head()
        self.abandon()
        self._connection.cut(reset=self._bytes_left == _UNTIL_CLOSE)

    def abandon(self) -> None:
        """Tell the app that its client is gone, and ignore whatever else it sends."""
        self.is_over, self._head = True, b""
        self.wake()

    @property
    def has_started(self) -> bool:
        return self._bytes_left != _NOT_STARTED

    def _start(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        server, length, closes = self._connection.server, None, False
        parts = [server.first_lines.get(status) or server.format_first_lines(status)]
        for name, value in headers:
            if name in ordinary_names:
                parts += name, b": ", value, b"\r\n"
            elif name == b"content-length" and length is None and value.isdigit():
                length = int(value)
            else:
                headers, length, closes = checked_headers(headers)
                parts[1:] = [part for name, value in headers for part in (name, b": ", value, b"\r\n")]
                break
        head = b"".join(parts)
        # The only control bytes must be the line ends: two in the first part, and one for each four parts after it.
        if len(head) - len(head.translate(None, CONTROL_BYTES)) != len(parts) // 2 + 4:
            raise ValueError(BAD_VALUE_MESSAGE)

        has_body = status != 204 and status != 304 and self.scope["method"] != "HEAD"
        if length is not None and status != 204:
            framing, self._bytes_left = b"content-length: %d\r\n" % length, length if has_body else _NO_BODY
        elif not has_body:
            framing, self._bytes_left = b"", _NO_BODY
        elif self.scope["http_version"] == "1.1":
            framing, self._bytes_left = b"transfer-encoding: chunked\r\n", _CHUNKED
        else:
            framing, self._bytes_left = b"", _UNTIL_CLOSE
        # A client that was never told to continue may or may not send its body, so the next request cannot be found.
        if closes or server.is_lame_duck or self.expects_continue:
            self.keep_alive = False
        self._head = head + framing + (b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n")

    def _write(self, body: bytes, more: bool) -> None:
        connection, left = self._connection, self._bytes_left
        if left >= 0:
            left -= len(body)
            if left < 0 or (left and not more):
                raise RuntimeError("The response's body does not have the length that its Content-Length gives.")
            self._bytes_left = left
        elif left == _CHUNKED:
            end = b"" if more else b"0\r\n\r\n"
            body = b"%x\r\n%b\r\n%b" % (len(body), body, end) if body else end
        elif left == _NO_BODY:
            body = b""
        if len(body) > BUFFER_BYTES:
            self.flush_head()  # Joining them would copy the body.
        connection.write(self._head + body)
        self._head = b""
        if not more:
            self.is_over, self.body = True, b""
            if self._changed:
                self._changed.set()
            connection.end_response(self.keep_alive)
