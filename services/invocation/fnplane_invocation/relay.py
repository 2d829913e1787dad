"""One HTTP request at a door, and the call or poll that answers it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from opentelemetry.trace import Span
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fnplane_core.clients.api import Route
from fnplane_core.errors import DomainError
from fnplane_core.identity import Principal
from fnplane_core.loops import background
from fnplane_core.service.client import UPGRADE
from fnplane_core.service.websocket_frames import POLICY_VIOLATION
from fnplane_invocation import responses
from fnplane_invocation.directory import Target
from fnplane_relay.dispatcher import Call, Poll
from fnplane_relay.frames import Chunk, Head, Headers
from fnplane_relay.link import Broken

_CLOSING_SECONDS = 2


class CallerGone(Exception):
    pass


class Relay:
    is_billed = True
    caller: Principal | None = None
    polled: tuple[Target, bool] | None = None
    """The version that a poll is for, and whether that is another account's."""
    revoked: DomainError | None = None
    """Why its caller may not go on."""
    on_revoked: Callable[[], object] | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send, headers: dict[bytes, bytes]) -> None:
        self.scope = scope
        self.receive = receive
        self.headers = headers
        self.arrived = time.monotonic()
        self.request_id = b""
        """Set once the call is queued. Refusals before that carry none."""
        self.route: Route | None = None
        self.account = ""
        """The caller's, once it has a route."""
        self.answered = False
        """An instance has begun its answer."""
        self.failed = False
        """For a failure that `status` may not show."""
        self.names_version = True
        self.on_close: Callable[[], object] | None = None
        self.span: Span | None = None
        self.status = 0
        """What the caller has been sent."""
        self.is_pending = False
        """The call has answered 202 and goes on, so its outcome is counted when its result is stored."""
        self.send = send
        self._stream: Call | Poll
        self._attached = False
        self._listener: asyncio.Task[None] | None = None

    @property
    def generation(self) -> int:
        """How many deleted accounts had the id of the caller's account before."""
        return self.caller.generation if self.caller else 0

    @property
    def access(self) -> tuple[Target, bool] | None:
        if route := self.route:
            return Target(route.function_id, route.version_id), route.account != self.account
        return self.polled

    def end(self, error: DomainError) -> None:
        """End the request, whose caller has lost the right to it. Its reader gets `error`."""
        if self.status == 101:
            self.scope[UPGRADE].close(POLICY_VIOLATION, str(error), within=_CLOSING_SECONDS)
        elif self.revoked is None:
            self.revoked = error
            if self._attached:
                self._stream.close(error)
            if self.on_revoked:
                self.on_revoked()

    async def start_of_body(self) -> tuple[bytes, bool]:
        """A body of known length is waited for, so that a small one costs no second message. A chunked one is not."""
        if b"transfer-encoding" in self.headers:
            return b"", False
        message = await self.receive()
        if message["type"] != "http.request":
            raise CallerGone
        return message["body"], not message["more_body"]

    def attach(self, stream: Call | Poll) -> None:
        if self.revoked:
            raise self.revoked
        if self._listener and self._listener.done():  # Between polls, it ends only when the caller has left.
            raise CallerGone
        self._stream, self._attached = stream, True

    def detach(self) -> None:
        """End the call, so that another can take its place."""
        if self._listener and self._listener.done():
            raise CallerGone
        self.close()
        self._listener = None

    def listen(self, rest: bytes = b"") -> None:
        """Begin passing on what is left of the request, `rest` if it was read already, and watching the caller."""
        if self._listener is None:
            self._listener = asyncio.create_task(self._listen_and_write(rest) if rest else self._listen())

    async def head(self) -> Head:
        head = await self._stream.read()
        assert isinstance(head, Head)
        self.answered = True
        return head

    def body(self, head: Head) -> AsyncIterator[bytes]:
        return self._stream.body(head)

    async def pass_on(self, head: Head) -> None:
        """Send the answer as it comes."""
        send = self.send
        headers = responses.answer_headers(head.status, head.headers, self.request_id)
        self.status = head.status
        await send({"type": "http.response.start", "status": head.status, "headers": headers})
        chunk: Chunk = head
        while not chunk.end:
            await send({"type": "http.response.body", "body": chunk.body, "more_body": True})
            chunk = await self.next()
        await send({"type": "http.response.body", "body": chunk.body})

    async def begin(self, status: int, headers: Headers) -> None:
        self.status = status
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, body: bytes, *, end: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": body, "more_body": not end})

    async def respond(self, response: Response) -> None:
        """Send an answer of our own."""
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
        if self._listener:
            self._listener.cancel()

    async def next(self) -> Chunk:
        return await self._stream.read()

    async def _listen_and_write(self, rest: bytes) -> None:
        """Both at once, as a queued call cannot be written to, and its caller may leave meanwhile."""

        async def write() -> None:
            with suppress(Broken, DomainError, CallerGone):
                await self._stream.write(rest, True)

        async with background(write()):
            await self._listen()

    async def _listen(self) -> None:
        with suppress(Broken, DomainError):
            while (message := await self.receive())["type"] == "http.request":
                if isinstance(self._stream, Call):
                    await self._stream.write(message["body"], not message["more_body"])
            self._stream.close(CallerGone())
