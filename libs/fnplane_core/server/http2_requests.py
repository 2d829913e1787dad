"""HTTP/2 streams that an app sees as ASGI's `receive` and `send`.

On the main port, a request behaves as it does in HTTP/1.1. On the gRPC port, it behaves as gRPC needs.
"""

import asyncio
import logging
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from h2 import events
from h2.errors import ErrorCodes
from starlette.types import ASGIApp, Message, Scope

from fnplane_core.net import http2
from fnplane_core.server.connection_info import ENDLESS
from fnplane_core.server.problem_details import problem_response
from fnplane_core.server.response_headers import CONTROL_BYTES, TOKEN, checked_headers
from fnplane_core.server.state import CUT_OFF_MESSAGE, FAILED_MESSAGE, MAX_HEADERS, ServerState

log = logging.getLogger(__name__)

_IDLE_STREAM_SECONDS = 3
_ERROR_RESPONSE_SECONDS = 1
_MAX_RESPONSE_HEADERS = 1000  # Compressing headers is slow.
_STOPPING_TRAILERS = [(b"grpc-status", b"14"), (b"grpc-message", b"The server is stopping. Call again.")]
# `h2` accepts methods and paths that HTTP/1.1 cannot carry, and the request may be forwarded over HTTP/1.1.
_REQUEST_LINE = re.compile(rb"(?!CONNECT )[A-Z-]+ /[!-~]*|OPTIONS \*")


class Request(http2.Stream, ABC):
    """What requests on both ports have in common."""

    def __init__(self, connection: http2.Connection, id: int, server: ServerState) -> None:
        super().__init__(connection, id)
        self.scope: dict[str, Any] = {}
        self.task: asyncio.Task[None] | None = None
        self._server = server
        self._response_headers: http2.Headers = []
        """The response's status and headers, from when the app gives them until they are sent."""
        self._body_bytes_left: int | None = None
        self._has_read_all = self._wants_no_body = self._is_writing = False

    def parse(self, base_scope: Scope, *, has_body: bool) -> bool:
        """Build the request's ASGI scope. Return False if the request is malformed."""
        header_map = dict(self.headers)
        method, target = header_map[b":method"], header_map.get(b":path", b"")
        headers = [header for header in self.headers if not header[0].startswith(b":") and header[0] != b"host"]
        headers.append((b"host", header_map.get(b":authority") or header_map.get(b"host", b"")))
        names, values = zip(*headers, strict=True)
        text = b"".join(values)
        if not (
            _REQUEST_LINE.fullmatch(b"%b %b" % (method, target))
            and TOKEN.fullmatch(b"".join(names))
            and len(text.translate(None, CONTROL_BYTES)) == len(text)
            and names.count(b"content-length") <= 1
        ):
            return False
        path, _, query = target.partition(b"#")[0].partition(b"?")
        self._wants_no_body = method == b"HEAD"
        self._body_bytes_left = int(header_map[b"content-length"]) if b"content-length" in header_map else None
        self._connection.h2.skip_length_check(self.id)
        self.scope = {
            **base_scope,
            "http_version": "2",
            "method": method.decode(),
            "path": unquote(path),
            "raw_path": path,
            "query_string": query,
            "headers": headers,
        }
        return True

    @abstractmethod
    async def run(self, app: ASGIApp) -> None:
        """Run the app for this request."""

    @abstractmethod
    def watch(self, timeout: int) -> None:
        """End the stream if it has waited too long for its client. Call this once a second."""

    def finish(self) -> None:
        """Close the stream, as the app has returned. An unfinished response is reset, so it cannot look complete."""
        self.task = None
        self.close(ErrorCodes.NO_ERROR if self.sent_all else ErrorCodes.INTERNAL_ERROR)

    def drain(self) -> None:
        """Reset the stream if its response would never end, as the server is stopping."""
        if ENDLESS in self.scope:
            self.reset(ErrorCodes.CANCEL)

    def on_event(self, event: events.Event) -> None:
        left = self._body_bytes_left
        if left is not None and isinstance(event, events.DataReceived):
            left = self._body_bytes_left = left - len(event.data)
        if left and (left < 0 or isinstance(event, events.StreamEnded)):
            self.reset(ErrorCodes.PROTOCOL_ERROR)
        else:
            super().on_event(event)

    def _hold_head(self, status: int, headers: http2.Headers) -> None:
        if len(headers) > _MAX_RESPONSE_HEADERS:
            raise ValueError(f"The response has more than {_MAX_RESPONSE_HEADERS} headers.")
        self._response_headers = [(b":status", b"%d" % status), *headers]

    async def _send_body(self, body: bytes, end: bool, trailers: http2.Headers | None = None) -> None:
        headers, self._response_headers, self._is_writing = self._response_headers, [], True
        try:
            with suppress(http2.StreamBroken):
                if headers:
                    self.send_headers(headers, end and not body and not trailers)
                await self.write(body, end, trailers)
        finally:
            self._is_writing = False


