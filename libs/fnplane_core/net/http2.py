"""The HTTP/2 stream and connection classes, which both the client code and the server code use.

The `h2` library does the framing. This module adds asynchronous waiting, and bounds the buffered data.
"""

import asyncio
from collections.abc import Iterable

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame

Headers = list[tuple[bytes, bytes]]

STREAM_WINDOW = 512 * 1024
_MAX_STREAMS = 256
_CONNECTION_WINDOW = 16 * STREAM_WINDOW
_MAX_UNSENT_BYTES = 16 * STREAM_WINDOW
_LOCAL_SETTINGS = {
    SettingCodes.ENABLE_PUSH: 0,
    SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
    SettingCodes.MAX_CONCURRENT_STREAMS: _MAX_STREAMS,
    SettingCodes.MAX_HEADER_LIST_SIZE: H2Connection.DEFAULT_MAX_HEADER_LIST_SIZE,
}


class StreamBroken(Exception):
    """The stream was reset, or its connection was lost."""


class Stream:
    """One HTTP/2 request and its response. One asyncio task may write to the stream while another reads."""

    def __init__(self, connection: "Connection", id: int) -> None:
        self.id = id
        self.headers: Headers = []
        self.trailers: Headers = []
        self.received_all = self.sent_all = False
        self.error: str | None = None
        self._connection = connection
        self._body = bytearray()
        self._window_used = 0
        self._changed = asyncio.Event()

    async def wait_for_headers(self) -> None:
        while not self.headers:
            await self.wait_for_change()

    def read_nowait(self) -> tuple[bytes, bool]:
        """Return the body bytes received since the last read, and whether the body has ended.

        The peer's flow control window is reopened only here, so a slow reader slows the sender.
        """
        body, self._body = bytes(self._body), bytearray()
        if self._window_used >= STREAM_WINDOW // 4 and not (self.received_all or self.error):
            self._connection.h2.increment_flow_control_window(self._window_used, self.id)
            self._window_used = 0
            self._connection.flush()
        return body, self.received_all

    async def read(self) -> tuple[bytes, bool]:
        """Wait for body bytes or the end of the body. Return the bytes, and whether the body has ended."""
        while not any(
            body_and_end := self.read_nowait()
        ):  # Even an empty read gives back the window that padding used.
            await self.wait_for_change()
        return body_and_end

    def send_headers(self, headers: Headers, end: bool) -> None:
        self._require_open()
        self._connection.h2.send_headers(self.id, headers, end)
        self.sent_all = end
        self._connection.flush()

    async def write(self, body: bytes, end: bool, trailers: Headers | None = None) -> None:
        """Send body bytes, waiting for flow control. With `end`, finish the stream, with any trailers."""
        connection, h2, sent = self._connection, self._connection.h2, 0
        while sent < len(body):
            self._require_open()
            size = min(len(body) - sent, h2.local_flow_control_window(self.id), h2.max_outbound_frame_size)
            if size > 0 and connection.is_writable:
                self.sent_all = end and not trailers and sent + size == len(body)
                h2.send_data(self.id, body[sent : sent + size], self.sent_all)
                sent += size
                connection.flush()
            else:
                await self.wait_for_change()
        if end and trailers:
            self.send_headers(trailers, True)
        elif end and not self.sent_all:
            self._require_open()
            h2.end_stream(self.id)
            self.sent_all = True
            connection.flush()

    def close(self, code: ErrorCodes = ErrorCodes.CANCEL) -> None:
        """Close the stream, and reset it with `code` unless it has already ended in both directions."""
        if not (self.error or (self.sent_all and self.received_all)):
            self._connection.h2.reset_stream(self.id, code)
            self._connection.flush()
        self.fail("the stream was closed")
        self._connection.remove_stream(self)

    def fail(self, reason: str) -> None:
        """Mark the stream as broken, so that waiting on it or writing to it raises `StreamBroken`."""
        self.error = self.error or reason
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    async def wait_for_change(self) -> None:
        """Wait for the stream's next event or window update. Raise `StreamBroken` if it is already broken."""
        self._require_open()
        self._changed.clear()
        await self._changed.wait()

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._body += event.data
            self._window_used += event.flow_controlled_length
        elif isinstance(event, events.RequestReceived | events.ResponseReceived):
            self.headers = _as_tuples(event.headers)
        elif isinstance(event, events.TrailersReceived):
            self.trailers = _as_tuples(event.headers)
        elif isinstance(event, events.StreamEnded):
            self.received_all = True
        elif isinstance(event, events.StreamReset):
            self.fail(f"it reset the stream with {getattr(event.error_code, 'name', event.error_code)}")
        self.wake()

    def _require_open(self) -> None:
        if self.error:
            raise StreamBroken(self.error)


def _as_tuples(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name, value) for name, value in headers]


class _GracefulH2Connection(H2Connection):
    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        """Handle a GOAWAY frame without closing the connection, so that open streams can finish.

        In HTTP/2, GOAWAY only forbids new streams. The `h2` library would treat it as the end of the connection.
        """
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Connection(asyncio.Protocol):
    """An HTTP/2 connection, for either end.

    Each stream has its own flow control window, and the connection's window is always refilled, so a stalled stream
    does not block the others.
    """

    def __init__(self, *, client: bool) -> None:
        # Outbound headers have already been parsed, and rejecting one part way would corrupt the HPACK state.
        self.h2 = _GracefulH2Connection(H2Configuration(client_side=client, validate_outbound_headers=False))
        self.h2.local_settings = Settings(client, _LOCAL_SETTINGS)
        self.streams: dict[int, Stream] = {}
        self.transport: asyncio.Transport
        self.is_writable = True
        self.is_ending = False
        """Whether the connection accepts no new streams, and closes after the last open one."""

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self.transport.is_closing():
            self.transport.write(data)

    def remove_stream(self, stream: Stream) -> None:
        self.streams.pop(stream.id, None)
        self.close_if_done()

    def close_if_done(self) -> None:
        if self.is_ending and not self.streams:
            self.transport.close()

    def on_event(self, event: events.Event) -> None:
        if stream := self.streams.get(getattr(event, "stream_id", 0)):
            stream.on_event(event)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._wake_all()
        elif isinstance(event, events.ConnectionTerminated):
            self.is_ending = True
            self.close_if_done()

    def _wake_all(self) -> None:
        for stream in self.streams.values():
            stream.wake()

    def _fail_all(self, reason: str) -> None:
        self.is_ending = True
        for stream in self.streams.values():
            stream.fail(reason)

    def _refill_window(self) -> None:
        if (window := self.h2.inbound_flow_control_window) < _CONNECTION_WINDOW // 2:
            self.h2.increment_flow_control_window(_CONNECTION_WINDOW - window)

    # The asyncio.Protocol callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]  # uvloop's transports are not subclasses.
        self.h2.initiate_connection()
        self._refill_window()
        self.flush()

    def data_received(self, data: bytes) -> None:
        try:
            for event in self.h2.receive_data(data):
                self.on_event(event)
            self._refill_window()
        except ProtocolError:
            self._fail_all("it does not speak valid HTTP/2")
            self.flush()
            self.transport.close()
        self.flush()
        if self.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:  # The peer provokes replies but reads none.
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail_all("it closed the connection before the end of its answer")

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        self._wake_all()
