"""Presents a WebSocket to an ASGI app as an HTTP request and response that carry the connection's bytes.

This module tracks where frames begin and end, but does not interpret them. So pings, extensions and close codes pass
unchanged between the client and the function, and no message is buffered whole.
"""

import asyncio
import socket
import sys

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnplane_core.server.connection_info import UPGRADE
from fnplane_core.server.http1_exchange import Exchange, ExchangeConnection
from fnplane_core.server.response_headers import checked_headers
from fnplane_core.server.websocket_frames import FrameFilter

Headers = list[tuple[bytes, bytes]]

DISCONNECT_DELAY_SECONDS = 0.25
"""How long an app gets to forward a client's last frames, before it learns that the client has left."""

_PROTOCOL_HEADER = b"sec-websocket-protocol"
_HEADERS_AS_SUBPROTOCOLS = (b"function-id", b"function-version-id", b"nvcf-reqid", b"authorization")
_MAX_SUBPROTOCOLS = 256
_SCAN_CHUNK_BYTES = 64 * 1024
_TCP_KEEPIDLE = getattr(socket, "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE")


def is_handshake(method: str, headers: Headers) -> bool:
    """Return whether a request is a WebSocket handshake: a GET without a body that asks for the upgrade."""
    header_map = dict(headers)
    has_body = b"transfer-encoding" in header_map or header_map.get(b"content-length", b"0") != b"0"
    return method == "GET" and header_map.get(b"upgrade", b"").lower() == b"websocket" and not has_body


def extract_subprotocol_headers(headers: Headers) -> tuple[Headers, bytes | None]:
    """Turn WebSocket subprotocols such as `function-id.<id>` into request headers.

    A browser cannot set headers on a WebSocket, so it offers them as subprotocols instead. A header that the request
    already has is not replaced.

    Return two values. The first is all of the request's headers after the conversion. The second is one of the
    converted subprotocols, or None if there was none. The server accepts that subprotocol in its response if the ASGI
    app chooses none, because a browser fails the connection unless one of its offers is accepted.
    """
    offered = [item.strip() for name, value in headers if name == _PROTOCOL_HEADER for item in value.split(b",")]
    new_headers = [header for header in headers if header[0] != _PROTOCOL_HEADER]
    existing, extracted = dict(new_headers), []
    for name in _HEADERS_AS_SUBPROTOCOLS:
        items = [item for item in offered if item.startswith(name + b".")]
        if items and name not in existing:
            value = items[0][len(name) + 1 :]
            new_headers.append((name, b"Bearer " + value if name == b"authorization" else value))
        extracted += items
    if subprotocols := [item for item in offered if item and item not in extracted]:
        new_headers.append((_PROTOCOL_HEADER, b", ".join(subprotocols)))
    return new_headers, extracted[0] if extracted else None


