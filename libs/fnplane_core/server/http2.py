"""The server's end of an HTTP/2 connection, on which it serves an ASGI app.

The app can send HTTP trailers by adding the key `trailers` to the last ASGI message of a response. When the client
resets a stream, the asyncio task that serves it is cancelled.
"""

import asyncio
import logging
import re
from contextlib import suppress
from urllib.parse import unquote

from h2 import events
from h2.errors import ErrorCodes
from hyperframe.frame import GoAwayFrame
from starlette.types import ASGIApp, Message, Scope

from fnplane_core.net import http2
from fnplane_core.server.connection_info import CLIENT, ClientConnection
from fnplane_core.server.state import KEEP_ALIVE_SECONDS, ServerState

log = logging.getLogger(__name__)

_CLOSE_DELAY_SECONDS = 1
_IDLE_STREAM_SECONDS = 3
_NEW_CONNECTION_SECONDS = 2
_STOPPING_TRAILERS = [(b"grpc-status", b"14"), (b"grpc-message", b"The server is stopping. Call again.")]
_MAX_STREAM_ID = 2**31 - 1
# `h2` accepts methods and paths that HTTP/1.1 cannot carry, and the request may be forwarded over HTTP/1.1.
_REQUEST_LINE = re.compile(rb"[A-Z-]+ /[!-~]*")


class _Request(http2.Stream):
    """An HTTP/2 stream that presents itself to the app as ASGI's `receive` and `send`."""

    def __init__(self, connection: "Http2Connection", id: int) -> None:
        super().__init__(connection, id)
        self.task: asyncio.Task[None] | None = None
        self._response_headers: http2.Headers = []
        self._body_bytes_left: int | None = None
        self._wants_no_body = self._has_ended = False
        self._has_responded = self._awaits_response = self._is_writing = False
        self._quiet_seconds = 0

    def scope(self) -> Scope | None:
        """Build the request's ASGI scope, or return None if the request is malformed."""
        header_map = dict(self.headers)
        method, target = header_map[b":method"], header_map.get(b":path", b"")
        if not _REQUEST_LINE.fullmatch(b"%b %b" % (method, target)):
            return None
        headers = [header for header in self.headers if not header[0].startswith(b":") and header[0] != b"host"]
        headers.append((b"host", header_map.get(b":authority") or header_map.get(b"host", b"")))
        path, _, query = target.partition(b"?")
        self._wants_no_body = method == b"HEAD"
        self._body_bytes_left = int(header_map[b"content-length"]) if b"content-length" in header_map else None
        return {
            "type": "http",
            "http_version": "2",
            "method": method.decode(),
            "path": unquote(path),
            "raw_path": path,
            "query_string": query,
            "headers": headers,
        }

    async def receive(self) -> Message:
        with suppress(http2.StreamBroken):
            while self._has_ended:
                await self.wait_for_change()
            body, self._has_ended = await self.read()
            return {"type": "http.request", "body": body, "more_body": not self._has_ended}
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # Hold the headers until the first body message, as gRPC cares whether they end the stream.
            self._response_headers = [(b":status", b"%d" % message["status"]), *message.get("headers", ())]
            return
        body = b"" if self._wants_no_body else message.get("body", b"")
        end, trailers = not message.get("more_body"), message.get("trailers")
        self._has_responded = self._is_writing = True
        self._awaits_response = self._awaits_response and not body
        with suppress(http2.StreamBroken):
            if self._response_headers:
                self.send_headers(self._response_headers, end and not body and not trailers)
                self._response_headers = []
            await self.write(body, end, trailers)
        self._is_writing, self._quiet_seconds = False, 0

    def watch(self, *, stopping: bool) -> None:
        """End this stream if the server is stopping and this is an idle gRPC stream. Call this once a second.

        A stream is idle if, for a few seconds, it has only been waiting for the client's next message.
        """
        self._quiet_seconds += 1
        is_busy = self.received_all or self.sent_all or self._awaits_response or self._is_writing or self.error
        if stopping and not is_busy and self._quiet_seconds > _IDLE_STREAM_SECONDS and self._is_grpc:
            headers = [] if self._has_responded else [(b":status", b"200"), (b"content-type", b"application/grpc")]
            self.send_headers(headers + _STOPPING_TRAILERS, True)
            self.close(ErrorCodes.NO_ERROR)

    @property
    def _is_grpc(self) -> bool:
        return dict(self.headers).get(b"content-type", b"").partition(b"+")[0] == b"application/grpc"

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._awaits_response = True
        if self._body_bytes_left and isinstance(event, events.DataReceived):
            self._body_bytes_left -= len(event.data)
        if self._body_bytes_left and isinstance(event, events.StreamEnded):
            self.close(ErrorCodes.PROTOCOL_ERROR)
        else:
            super().on_event(event)

    def fail(self, reason: str) -> None:
        if self.task and not self.error:
            self.task.cancel()
        super().fail(reason)