class MainPortRequest(Request):
    """A request that an app cannot tell from one in HTTP/1.1, except by its version.

    If the client resets the stream, the app is not cancelled, which could stop it between two writes to a store. It
    receives `http.disconnect` instead.
    """

    def __init__(self, connection: http2.Connection, id: int, server: ServerState) -> None:
        super().__init__(connection, id, server)
        self._has_started = self._is_refused = self._expects_continue = False
        self._response_bytes_left: int | None = None
        self._stalled_seconds = 0
        self._last_progress: object = None

    def parse(self, base_scope: Scope, *, has_body: bool) -> bool:
        if not super().parse(base_scope, has_body=has_body):
            return False
        if has_body:
            self._expects_continue = dict(self.headers).get(b"expect", b"").lower() == b"100-continue"
            if self._body_bytes_left is None:
                self.scope["headers"].append((b"transfer-encoding", b"chunked"))
        return True

    async def run(self, app: ASGIApp) -> None:
        if self.error:
            return
        if sum(not name.startswith(b":") for name, _ in self.headers) > MAX_HEADERS:
            await self._fail(431, f"A request may have {MAX_HEADERS} headers.")
            return
        try:
            await app(self.scope, self.receive, self.send)
            if not (self._has_started or self.error):
                log.error("A request got no response", extra={"path": self.scope["path"]})
        except asyncio.CancelledError:
            await self._fail(500, CUT_OFF_MESSAGE)
            raise
        except Exception:
            log.exception("A request failed")
        await self._fail(500, FAILED_MESSAGE)

    async def _fail(self, status: int, detail: str) -> None:
        """Respond with an error, unless a response has begun."""
        if not (self._has_started or self.error):
            with suppress(TimeoutError):
                async with asyncio.timeout(_ERROR_RESPONSE_SECONDS):
                    await problem_response(status, detail, self.scope["path"])(self.scope, self.receive, self.send)

    async def receive(self) -> Message:
        with suppress(http2.StreamBroken):
            if self._expects_continue and not self._has_started:
                self.send_headers([(b":status", b"100")], False)
            self._expects_continue = False
            while not (self.sent_all or self.error):
                if not self._has_read_all:
                    body, self._has_read_all = self.read_nowait()
                    if body or self._has_read_all:
                        return {"type": "http.request", "body": body, "more_body": not self._has_read_all}
                await self.wait_for_change()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self.sent_all or self.error:
            return
        if message["type"] != ("http.response.body" if self._has_started else "http.response.start"):
            raise RuntimeError(f"The app sent {message['type']} out of order.")
        if not self._has_started:
            self._start(message["status"], message.get("headers", ()))
            return
        body, end = b"" if self._wants_no_body else message.get("body", b""), not message.get("more_body")
        if self._response_bytes_left is not None:
            self._response_bytes_left -= len(body)
            if self._response_bytes_left < 0 or (end and self._response_bytes_left):
                raise RuntimeError("The response's body does not have the length that its Content-Length gives.")
        await self._send_body(bytes(body), end)
        if end:
            self.wake()

    def _start(self, status: int, headers: http2.Headers) -> None:
        if not 200 <= status <= 599:
            raise ValueError(f"{status} is not the status of a final response.")
        headers, length, _ = checked_headers(headers)  # `h2` removes the other headers that only HTTP/1.1 has.
        if length is not None and status != 204:
            headers.append((b"content-length", b"%d" % length))
        self._hold_head(status, [(b"date", self._server.date), *headers])
        self._has_started, self._is_refused = True, status >= 300
        self._wants_no_body = self._wants_no_body or status in (204, 304)
        self._response_bytes_left = None if self._wants_no_body else length
        self._server.flush_soon(self)

    def flush_head(self) -> None:
        headers, self._response_headers = self._response_headers, []
        if headers and not self.error:
            self.send_headers(headers, False)

    def finish(self) -> None:
        """Close the stream, unless the client is still sending a body that the app has left unread.

        That body is read and thrown away. A reset would be allowed, but httpx then loses the response.
        """
        self.task = None
        if self.sent_all and not (self.received_all or self.error):
            self.read_nowait()
        else:
            super().finish()

    def on_event(self, event: events.Event) -> None:
        if self._is_refused and self._body_bytes_left and isinstance(event, events.StreamEnded):
            # curl ends an upload early when it sees such a status, and still wants the rest of the response. The app
            # is never told that the body has ended, so it cannot take it for a whole one.
            self._body_bytes_left, self._has_read_all = None, True
        super().on_event(event)
        # If this frame has ended the stream, `h2` has closed it already, and `StreamEnded` is the next event.
        if self.scope and not self.task and not getattr(event, "stream_ended", None):
            self.finish()

    def watch(self, timeout: int) -> None:
        progress = self._progress()
        is_stalled = progress is not None and progress == self._last_progress
        self._stalled_seconds, self._last_progress = self._stalled_seconds + 1 if is_stalled else 0, progress
        if self._stalled_seconds >= timeout:
            self.reset(ErrorCodes.NO_ERROR if self.sent_all else ErrorCodes.CANCEL)
            if not self.task:
                self.close()

    def _progress(self) -> object:
        """Return a value that stays the same while the client is stalled, or None if nothing is waiting for it."""
        if not self.task:
            return "discarding"
        if self._is_writing:
            return "reading", self.sent_bytes
        if self.received_all or self._expects_continue or self._body:
            return None
        return "body", self.received_bytes