class WebSocketUpgrade:
    """Wraps the ASGI app for one WebSocket handshake.

    If the app responds with status 101, this class relays the connection's raw bytes to and from the app. Any other
    response is sent as ordinary HTTP.
    """

    def __init__(self, app: ASGIApp, exchange: Exchange, connection: ExchangeConnection) -> None:
        self._app = app
        self._exchange = exchange
        self._connection = connection
        self._fallback_subprotocol: bytes | None = None
        self._is_open = self._has_ended = False
        self._from_client, self._from_app = FrameFilter(masked=True), FrameFilter(masked=False)
        self._closing: tuple[int, str, float] | None = None
        self._deadline = asyncio.timeout(None)
        self._client_is_done = asyncio.Event()
        """Set when the client has sent a close frame or has disconnected."""
        self._is_running = False
        exchange.keep_alive = False
        # Use TCP keepalive: an idle WebSocket may stay open, but one whose client vanished must free its slot.
        tcp = connection.transport.get_extra_info("socket")
        if tcp.family != socket.AF_UNIX:
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in ((_TCP_KEEPIDLE, 60), (socket.TCP_KEEPINTVL, 20), (socket.TCP_KEEPCNT, 3)):
                tcp.setsockopt(socket.IPPROTO_TCP, option, value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offers = sum(value.count(b",") + 1 for name, value in scope["headers"] if name == _PROTOCOL_HEADER)
        if offers > _MAX_SUBPROTOCOLS:
            self._exchange.fail(431, f"A WebSocket handshake may offer {_MAX_SUBPROTOCOLS} subprotocols.")
            return
        scope["headers"], self._fallback_subprotocol = extract_subprotocol_headers(scope["headers"])
        scope[UPGRADE], self._is_running = self, True
        try:
            async with self._deadline:
                await self._app(scope, self._receive, self._send)
                if self._is_open and self._closing and self._from_app.is_closed:
                    # Closing while the client is still sending resets the connection, and can lose the close frame.
                    await self._client_is_done.wait()
        except (asyncio.CancelledError, TimeoutError):
            # A WebSocket that misses its closing deadline needs no traceback. The cancellation can be swallowed, as
            # this is the task's outermost frame.
            self._exchange.abandon()
            self._connection.transport.abort()
        finally:
            self._is_running = False
            if self._is_open:
                self._exchange.cut()

    def close(self, code: int, reason: str, *, within: float) -> None:
        """Close the WebSocket by sending a close frame to both the client and the app.

        In each direction, a frame that is partly sent is finished first. If the connection is still open after `within`
        seconds, it is aborted. If the app has not yet accepted the handshake, the closing starts when it does. Later
        calls of this method do nothing.
        """
        if self._closing is None:
            self._closing = code, reason, within
            if self._is_open and self._is_running:
                self._begin_closing(*self._closing)

    def data_received(self, data: bytes) -> None:
        # If the function declined the upgrade, it would read these bytes as an unchecked request.
        if not self._is_open:
            self._connection.transport.abort()
            return
        self._exchange.add_body(self._from_client.filter(data))
        if self._from_client.sender_has_closed:
            self._client_is_done.set()

    def connection_lost(self) -> None:
        self._client_is_done.set()

    def _begin_closing(self, code: int, reason: str, within: float) -> None:
        self._deadline.reschedule(asyncio.get_running_loop().time() + within)
        self._connection.write(self._from_app.close(code, reason))
        self._exchange.add_body(self._from_client.close(code, reason))

    async def _receive(self) -> Message:
        message = await self._exchange.receive()
        if message["type"] == "http.request":
            return {**message, "more_body": True}
        if self._is_open and not self._has_ended:
            # A closing page sends its close frame and disconnects at once. Deliver that frame first.
            self._has_ended = True
            return {"type": "http.request", "body": self._exchange.body, "more_body": False}
        if self._is_open:
            await asyncio.sleep(DISCONNECT_DELAY_SECONDS)
        return message

    async def _send(self, message: Message) -> None:
        if message.get("status") == 101:
            self._is_open = True
            self._connection.write(self._handshake_response(message["headers"]))
            if self._closing:
                self._begin_closing(*self._closing)
        elif not self._is_open:
            await self._exchange.send(message)
        else:
            await self._pass_to_client(message["body"])
            if not (message.get("more_body") or self._from_app.is_closed):
                self._exchange.cut()

    async def _pass_to_client(self, data: bytes) -> None:
        for start in range(0, len(data), _SCAN_CHUNK_BYTES):
            if start:
                await asyncio.sleep(0)  # A large chunk of tiny frames must not hold the event loop.
            await self._connection.wait_until_writable()
            self._connection.write(self._from_app.filter(data[start : start + _SCAN_CHUNK_BYTES]))

    def _handshake_response(self, headers: Headers) -> bytes:
        headers = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket"), *checked_headers(headers)[0]]
        if self._fallback_subprotocol and _PROTOCOL_HEADER not in dict(headers):
            headers.append((_PROTOCOL_HEADER, self._fallback_subprotocol))
        return b"HTTP/1.1 101 Switching Protocols\r\n%b\r\n" % b"".join(b"%b: %b\r\n" % header for header in headers)
