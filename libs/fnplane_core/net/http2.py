"""The HTTP/2 stream and connection classes, which both the client code and the server code use.

The `h2` library does the framing. This module adds asynchronous waiting, and bounds the memory and the time that a
peer can take.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError, StreamClosedError
from h2.settings import SettingCodes, Settings
from hpack import Decoder, Encoder, HeaderTuple, HPACKDecodingError
from hyperframe.frame import ContinuationFrame, Frame, GoAwayFrame, HeadersFrame, PushPromiseFrame, SettingsFrame

from fnplane_core.net.backlog import Backlog, Usage

Headers = list[tuple[bytes, bytes]]

STREAM_WINDOW = 512 * 1024
MAX_STREAMS = 256
_CONNECTION_WINDOW = 16 * STREAM_WINDOW
_MAX_UNSENT_BYTES = 16 * STREAM_WINDOW
_MAX_UNPARSED_BYTES = 64 * 1024
_MAX_HEADER_BYTES = H2Connection.DEFAULT_MAX_HEADER_LIST_SIZE
_MAX_HEADER_TABLE_BYTES = 4096
_PREFACE_BYTES, _FRAME_HEADER_BYTES = 24, 9
_KNOWN_SETTINGS = frozenset(SettingCodes)
_LOCAL_SETTINGS = {
    SettingCodes.ENABLE_PUSH: 0,
    SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    SettingCodes.MAX_HEADER_LIST_SIZE: _MAX_HEADER_BYTES,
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
        self.received_bytes = self.sent_bytes = 0
        self.error: str | None = None
        self._connection = connection
        self._body = bytearray()
        self._window_used = STREAM_WINDOW - connection.first_window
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
        # Even an empty read gives back the window that padding used.
        while not any(body_and_end := self.read_nowait()):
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
                self.sent_bytes += size
                connection.blocked.pop(self, None)
                connection.flush()
            else:
                connection.blocked[self] = None
                await self.wait_for_change()
        if end and trailers:
            self.send_headers(trailers, True)
        elif end and not self.sent_all:
            self._require_open()
            h2.end_stream(self.id)
            self.sent_all = True
            connection.flush()

    def close(self, code: ErrorCodes = ErrorCodes.CANCEL) -> None:
        """Reset the stream with `code` if it is still open, and remove it from its connection."""
        self.reset(code)
        self._connection.blocked.pop(self, None)
        self._connection.remove_stream(self)

    def reset(self, code: ErrorCodes) -> None:
        """Mark the stream as broken, and tell the peer unless the stream has already ended in both directions."""
        if not (self.error or (self.sent_all and self.received_all)):
            with suppress(StreamClosedError):  # The frame that is being handled may have closed it.
                self._connection.h2.reset_stream(self.id, code)
            self._connection.flush()
        self.fail("the stream was closed")

    def fail(self, reason: str) -> None:
        """Mark the stream as broken, so that waiting on it or writing to it raises `StreamBroken`."""
        self.error = self.error or reason
        self.wake()

    def wake(self) -> bool:
        """Wake the tasks that are waiting for a change. Return False if they have been woken already."""
        was_waiting = not self._changed.is_set()
        self._changed.set()
        return was_waiting

    async def wait_for_change(self) -> None:
        """Wait for the stream's next event or window update. Raise `StreamBroken` if it is already broken."""
        self._require_open()
        self._changed.clear()
        await self._changed.wait()

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._body += event.data
            self.received_bytes += len(event.data)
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


class _PlainEncoder(Encoder):
    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        """Encode headers without Huffman coding, for which `hpack` takes quadratic time."""
        return super().encode(headers, huffman)


class _BoundedDecoder(Decoder):
    def decode(self, data: bytes, raw: bool = False) -> Iterable[HeaderTuple]:
        self._size_updates = 0
        return super().decode(data, raw)

    def _update_encoding_context(self, data: bytes | memoryview) -> int:
        """Apply a change of the header table's size. RFC 7541 allows two in a block, and `hpack` any number."""
        self._size_updates += 1
        if self._size_updates > 2:
            raise HPACKDecodingError("Too many changes of the table's size")
        return super()._update_encoding_context(data)


class _H2Connection(H2Connection):
    MAX_CLOSED_STREAMS = 4 * MAX_STREAMS

    def __init__(self, config: H2Configuration) -> None:
        super().__init__(config)
        self.encoder, self.decoder = _PlainEncoder(), _BoundedDecoder(_MAX_HEADER_BYTES)

    def skip_length_check(self, stream_id: int) -> None:
        """Leave it to the caller to compare a body with its `Content-Length`. `h2` would end the whole connection."""
        self.streams[stream_id]._expected_content_length = None

    def _receive_settings_frame(self, frame: SettingsFrame) -> tuple[list[Frame], list[events.Event]]:
        """Apply a peer's settings, without letting them take memory.

        `h2` would keep every unknown setting, let the header table grow to any size, and list each change of that size.
        """
        settings = frame.settings = {code: value for code, value in frame.settings.items() if code in _KNOWN_SETTINGS}
        if settings.get(SettingCodes.HEADER_TABLE_SIZE, 0) > _MAX_HEADER_TABLE_BYTES:
            settings[SettingCodes.HEADER_TABLE_SIZE] = _MAX_HEADER_TABLE_BYTES
        result = super()._receive_settings_frame(frame)
        if len(sizes := self.encoder.table_size_changes) > 2:
            sizes[:] = min(sizes), sizes[-1]
        return result

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        """Handle a GOAWAY frame without closing the connection, so that open streams can finish.

        In HTTP/2, GOAWAY only forbids new streams. The `h2` library would treat it as the end of the connection.
        """
        event = events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