class GrpcPortRequest(Request):
    """A request on the gRPC port.

    The app can send trailers by adding the key `trailers` to the last ASGI message of its response. When the client
    resets the stream, the task that serves it is cancelled.
    """

    def __init__(self, connection: http2.Connection, id: int, server: ServerState) -> None:
        super().__init__(connection, id, server)
        self._has_responded = self._awaits_response = False
        self._quiet_seconds = 0

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self.scope, self.receive, self.send)
        except Exception:
            log.exception("A request failed")

    async def receive(self) -> Message:
        with suppress(http2.StreamBroken):
            while self._has_read_all:
                await self.wait_for_change()
            body, self._has_read_all = await self.read()
            return {"type": "http.request", "body": body, "more_body": not self._has_read_all}
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # Hold the headers until the first body message, as gRPC cares whether they end the stream.
            self._hold_head(message["status"], message.get("headers", ()))
            return
        body = b"" if self._wants_no_body else message.get("body", b"")
        self._has_responded = True
        self._awaits_response = self._awaits_response and not body
        await self._send_body(body, not message.get("more_body"), message.get("trailers"))
        self._quiet_seconds = 0

    def watch(self, timeout: int) -> None:
        """End this stream if the server is stopping and this is an idle gRPC stream.

        A stream is idle if, for a few seconds, it has only been waiting for the client's next message.
        """
        self._quiet_seconds += 1
        is_busy = self.received_all or self.sent_all or self._awaits_response or self._is_writing or self.error
        if self._server.is_draining and not is_busy and self._quiet_seconds > _IDLE_STREAM_SECONDS and self._is_grpc:
            headers = [] if self._has_responded else [(b":status", b"200"), (b"content-type", b"application/grpc")]
            self.send_headers(headers + _STOPPING_TRAILERS, True)
            self.reset(ErrorCodes.NO_ERROR)

    @property
    def _is_grpc(self) -> bool:
        return dict(self.headers).get(b"content-type", b"").partition(b"+")[0] == b"application/grpc"

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._awaits_response = True
        super().on_event(event)

    def fail(self, reason: str) -> None:
        if self.task and not self.error:
            self.task.cancel()
        super().fail(reason)
