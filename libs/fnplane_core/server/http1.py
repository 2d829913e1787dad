"""Extends uvicorn's HTTP/1.1 connections with a header size limit, stall timeouts and WebSocket upgrades."""

import sys
from functools import cached_property

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fnplane_core.server.connection_info import CLIENT, ENDLESS, ClientConnection
from fnplane_core.server.upgrades import WebSocketUpgrade, is_handshake
from fnplane_core.server.websocket_frames import SERVICE_RESTART

_MAX_HEADER_BYTES = 1024 * 1024
_TLS_CLOSE_SECONDS = 1
_WEBSOCKET_CLOSE_SECONDS = 5
_HTTP2_PREFACE = b"PRI * HTTP/2.0"


class Http1Connection(HttpToolsProtocol):
    """An HTTP/1.1 connection that limits header size, drops stalled clients, and passes WebSockets through."""

    _bytes_received = 0
    _write_resumes = 0
    _header_bytes = 0
    """The number of bytes received since the parser last finished a request's headers or delivered body data.

    Such bytes belong to unfinished headers or trailers, so the limit on header size applies to this count.
    """
    _data = _to_reparse = b""
    _last_progress: object = None
    _stalled_seconds = 0
    _is_stopping = False
    _upgrade: WebSocketUpgrade | None = None

    def data_received(self, data: bytes) -> None:
        if self._upgrade:
            self._upgrade.data_received(data)
            return
        self._bytes_received += len(data)
        self._header_bytes += len(data)
        while data:
            self._data, self._to_reparse = data, b""
            super().data_received(data)
            self._data, data = b"", self._to_reparse
        if self._header_bytes > _MAX_HEADER_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def _should_upgrade(self) -> bool:
        return True  # Send every upgrade request to `handle_websocket_upgrade`.

    def handle_websocket_upgrade(self) -> None:
        """Handle a request that has an `Upgrade` header, whether it asks for WebSocket or for another protocol.

        A WebSocket handshake is passed to the app. Any other upgrade is ignored, and the request is served as plain
        HTTP/1.1. It is not refused, because `curl --http2` and Java's HttpClient ask for an upgrade with every request.

        The HTTP parser skips the body of any request that has this header. So the request is parsed a second time, with
        the header removed.
        """
        parser_error = sys.exception()  # The parser's exception gives the offset at which the headers end.
        if parser_error is None or self.scope["method"] == "CONNECT":
            self.send_400_response("CONNECT is not supported.")
            return
        request_line = b"%b %b HTTP/%b\r\n" % (
            self.scope["method"].encode(),
            self.url,
            self.scope["http_version"].encode(),
        )
        headers = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        request_head, rest = b"".join([request_line, *headers, b"\r\n"]), self._data[parser_error.args[0] :]
        if rest or not self._is_between_requests or not is_handshake(self.scope["method"], self.headers):
            self._to_reparse = request_head + rest
            return
        upgrade = self._upgrade = WebSocketUpgrade(self.app)
        self.app = upgrade
        super().data_received(request_head)
        upgrade.begin(self.cycle)

    def resume_writing(self) -> None:
        self._write_resumes += 1
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._upgrade:
            self._upgrade.connection_lost()

    def drain(self) -> None:
        """Close this connection if it carries a WebSocket or an endless response, as the server is stopping.

        An endless response is one such as a followed log. A connection with ordinary requests keeps serving them.
        """
        self._is_stopping = True
        if self._upgrade:
            self._upgrade.close(
                SERVICE_RESTART, "The server is stopping. Connect again.", within=_WEBSOCKET_CLOSE_SECONDS
            )
        self._cut_if_endless()

    def shutdown(self) -> None:
        super().shutdown()
        self.drain()
        if self.timeout_keep_alive_task and not self.transport.get_write_buffer_size():
            # Closing TLS waits for the client's close_notify, which an idle client never sends.
            self.loop.call_later(_TLS_CLOSE_SECONDS, self.transport.abort)

    def watch(self, timeout: int) -> None:
        """Abort the connection if its client has stalled for `timeout` seconds. Call this once a second."""
        self._cut_if_endless()
        progress = self._progress()
        self._stalled_seconds = (
            self._stalled_seconds + 1 if progress is not None and progress == self._last_progress else 0
        )
        self._last_progress = progress
        if self._stalled_seconds >= timeout:
            self.transport.abort()

    def _cut_if_endless(self) -> None:
        if self._is_stopping and not self._is_between_requests and ENDLESS in self.cycle.scope:
            self.transport.abort()

    @property
    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _progress(self) -> object:
        """Return a value by which to detect a stalled client: it stays the same while the client is stalled.

        The value changes when the client sends more of a request's body, or reads data that the server is waiting to
        send. It does not change while a request's headers arrive, so the headers get one timeout in total. Return None
        if the connection is idle, or the server is not waiting for the client.
        """
        if unsent := self.transport.get_write_buffer_size():
            return "reading", unsent, self._write_resumes
        if self._is_between_requests:
            # Headers get one timeout in total, however they trickle in. uvicorn times out idle connections.
            return None if self.timeout_keep_alive_task else ("head", id(self.cycle))
        return ("body", self._bytes_received) if self.cycle.more_body and not self.flow.read_paused else None


class DualProtocolConnection(Http1Connection):
    """A connection that serves HTTP/1.1 or HTTP/2, depending on its first bytes.

    All requests on the connection get the same `ClientConnection` object in their ASGI scope, so the app can see which
    requests share a connection.
    """

    _first_bytes: bytes | None = b""

    @cached_property
    def _client(self) -> ClientConnection:
        return ClientConnection()

    def data_received(self, data: bytes) -> None:
        if self._first_bytes is not None:
            data = self._first_bytes = self._first_bytes + data
            if _HTTP2_PREFACE.startswith(data):
                return
            self._first_bytes = None
            if data.startswith(_HTTP2_PREFACE):
                self._switch_to_http2(data)
                return
        super().data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[CLIENT] = self._client  # type: ignore[literal-required]  # ASGI allows more keys.

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._client.close(broken=exc is not None)

    def retire(self, within: float) -> None:
        self._client.is_broken = True
        super().retire(within)

    def drain(self) -> None:
        self._client.is_broken = True
        super().drain()

    def _switch_to_http2(self, data: bytes) -> None:
        from fnplane_core.server.http2 import Http2Connection

        self._unset_keepalive_if_required()
        self.connections.discard(self)
        successor = Http2Connection(self.app, self.server_state, self._client, self.timeout_keep_alive)
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        successor.data_received(data)
