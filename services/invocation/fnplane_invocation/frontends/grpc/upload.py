"""Reads a request body ahead, so that a client disconnect is noticed while the call waits for an instance."""

import asyncio
from contextlib import suppress

from starlette.types import Receive

from fnplane_invocation.pipeline.context import CallerDisconnected
from fnplane_relay.dispatcher import CallRefused
from fnplane_relay.dispatcher.sessions import SessionCall
from fnplane_relay.protocol.frames import CHUNK_BYTES
from fnplane_relay.protocol.link import CallAborted


class UploadBuffer:
    """Buffers about one chunk of a request body between the client and the call."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._body = bytearray()
        self._has_ended = False
        self._has_data, self._has_room = asyncio.Event(), asyncio.Event()

    async def read_until_disconnect(self) -> None:
        """Read the body into the buffer, and raise `CallerDisconnected` when the client disconnects."""
        while (message := await self._receive())["type"] == "http.request":
            self._body += message["body"]
            self._has_ended = not message["more_body"]
            self._has_data.set()
            while len(self._body) >= CHUNK_BYTES and not self._has_ended:
                self._has_room.clear()
                await self._has_room.wait()
        raise CallerDisconnected

    def take(self) -> tuple[bytes, bool]:
        """Remove and return up to one chunk of the buffered body, and whether the body ends there."""
        body = bytes(self._body[:CHUNK_BYTES])
        del self._body[:CHUNK_BYTES]
        self._has_room.set()
        return body, self._has_ended and not self._body

    async def forward_to(self, call: SessionCall) -> None:
        """Send the part of the body that was not in the call's first chunk.

        Errors of the call are ignored here, because the reader of the response reports them.
        """
        end = call.request.end
        with suppress(CallAborted, CallRefused):
            while not end:
                await call.wait_until_admitted()
                while not (self._body or self._has_ended):
                    self._has_data.clear()
                    await self._has_data.wait()
                body, end = self.take()
                await call.write(body, end)
