"""The state of one HTTP request at a frontend, and its link to the call or poll that serves it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from opentelemetry.trace import Span
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fnplane_contracts.errors import DomainError
from fnplane_contracts.routing import Route
from fnplane_core.identity import Principal
from fnplane_core.loops import background
from fnplane_core.server.connection_info import UPGRADE
from fnplane_core.server.websocket_frames import POLICY_VIOLATION
from fnplane_invocation.pipeline import responses
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_relay.dispatcher import Call, Poll
from fnplane_relay.protocol.frames import Chunk, Headers, ResponseStart
from fnplane_relay.protocol.link import CallAborted

CLIENT_CLOSED_REQUEST = 499
"""The status under which metrics count a request whose client disconnected before it got a response."""
_WEBSOCKET_CLOSE_SECONDS = 2


class CallerDisconnected(Exception):
    """Raised when the client disconnects before its response is complete."""


class RequestContext:
    """One client request: its ASGI channels, its caller and route, and the call or poll that serves it."""

    is_billed = True
    caller: Principal | None = None
    polled: tuple[CallTarget, bool] | None = None
    """For a poll: the version that is polled, and whether it belongs to another account."""
    revoked: DomainError | None = None
    """The reason why the caller lost access during the request, if it did."""
    on_revoked: Callable[[], object] | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send, headers: dict[bytes, bytes]) -> None:
        self.scope = scope
        self.receive = receive
        self.headers = headers
        self.arrived = time.monotonic()
        self.request_id = b""
        """The request id, which is set once the call is submitted. Earlier rejections have no request id."""
        self.route: Route | None = None
        self.account = ""
        """The caller's account, which is set once a route has been chosen."""
        self.instance_responded = False
        """Whether an instance has started to respond."""
        self.failed = False
        """Whether the request failed in a way that `status` may not show, such as an error in mid-stream."""
        self.names_version = True
        self.on_close: Callable[[], object] | None = None
        self.span: Span | None = None
        self.status = 0
        """The HTTP status that was sent to the caller, or 0 if none has been sent yet."""
        self.is_pending = False
        """Whether the call returned 202 and is still running. Its outcome is then counted when its result is stored."""
        self.send = send
        self._stream: Call | Poll
        self._attached = False
        self._watcher: asyncio.Task[None] | None = None

    @property
    def generation(self) -> int:
        """The number of deleted accounts that previously had the id of the caller's account."""
        return self.caller.generation if self.caller else 0

    @property
    def access(self) -> tuple[CallTarget, bool] | None:
        """The version that the request uses and whether it belongs to another account, or None if not yet known."""
        if route := self.route:
            return CallTarget(route.function_id, route.version_id), route.account != self.account
        return self.polled

    def revoke(self, error: DomainError) -> None:
        """End the request because its caller has lost access. Code that is reading the response gets `error`."""
        if self.status == 101:
            self.scope[UPGRADE].close(POLICY_VIOLATION, str(error), within=_WEBSOCKET_CLOSE_SECONDS)
        elif self.revoked is None:
            self.revoked = error
            if self._attached:
                self._stream.close(error)
            if self.on_revoked:
                self.on_revoked()

    async def read_first_chunk(self) -> tuple[bytes, bool]:
        """Return the first part of the request body, and whether that is all of it.

        This waits for a body of known length, so that a small body needs no second bus message. It does not wait for a
        chunked body.
        """
        if b"transfer-encoding" in self.headers:
            return b"", False
        message = await self.receive()
        if message["type"] != "http.request":
            raise CallerDisconnected
        return message["body"], not message["more_body"]

    def attach(self, stream: Call | Poll) -> None:
        """Set the call or poll that serves this request. Raises if the caller has disconnected or lost access."""
        if self.revoked:
            raise self.revoked
        # Between polls, the watcher ends only if the caller has disconnected.
        if self._watcher and self._watcher.done():
            raise CallerDisconnected
        self._stream, self._attached = stream, True

    def detach(self) -> None:
        """Close the current call, so that a retry can be attached."""
        if self._watcher and self._watcher.done():
            raise CallerDisconnected
        self.close()
        self._watcher = None

    def watch_client(self, rest: bytes = b"") -> None:
        """Start forwarding the rest of the request body and watching for a disconnect, unless already started.

        `rest` is the remainder of the body, if it has already been read.
        """
        if self._watcher is None:
            self._watcher = asyncio.create_task(
                self._write_and_watch(rest) if rest else self._forward_until_disconnect()
            )

    async def read_response_start(self) -> ResponseStart:
        response_start = await self._stream.read()
        assert isinstance(response_start, ResponseStart)
        self.instance_responded = True
        return response_start

    def body(self, response_start: ResponseStart) -> AsyncIterator[bytes]:
        return self._stream.body(response_start)

    async def stream_response(self, response_start: ResponseStart) -> None:
        """Stream the function's response to the caller as it arrives."""
        send = self.send
        headers = responses.response_headers(response_start.status, response_start.headers, self.request_id)
        self.status = response_start.status
        await send({"type": "http.response.start", "status": response_start.status, "headers": headers})
        chunk: Chunk = response_start
        while not chunk.end:
            await send({"type": "http.response.body", "body": chunk.body, "more_body": True})
            chunk = await self.read_chunk()
        await send({"type": "http.response.body", "body": chunk.body})

    async def start_response(self, status: int, headers: Headers) -> None:
        self.status = status
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, body: bytes, *, end: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": body, "more_body": not end})

    async def respond(self, response: Response) -> None:
        """Send a response that the platform generated, adding the request id headers if there is a request id."""
        self.status = response.status_code
        if self.request_id:
            response.raw_headers += responses.call_headers(self.status, self.request_id)
        await response(self.scope, self.receive, self.send)

    def close(self) -> None:
        if on_close := self.on_close:
            self.on_close = None
            on_close()
        if self._attached:
            self._stream.close()
        if self._watcher:
            self._watcher.cancel()

    async def read_chunk(self) -> Chunk:
        return await self._stream.read()

    async def _write_and_watch(self, rest: bytes) -> None:
        """Write the rest of the body while watching for a disconnect.

        The two run concurrently, because writing blocks while the call is queued and the caller may leave in that time.
        """

        async def write() -> None:
            with suppress(CallAborted, DomainError, CallerDisconnected):
                await self._stream.write(rest, True)

        async with background(write()):
            await self._forward_until_disconnect()

    async def _forward_until_disconnect(self) -> None:
        with suppress(CallAborted, DomainError):
            while (message := await self.receive())["type"] == "http.request":
                if isinstance(self._stream, Call):
                    await self._stream.write(message["body"], not message["more_body"])
            self._stream.close(CallerDisconnected())