class Connection(asyncio.Protocol):
    """An HTTP/2 connection, for either end.

    Each stream has its own flow control window, and the connection's window is always refilled, so a stalled stream
    does not block the others. A stream's window is `first_window` bytes until the stream is first read.

    Frames are parsed in the turns that `backlog` gives, because a few bytes can cost `h2` milliseconds.
    """

    def __init__(self, *, client: bool, backlog: Backlog | None = None, first_window: int = STREAM_WINDOW) -> None:
        # Outbound headers have already been parsed, and rejecting one part way would corrupt the HPACK state.
        self.h2 = _H2Connection(H2Configuration(client_side=client, validate_outbound_headers=False))
        self.h2.local_settings = Settings(client, _LOCAL_SETTINGS | {SettingCodes.INITIAL_WINDOW_SIZE: first_window})
        self.first_window = first_window
        self.blocked: dict[Stream, None] = {}
        """The streams that are waiting to write. The one that has waited longest is first, so none is starved."""
        self.streams: dict[int, Stream] = {}
        self.transport: asyncio.Transport
        self.is_writable = True
        self.is_ending = False
        """Whether the connection accepts no new streams, and closes after the last open one."""
        self._backlog = backlog or Backlog()
        self._usage = Usage()
        self._unparsed = bytearray()
        self._awaits_preface = not client
        self._header_block_bytes = 0
        self._is_read_paused = self._is_lost = self._is_invalid = False
        self._loss: Exception | None = None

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
            self._wake_blocked()
        elif isinstance(event, events.ConnectionTerminated):
            self.is_ending = True
            self.close_if_done()

    def on_closed(self, error: Exception | None) -> None:
        """Handle the end of the connection. Every frame that arrived before it has been handled."""
        self._fail_all("it closed the connection before the end of its answer")

    def _wake_blocked(self) -> None:
        self._backlog.wake_ups += sum(stream.wake() for stream in self.blocked)

    def _fail_all(self, reason: str) -> None:
        self.is_ending = True
        for stream in self.streams.values():
            stream.fail(reason)

    def _refill_window(self) -> None:
        if (window := self.h2.inbound_flow_control_window) < _CONNECTION_WINDOW // 2:
            self.h2.increment_flow_control_window(_CONNECTION_WINDOW - window)

    def _next_frame_size(self) -> int:
        """Return the size of the next frame or of the preface, or 0 if more of it has to arrive first."""
        data = self._unparsed
        size = _PREFACE_BYTES if self._awaits_preface else _FRAME_HEADER_BYTES + int.from_bytes(data[:3])
        # A frame that is too large is refused by its header, where `h2` would first buffer all of it.
        is_too_large = size > _FRAME_HEADER_BYTES + self.h2.max_inbound_frame_size
        return size if len(data) >= (_FRAME_HEADER_BYTES if is_too_large else size) else 0

    def _parse_frame(self, size: int) -> None:
        frame, length = self._unparsed[:size], size - _FRAME_HEADER_BYTES
        del self._unparsed[:size]
        if self._awaits_preface:
            self._awaits_preface = False
        elif length > self.h2.max_inbound_frame_size:
            self._refuse(ErrorCodes.FRAME_SIZE_ERROR)
        elif frame[3] in (HeadersFrame.type, PushPromiseFrame.type):
            self._header_block_bytes = length
        elif frame[3] == ContinuationFrame.type:
            self._header_block_bytes += length
            if self._header_block_bytes > _MAX_HEADER_BYTES:  # `h2` would decode a megabyte before it noticed.
                self._refuse(ErrorCodes.ENHANCE_YOUR_CALM)
        for event in self.h2.receive_data(frame):
            self.on_event(event)

    def _refuse(self, code: ErrorCodes) -> None:
        self.h2.close_connection(code)
        raise ProtocolError(code.name)

    def _take_turn(self, until: float) -> int:
        try:
            while size := self._next_frame_size():
                self._parse_frame(size)
                if time.monotonic() > until:
                    break
            self._refill_window()
        except ProtocolError:
            self._is_invalid = True
            self._unparsed.clear()
            self._fail_all("it does not speak valid HTTP/2")
            self.flush()
            self.transport.close()
        self.flush()
        if not self._is_lost and self.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.transport.abort()  # The peer provokes replies but reads none.
        self._parse_on()
        return len(self._unparsed) if self._next_frame_size() else 0

    def _parse_on(self) -> None:
        if self._next_frame_size():
            self._backlog.add(self._take_turn, self._usage, len(self._unparsed))
        elif self._is_lost:
            self.on_closed(self._loss)
        must_pause = len(self._unparsed) > _MAX_UNPARSED_BYTES
        if must_pause != self._is_read_paused and not self.transport.is_closing():
            self._is_read_paused = must_pause
            (self.transport.pause_reading if must_pause else self.transport.resume_reading)()

    # The asyncio.Protocol callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]  # uvloop's transports are not subclasses.
        self.h2.initiate_connection()
        self._refill_window()
        self.flush()

    def data_received(self, data: bytes) -> None:
        if not self._is_invalid:
            self._unparsed += data
            self._parse_on()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_ending, self._is_lost, self._loss = True, True, exc
        self._parse_on()

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        self._wake_blocked()
