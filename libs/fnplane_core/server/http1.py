"""The server's end of an HTTP/1.1 connection, on which it serves an ASGI app.

Every connection starts here. One whose first bytes are the HTTP/2 preface is handed over to `Http2Connection`.
"""

import asyncio
import logging
import math
import socket
import struct
import time
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from starlette.types import ASGIApp

from fnplane_core.net.backlog import Usage
from fnplane_core.server.connection_info import CLIENT, ENDLESS, ClientConnection
from fnplane_core.server.http1_exchange import BUFFER_BYTES, Exchange
from fnplane_core.server.http1_parser import MAX_HEAD_BYTES, Refusal, RequestParser
from fnplane_core.server.state import CUT_OFF_MESSAGE, FAILED_MESSAGE, KEEP_ALIVE_SECONDS, ServerState
from fnplane_core.server.upgrades import DISCONNECT_DELAY_SECONDS, WebSocketUpgrade
from fnplane_core.server.websocket_frames import SERVICE_RESTART

log = logging.getLogger(__name__)

_SLICE_BYTES = 4096  # The most that is parsed without looking at the clock.
_TURN_BYTES = 256 * 1024
_LINGER_SECONDS = 2
_TLS_CLOSE_SECONDS = 1
_WEBSOCKET_CLOSE_SECONDS = 5
_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_ASGI_VERSIONS = {"version": "3.0", "spec_version": "2.3"}
_NO_INPUT = memoryview(b"")