class Http2Connection(http2.Connection):
    """The server's end of an HTTP/2 connection. It runs an ASGI app in a new asyncio task for each stream."""

    def __init__(self, app: ASGIApp, server: ServerState, base_scope: Scope) -> None:
        super().__init__(client=False)
        self._app = app
        self._server = server
        self._base_scope = base_scope
        self._client: ClientConnection = base_scope.get(CLIENT) or ClientConnection()
        self._idle_seconds = self._silent_seconds = 0
        self._has_sent_goaway = self._is_stopping = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._server.connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        super().connection_lost(exc)
        self._client.close(broken=exc is not None)

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            request = self.streams[event.stream_id] = _Request(self, event.stream_id)
            request.on_event(event)
            self._start_request(request)
        else:
            super().on_event(event)

    def retire(self) -> None:
        """Send GOAWAY, so that the client makes new requests elsewhere. Requests already sent are still served.

        No GOAWAY is sent yet if the connection has only just opened and has had no request. Call this method again
        later to send it.
        """
        self._client.is_broken = True
        # grpcio misses a GOAWAY that arrives with the handshake, and retries on that connection until the call's
        # deadline. So skip a new connection: a stopping server calls `drain` again every second.
        is_new = not self.h2.highest_inbound_stream_id and self._idle_seconds < _NEW_CONNECTION_SECONDS
        if not (is_new or self._has_sent_goaway or self.transport.is_closing()):
            self._has_sent_goaway = True
            self.transport.write(GoAwayFrame(last_stream_id=_MAX_STREAM_ID).serialize())

    def drain(self) -> None:
        """Because the server is stopping, tell the client to open no more streams here, and end idle gRPC streams."""
        self._is_stopping = True
        self.retire()

    def shutdown(self) -> None:
        self.drain()
        asyncio.get_running_loop().call_later(_CLOSE_DELAY_SECONDS, self._end)

    def watch(self, timeout: int) -> None:
        """Close the connection if it is unused, or if its client has stopped responding. Call this once a second.

        The connection is unused once it has had no streams for the keep-alive period. A client that has sent nothing
        for `timeout` seconds gets a ping. After twice `timeout` seconds of silence, the connection is aborted. So a
        stream may stay quiet for as long as its client answers pings.
        """
        self._idle_seconds = 0 if self.streams else self._idle_seconds + 1
        self._silent_seconds += 1
        for request in list(self.streams.values()):
            assert isinstance(request, _Request)
            request.watch(stopping=self._is_stopping)
        if self._idle_seconds == KEEP_ALIVE_SECONDS:
            self.shutdown()
        if self._silent_seconds == timeout and not self.transport.is_closing():
            self.h2.ping(bytes(8))
            self.flush()
        if self._silent_seconds >= 2 * timeout:
            self._client.is_broken = True
            self.transport.abort()

    def _end(self) -> None:
        self.is_ending = True
        if not (self.streams or self.transport.get_write_buffer_size()):
            self.transport.abort()  # Closing TLS would wait for a close_notify that an idle client never sends.
        self.close_if_done()

    def _start_request(self, request: _Request) -> None:
        scope = request.scope()
        if scope is None:
            request.close(ErrorCodes.PROTOCOL_ERROR)
            return
        scope = {**self._base_scope, **scope}

        async def run() -> None:
            try:
                await self._app(scope, request.receive, request.send)
            except Exception:
                log.exception("A request failed")

        def finish(task: asyncio.Task[None]) -> None:
            self._server.tasks.discard(task)
            request.close(ErrorCodes.NO_ERROR if request.sent_all else ErrorCodes.INTERNAL_ERROR)

        self._idle_seconds = 0
        task = request.task = asyncio.create_task(run())
        task.add_done_callback(finish)
        self._server.tasks.add(task)
