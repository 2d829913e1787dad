"""The state of one client's HTTP request while it is served, whether it calls a function or polls for a result."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from opentelemetry.trace import Span
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fnplane_contracts.errors import DomainError
from fnplane_contracts.routing import Route
from fnplane_core.identity import Principal
from fnplane_core.loops import background
from fnplane_core.pacing import OWNER
from fnplane_core.server.connection_info import UPGRADE
from fnplane_core.server.websocket_frames import POLICY_VIOLATION
from fnplane_core.service.budget import BodyBudget, Reservation, too_large_error
from fnplane_invocation.pipeline import responses
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_relay.dispatcher import Call, Poll
from fnplane_relay.protocol.frames import Chunk, Headers, ResponseStart
from fnplane_relay.protocol.link import CallAborted

CLIENT_CLOSED_REQUEST = 499
"""The status under which metrics count a request whose client disconnected before it got a response."""
BUFFER_SETTING = "FNPLANE_MAX_BUFFERED_BYTES"
_WEBSOCKET_CLOSE_SECONDS = 2
_UNAUTHENTICATED_BYTES = 4096


class CallerDisconnected(Exception):
    """Raised when the client disconnects before its response is complete."""


@dataclass(slots=True, eq=False)
class RequestContext:
    """The state of one client request while it is being served.

    It holds the request's ASGI `receive` and `send`, the caller's identity, and the function version that was chosen.
    It also holds the stream from which the instance's response is read. That stream belongs either to a new call, or to
    a poll for the result of an earlier call.
    """

    scope: Scope
    receive: Receive
    send: Send
    headers: dict[bytes, bytes]
    arrived: float = field(default_factory=time.monotonic)
    is_billed: bool = True
    caller: Principal | None = None
    identity_headers: Headers = field(init=False)
    """The headers that tell a function who the caller is. They are set together with `caller`."""
    request_id: bytes = b""
    """The request id, which is set once the call is submitted. Earlier rejections have no request id."""
    route: Route | None = None
    first_route: Route | None = None
    """The version that the call was first assigned to. A later call in a sticky session has none."""
    account: str = ""
    """The caller's account. It is empty until a function version has been chosen for the call."""
    polled: tuple[CallTarget, bool] | None = None
    """For a poll: the earlier call's version, and whether an account other than the caller's owns it."""
    status: int = 0
    """The HTTP status that was sent to the caller, or 0 if none has been sent yet.

    In two cases it is set to a status that was never sent, only for the metrics to record. If the caller disconnects
    early, it becomes `CLIENT_CLOSED_REQUEST`. If a gRPC call fails, it becomes the HTTP status that matches the error.
    """
    instance_responded: bool = False
    failed: bool = False
    """Whether the request failed in a way that `status` may not show, such as an error in mid-stream."""
    is_pending: bool = False
    """Whether this request started a slow call, and fnplane responded 202 because the call is still running.

    The metrics then count the call's outcome later, when its result is stored, and not when this request ends. This is
    False for a poll, and for a 202 that the function itself sent.
    """
    revoked: DomainError | None = None
    """The reason why the caller lost access during the request, if it did."""
    on_revoked: Callable[[], object] | None = None
    on_submitted: Callable[[], object] | None = None
    """Runs when the call has passed every check and limit, and is queued or sent to an instance."""
    on_close: Callable[[], object] | None = None
    span: Span | None = None
    stream: Call | Poll = field(init=False)
    _attached: bool = False
    budget: BodyBudget = field(init=False)
    reservation: Reservation | None = None
    _watcher: asyncio.Task[None] | None = None

    @property
    def generation(self) -> int:
        """A number that distinguishes the caller's account from deleted accounts that had the same id.

        An account's id can be reused after the account is deleted. This counts how often that has happened to the id,
        and so is usually 0.
        """
        return self.caller.generation if self.caller else 0

    @property
    def access(self) -> tuple[CallTarget, bool] | None:
        """The function version that the request uses, and whether an account other than the caller's owns it.

        This is None until the version is known.
        """
        if route := self.route:
            return CallTarget(route.function_id, route.version_id), route.account != self.account
        return self.polled

    def revoke(self, error: DomainError) -> None:
        """End the request because its client has lost access, for example because its API key was revoked.

        Any code that is waiting for the function's response is interrupted, and sees `error` as the reason. An open
        WebSocket is instead closed with code 1008 (policy violation).
        """
        if self.status == 101:
            self.scope[UPGRADE].close(POLICY_VIOLATION, str(error), within=_WEBSOCKET_CLOSE_SECONDS)
        elif self.revoked is None:
            self.revoked = error
            if self._attached:
                self.stream.close(error)
            if self.on_revoked:
                self.on_revoked()

    async def read_body(
        self, limit: int, admit: Callable[[], Awaitable[object]], *, unadmitted_bytes: int = _UNAUTHENTICATED_BYTES
    ) -> bytes:
        """Read the whole request body, and count it against the caller's share of memory until the request ends.

        Raises `TooLarge` if it exceeds `limit` bytes, and `Overloaded` if there is no room for it.

        `admit` checks that the body is worth reading. It is skipped for a body of at most `unadmitted_bytes`, because
        NVCF reports a malformed body before a missing credential or an unknown function.
        """
        expected = int(self.headers.get(b"content-length", 0))
        if expected > limit:
            raise too_large_error(limit, BUFFER_SETTING)
        is_chunked = not expected and (b"transfer-encoding" in self.headers or self.scope["http_version"] == "2")
        if expected <= _UNAUTHENTICATED_BYTES and not is_chunked:  # Its connection takes more memory than this.
            body, end = await self.read_first_chunk()
            while not end:
                more, end = await self.read_first_chunk()
                body += more
            return body
        if expected > unadmitted_bytes or not self.caller or is_chunked:
            await admit()
        return await self.reserve().read(self._request_chunks(), expected, limit, BUFFER_SETTING)

    def reserve(self, size: int = 0) -> Reservation:
        """Count `size` more bytes against the caller's share of memory until the request ends, or raise `Overloaded`.

        From now on, long work for this request also counts against the caller's share of time.
        """
        if self.reservation is None:
            assert self.caller
            self.reservation = Reservation(self.budget, self.caller.account)
            OWNER.set(self.caller.account)
        self.reservation.add(size)
        return self.reservation

    async def _request_chunks(self) -> AsyncIterator[bytes]:
        while (message := await self.receive())["type"] == "http.request":
            yield message["body"]
            if not message["more_body"]:
                return
        raise CallerDisconnected

    async def read_first_chunk(self) -> tuple[bytes, bool]:
        """Return the first part of the request body, and whether that part is the whole body.

        If the body has a known length, wait for its first part. A small body can then travel to the instance in the
        same bus message as the headers. If the body uses chunked encoding, return empty bytes at once.
        """
        if b"transfer-encoding" in self.headers:
            return b"", False
        message = await self.receive()
        if message["type"] != "http.request":
            raise CallerDisconnected
        return message["body"], not message["more_body"]

    def attach(self, stream: Call | Poll) -> None:
        """Record `stream` as the source of this HTTP request's response.

        `stream` is either a function call, or a poll for the result of an earlier call. Raises an error if the caller
        has already disconnected or lost access.
        """
        if self.revoked:
            raise self.revoked
        # Between polls, the watcher ends only if the caller has disconnected.
        if self._watcher and self._watcher.done():
            raise CallerDisconnected
        self.stream, self._attached = stream, True

    def detach(self) -> None:
        """Close the current attempt to call the function, but keep the client's HTTP request open for a retry.

        Raises `CallerDisconnected` if the client has already disconnected.
        """
        if self._watcher and self._watcher.done():
            raise CallerDisconnected
        self.close()
        self._watcher = None

    def watch_client(self, rest: bytes | memoryview = b"") -> None:
        """Start a background task that forwards the rest of the client's request body to the function.

        The task also notices if the client disconnects. This method does nothing if the task was already started. If
        the rest of the body has already been read from the client, pass it as `rest`.
        """
        if self._watcher is None:
            self._watcher = asyncio.create_task(
                self._write_and_watch(rest) if rest else self._forward_until_disconnect()
            )

    async def read_response_start(self) -> ResponseStart:
        response_start = await self.stream.read()
        assert isinstance(response_start, ResponseStart)
        self.instance_responded = True
        return response_start

    def body(self, response_start: ResponseStart) -> AsyncIterator[bytes]:
        return self.stream.body(response_start)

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
        """Send a response that comes from fnplane itself and not from the function, such as an error or a redirect.

        If the call has been given a request id, the `nvcf-reqid` and `nvcf-status` headers are added.
        """
        self.status = response.status_code
        if self.request_id:
            response.raw_headers += responses.call_headers(self.status, self.request_id)
        await response(self.scope, self.receive, self.send)

    def close(self) -> None:
        if on_close := self.on_close:
            self.on_close = None
            on_close()
        if self._attached:
            self.stream.close()
        if self._watcher:
            self._watcher.cancel()

    async def read_chunk(self) -> Chunk:
        self.watch_client()
        return await self.stream.read()

    async def _write_and_watch(self, rest: bytes | memoryview) -> None:
        """Forward the rest of the request body to the function, while watching for the caller to disconnect.

        The two run concurrently, because forwarding blocks while the call is queued, and the caller may leave in that
        time.
        """

        async def write() -> None:
            with suppress(CallAborted, DomainError, CallerDisconnected):
                await self.stream.write(rest, True)

        async with background(write()):
            await self._forward_until_disconnect()

    async def _forward_until_disconnect(self) -> None:
        with suppress(CallAborted, DomainError):
            while (message := await self.receive())["type"] == "http.request":
                if isinstance(self.stream, Call):
                    await self.stream.write(message["body"], not message["more_body"])
            self.stream.close(CallerDisconnected())
