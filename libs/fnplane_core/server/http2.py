"""The server's end of an HTTP/2 connection, on which it serves an ASGI app."""

import asyncio
from contextvars import Context

from h2 import events
from h2.errors import ErrorCodes
from hyperframe.frame import GoAwayFrame
from starlette.types import ASGIApp, Scope

from fnplane_core.net import http2
from fnplane_core.server.connection_info import CLIENT, ClientConnection
from fnplane_core.server.http2_requests import GrpcPortRequest, MainPortRequest, Request
from fnplane_core.server.state import KEEP_ALIVE_SECONDS, ServerState

_CLOSE_DELAY_SECONDS = 1
_NEW_CONNECTION_SECONDS = 2
_MAX_STREAM_ID = 2**31 - 1
# A client may open a new stream as soon as it has reset one, but the app may still be working on the old request.
_MAX_RUNNING_REQUESTS = 2 * http2.MAX_STREAMS
# A stream's window stays this small until the app reads, so that a request that waits or is refused holds little.
_FIRST_WINDOW = 64 * 1024


class Http2Connection(http2.Connection):
    """Runs an ASGI app in a new asyncio task for each stream. `base_scope` has what all of their scopes share."""

    def __init__(self, app: ASGIApp, server: ServerState, base_scope: Scope) -> None:
        super().__init__(client=False, backlog=server.backlog, first_window=_FIRST_WINDOW)
        self._app = app
        self._server = server
        self._base_scope = base_scope
        self._is_grpc_port = CLIENT in base_scope
        self._client: ClientConnection = base_scope.get(CLIENT) or ClientConnection()
        self._idle_seconds = self._silent_seconds = 0
        self._is_retiring = False
        self._last_stream_id: int | None = None
        """The highest stream id that will be served, once GOAWAY has told it to the client."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._server.connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        super().data_received(data)

    def on_closed(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        super().on_closed(error)
        self._client.close(broken=error is not None)

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            self._start_request(event)
        elif not isinstance(event, events.ConnectionTerminated):
            # A client that sends GOAWAY closes the connection when it has read its responses. If the server closed it
            # first, the client's next window update would reset it, and destroy what is still on its way.
            super().on_event(event)

    def remove_stream(self, stream: http2.Stream) -> None:
        self.streams.pop(stream.id, None)
        if self._is_retiring and not self.streams:
            self._send_goaway()
        self.close_if_done()

    def retire(self) -> None:
        """Send GOAWAY, so that the client makes new requests elsewhere. Requests already sent are still served.

        On the main port, GOAWAY waits until the open requests have ended, or the client starts another beside them.
        Some clients, such as httpx, fail every open request when they get it.
        """
        self._client.is_broken = self._is_retiring = True
        # grpcio misses a GOAWAY that arrives with the handshake, and retries on that connection until the call's
        # deadline. So skip a new connection: `watch` calls this again every second.
        is_new = not self.h2.highest_inbound_stream_id and self._idle_seconds < _NEW_CONNECTION_SECONDS
        if not is_new and (self._is_grpc_port or not self.streams):
            self._send_goaway()

    def drain(self) -> None:
        if self._is_grpc_port:
            self.retire()
        for request in self._requests:
            request.drain()

    def shutdown(self) -> None:
        self.retire()
        self._server.loop.call_later(_CLOSE_DELAY_SECONDS, self._end)

    def watch(self, timeout: int) -> None:
        """Close the connection if it is unused, or if its client has stopped responding.

        The connection is unused once it has had no streams for the keep-alive period. A client that has sent nothing
        for `timeout` seconds gets a ping. After twice `timeout` seconds of silence, the connection is aborted. So a
        response may take any time, as long as the client answers pings.
        """
        self._idle_seconds = 0 if self.streams else self._idle_seconds + 1
        self._silent_seconds += 1
        if self._server.is_lame_duck:
            self.retire()
        for request in self._requests:
            request.watch(timeout)
        if self._idle_seconds == KEEP_ALIVE_SECONDS:
            self.shutdown()
        if self._silent_seconds == timeout and not self.transport.is_closing():
            self.h2.ping(bytes(8))
            self.flush()
        if self._silent_seconds >= 2 * timeout or self._idle_seconds >= KEEP_ALIVE_SECONDS + timeout:
            self._client.is_broken = True
            self.transport.abort()

    @property
    def _requests(self) -> list[Request]:
        return [stream for stream in self.streams.values() if isinstance(stream, Request)]

    def _send_goaway(self) -> None:
        if self._last_stream_id is None and not self.transport.is_closing():
            # The gRPC port also serves calls that are on their way. Other clients send those again elsewhere.
            self._last_stream_id = _MAX_STREAM_ID if self._is_grpc_port else self.h2.highest_inbound_stream_id
            self.flush()
            self.transport.write(GoAwayFrame(last_stream_id=self._last_stream_id).serialize())

    def _end(self) -> None:
        self.is_ending = True
        if not (self.streams or self.transport.get_write_buffer_size()):
            self.transport.abort()  # Closing TLS would wait for a close_notify that an idle client never sends.
        self.close_if_done()

    def _start_request(self, event: events.RequestReceived) -> None:
        request = (GrpcPortRequest if self._is_grpc_port else MainPortRequest)(self, event.stream_id, self._server)
        request.on_event(event)
        is_late = self._last_stream_id is not None and request.id > self._last_stream_id
        if is_late or len(self.streams) >= _MAX_RUNNING_REQUESTS:
            request.reset(ErrorCodes.REFUSED_STREAM)
            return
        if not request.parse(self._base_scope, has_body=not event.stream_ended):
            request.reset(ErrorCodes.PROTOCOL_ERROR)
            return
        if self._is_retiring and self.streams:
            self._send_goaway()
        self.streams[request.id], self._idle_seconds = request, 0
        request.task = self._server.start_task(request.run(self._app), Context())
        request.task.add_done_callback(lambda _: request.finish())