class Http1Connection(asyncio.Protocol):
    """Reads a connection's requests, and runs the app for one at a time.

    A request costs no timer, and usually no new task: the task that served one request waits for the next. If `client`
    is given, every request gets it in its scope, so that the app can see which requests share a connection.
    """

    def __init__(self, app: ASGIApp, server: ServerState, client: ClientConnection | None = None) -> None:
        self.server = server
        self.transport: asyncio.Transport
        self.unparsed = _NO_INPUT
        self.has_eof = self.is_write_paused = False
        self._app = app
        self._client = client
        self._base_scope: dict[str, Any]
        self._parser: RequestParser
        self._current: Exchange | None = None
        self._upgrade: WebSocketUpgrade | None = None
        self._idle_task: tuple[asyncio.Task[Any], asyncio.Future[Exchange | None]] | None = None
        self._usage = Usage()
        self._writable = asyncio.Event()
        self._is_ready = False
        """Whether nothing is waiting or out of the ordinary, so that a small read can be parsed as it arrives."""
        self._is_http1 = self._is_read_paused = self._is_closed = False
        self._discard_bytes_left: float | None = None
        """How much more input to throw away before closing. It is None until the last response has been written."""
        self._requests = self._write_resumes = self._stalled_seconds = self._quiet_seconds = 0
        self._last_progress: object = None

    # The asyncio.Protocol callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]  # uvloop's transports are not subclasses.
        peer, own = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        self._base_scope = {
            "type": "http",
            "asgi": _ASGI_VERSIONS,
            "http_version": "1.1",
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "client": peer and peer[:2],
            "server": own and own[:2],
            "root_path": "",
            # Each request replaces these. A copy of the dict then never has to grow.
            **dict.fromkeys(("method", "path", "raw_path", "query_string", "headers")),
            **({CLIENT: self._client} if self._client else {}),
        }
        self._parser = RequestParser(self._base_scope, partial(Exchange, self))
        self.server.connections.add(self)
        if self.server.is_closed:  # Its TLS handshake outlasted the port.
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        backlog, parser = self.server.backlog, self._parser
        if not (self._is_ready and len(data) <= _SLICE_BYTES and backlog.allowance > 0):
            self._buffer(data)
            return
        body_bytes = parser.body_bytes
        parser.feed(data)
        backlog.allowance -= len(data) - (parser.body_bytes - body_bytes)  # Body bytes cost next to nothing.
        if len(parser.requests) != 1 or self._current or parser.incoming or parser.handshake or parser.refusal:
            self.advance()
        else:
            self._serve(parser.requests.popleft())

    def eof_received(self) -> bool:
        """Tell the app that the client is gone, but still send whatever it responds.

        A client that has only closed its sending side looks the same as one that has left. TLS cannot stay half open.
        """
        self._pass_last_frames()
        self.has_eof = True
        if self._upgrade or not self._is_http1 or self._base_scope["scheme"] == "https":
            return False
        self.advance()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(self)
        self._pass_last_frames()
        self._is_closed, self._is_ready, self.unparsed = True, False, _NO_INPUT
        self._parser.close()
        self._end_idle_task()
        self.resume_writing()
        is_relaying = self._upgrade and self._current and not self._current.is_over
        if self._current:
            self._current.abandon()
        if self._upgrade:
            self._upgrade.connection_lost()
        self._current = self._upgrade = None
        if self._client and is_relaying:  # Closing ends the sticky session, which must not overtake the close frame.
            self.server.loop.call_later(DISCONNECT_DELAY_SECONDS, partial(self._client.close, broken=exc is not None))
        elif self._client:
            self._client.close(broken=exc is not None)

    def pause_writing(self) -> None:
        self.is_write_paused = True
        self._writable.clear()

    def resume_writing(self) -> None:
        self.is_write_paused = False
        self._write_resumes += 1
        self._writable.set()

    # Input.

    def _buffer(self, data: bytes) -> None:
        self._quiet_seconds = 0
        self.unparsed = memoryview(b"".join((self.unparsed, data)) if self.unparsed else data)
        if not self._is_http1:
            start = bytes(self.unparsed[: len(_HTTP2_PREFACE)])
            if start == _HTTP2_PREFACE:
                self._switch_to_http2()
            if _HTTP2_PREFACE.startswith(start):
                return
            self._is_http1 = True
        self.advance()

    def _pass_last_frames(self) -> None:
        """Give the app the rest of a WebSocket's input, as a closing page disconnects right after its close frame."""
        if self._upgrade and self.unparsed:
            data, self.unparsed = bytes(self.unparsed), _NO_INPUT
            self._upgrade.data_received(data)

    def _take_turn(self, until: float) -> int:
        """Parse buffered input, in a turn that the server's backlog gives."""
        data, parser, offset = self.unparsed, self._parser, 0
        if self.transport.is_closing():
            return 0
        if self._discard_bytes_left is not None:
            offset = len(data)
            self._discard_bytes_left -= offset
            if self._discard_bytes_left < 0:
                self.transport.abort()
        while offset < min(len(data), _TURN_BYTES) and not parser.refusal:
            if parser.requests and parser.requests[0] is not parser.incoming:
                break
            piece = data[offset : offset + _SLICE_BYTES]
            offset += len(piece)
            if self._upgrade:
                self._upgrade.data_received(bytes(piece))
            else:
                parser.feed(piece)
            if time.monotonic() > until or (self._upgrade and self._is_full):
                break
        self.unparsed = data[offset:] or _NO_INPUT
        self.advance()
        return len(self.unparsed) if self._may_parse else 0

    def advance(self) -> None:
        """Start the next request if its time has come, and parse and read on if there is room for more."""
        if self.transport.is_closing():
            return
        parser = self._parser
        if self._discard_bytes_left is None:
            parser.deliver_body()
            handshake, parser.handshake = parser.handshake, None
            if parser.requests and not self._current:
                exchange = parser.requests.popleft()
                if exchange is handshake and not self.unparsed:
                    self._upgrade = WebSocketUpgrade(self._app, exchange, self)
                self._serve(exchange)
            elif parser.refusal and self._current in (None, parser.incoming):
                self._refuse(parser.refusal)
                return
        if self.has_eof and self._current:
            self._current.wake()
        elif self.has_eof and not self.unparsed:
            self.transport.close()
            return

        may_parse = self._may_parse
        if may_parse and self.unparsed:
            self.server.backlog.add(self._take_turn, self._usage, len(self.unparsed))
        is_ordinary = self._discard_bytes_left is None and not (self._upgrade or self.has_eof)
        self._is_ready = may_parse and is_ordinary and not self.unparsed
        must_pause = self._is_full or len(self.unparsed) > BUFFER_BYTES
        if must_pause != self._is_read_paused and not self.has_eof:
            self._is_read_paused = must_pause
            (self.transport.pause_reading if must_pause else self.transport.resume_reading)()

    @property
    def _may_parse(self) -> bool:
        parser = self._parser
        return self._discard_bytes_left is not None or not (self._is_full or parser.requests or parser.refusal)

    @property
    def _is_full(self) -> bool:
        """Whether the app has to read some of a body before more of it is accepted."""
        exchange = self._current if self._upgrade else self._parser.incoming
        return exchange is not None and len(exchange.body) > BUFFER_BYTES and self._discard_bytes_left is None

    def _refuse(self, refusal: Refusal) -> None:
        broken = self._parser.incoming
        if broken and broken.is_over:  # Its response was sent before its body went wrong.
            self.end_response(keep_alive=False)
        else:
            unparsable = self._base_scope | {"method": "GET", "path": ""}
            (broken or Exchange(self, unparsable, keep_alive=False)).fail(refusal.status, refusal.detail)

    def _switch_to_http2(self) -> None:
        from fnplane_core.server.http2 import Http2Connection

        self.server.connections.discard(self)
        self._parser.close()
        successor = Http2Connection(self._app, self.server, self._base_scope)
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        successor.data_received(bytes(self.unparsed))

    # Running the app.

    def _serve(self, exchange: Exchange) -> None:
        self._current = exchange
        self._requests += 1
        idle, self._idle_task = self._idle_task, None
        if idle and not idle[1].done():
            idle[1].set_result(exchange)
        else:
            context = Context()
            self.server.start_task(self._run(exchange, context), context)

    async def _run(self, exchange: Exchange | None, context: Context) -> None:
        """Run the app for a request, and then for the connection's next ones, which costs less than a task for each.

        The task ends if a request leaves anything behind in it: a context variable, or a cancellation. An app that goes
        on working after its response delays nobody, because a request that finds no idle task gets a new one.
        """
        server, task = self.server, asyncio.current_task()
        assert task
        while exchange:
            app = self._upgrade if self._upgrade and exchange is self._current else self._app
            try:
                await app(exchange.scope, exchange.receive, exchange.send)
            except asyncio.CancelledError:
                exchange.fail(500, CUT_OFF_MESSAGE)
                raise
            except Exception:
                log.exception("A request failed")
                exchange.fail(500, FAILED_MESSAGE)
            if not exchange.is_over:
                self._end_unanswered(exchange)
            if self._idle_task or context or task.cancelling() or server.is_draining or self._is_closed:
                return
            exchange = None  # Free the request while the connection is idle.
            self._idle_task = task, server.loop.create_future()
            exchange = await self._idle_task[1]

    def _end_unanswered(self, exchange: Exchange) -> None:
        """End a request whose app has returned early. That is how an app cuts a response short."""
        if exchange.has_started or self.has_eof or self.transport.is_closing():
            exchange.cut()
        else:
            log.error("A request got no response", extra={"path": exchange.scope["path"]})
            exchange.fail(500, FAILED_MESSAGE)

    def _end_idle_task(self) -> None:
        if self._idle_task:
            (task, next_request), self._idle_task = self._idle_task, None
            self.server.tasks.discard(task)
            if not next_request.done():
                next_request.set_result(None)

    # Output.

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    async def wait_until_writable(self) -> None:
        while self.is_write_paused:
            await self._writable.wait()

    def end_response(self, keep_alive: bool) -> None:
        self._current, parser = None, self._parser
        if keep_alive:
            if not self._is_ready:
                self.advance()
        elif self.transport.is_closing():
            return
        elif parser.incoming or parser.requests or parser.refusal or parser.head_bytes or self.unparsed:
            # Closing while the client is sending would reset the connection, and could destroy the response.
            self._discard_bytes_left, self._quiet_seconds = MAX_HEAD_BYTES if parser.refusal else math.inf, 0
            if self.transport.can_write_eof():
                with suppress(OSError):
                    self.transport.write_eof()
            self.advance()
        else:
            self.transport.close()

    def cut(self, *, reset: bool) -> None:
        if reset and not self.transport.is_closing():
            with suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            self.transport.abort()
        else:
            self.transport.close()

    # What the server calls.

    def retire(self) -> None:
        if self._client:
            self._client.is_broken = True

    def drain(self) -> None:
        self.retire()
        self._end_idle_task()
        if self._upgrade:
            self._upgrade.close(
                SERVICE_RESTART, "The server is stopping. Connect again.", within=_WEBSOCKET_CLOSE_SECONDS
            )
        if self._current and ENDLESS in self._current.scope:
            self.transport.abort()

    def shutdown(self) -> None:
        self.drain()
        if self._current:
            self._current.keep_alive = False
            return
        self.transport.close()
        if not self.transport.get_write_buffer_size():
            # Closing TLS waits for the client's close_notify, which an idle client never sends.
            self.server.loop.call_later(_TLS_CLOSE_SECONDS, self.transport.abort)

    def watch(self, timeout: int) -> None:
        progress = self._progress()
        is_stalled = progress is not None and progress == self._last_progress
        self._stalled_seconds, self._last_progress = self._stalled_seconds + 1 if is_stalled else 0, progress
        self._quiet_seconds += 1
        if progress and progress[0] == "idle":
            if self._stalled_seconds >= KEEP_ALIVE_SECONDS:
                self.transport.close()
        elif self._stalled_seconds >= timeout:
            self.transport.abort()
        elif self._discard_bytes_left is not None and self._quiet_seconds > _LINGER_SECONDS:
            self.transport.close()

    def _progress(self) -> tuple[object, ...] | None:
        """Return a value that stays the same while the client is stalled, or None if nothing is waiting for it.

        The value changes when the client sends more of a request's body, or reads data that is waiting to be sent. It
        does not change while a head arrives, or the rest of a body whose response has been sent. Those get one timeout
        in total, however they trickle in.
        """
        parser, current = self._parser, self._current
        if unsent := self.transport.get_write_buffer_size():
            return "reading", unsent, self._write_resumes
        if not current:
            is_idle = self._requests and not (parser.head_bytes or parser.incoming or self._discard_bytes_left)
            return "idle" if is_idle else "head", self._requests
        if current.has_whole_body or current.expects_continue or self._is_read_paused or self.unparsed:
            return None
        return "body", self._requests, parser.body_bytes
