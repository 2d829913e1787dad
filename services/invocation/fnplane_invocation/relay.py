"""Carrying one call between an ASGI connection and the dispatcher."""

import asyncio
from contextlib import suppress

from starlette.types import Receive, Scope, Send

from fnplane_core.errors import DomainError
from fnplane_invocation import responses
from fnplane_relay.dispatcher import Call
from fnplane_relay.frames import Head
from fnplane_relay.link import Broken


class CallerGone(Exception):
    pass


class Relay:
    def __init__(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        self._call = call
        self._scope = scope
        self._receive = receive
        self._send = send
        self._listener: asyncio.Task[None] | None = None

    def listen(self) -> None:
        """Begin passing on the rest of the request, and watching for the caller to leave."""
        if self._listener is None:
            self._listener = asyncio.create_task(self._listen())

    async def answer(self) -> None:
        """Send the answer as it comes. A failure after its head cuts the connection, so that it cannot look whole."""
        call, send, request_id = self._call, self._send, self._call.id.encode()
        started = False
        try:
            chunk = await call.read()
            assert isinstance(chunk, Head)
            headers = responses.answer_headers(chunk.status, chunk.headers, request_id)
            await send({"type": "http.response.start", "status": chunk.status, "headers": headers})
            started = True
            while not chunk.end:
                await send({"type": "http.response.body", "body": chunk.body, "more_body": True})
                chunk = await call.read()
            await send({"type": "http.response.body", "body": chunk.body})
        except CallerGone:
            pass
        except (Broken, DomainError) as error:
            if not started:
                await responses.failure(error, self._scope["path"], request_id)(self._scope, self._receive, send)
        finally:
            call.close()
            if self._listener:
                self._listener.cancel()

    async def _listen(self) -> None:
        with suppress(Broken, DomainError):
            while (message := await self._receive())["type"] == "http.request":
                await self._call.write(message["body"], not message["more_body"])
            self._call.close(CallerGone())
