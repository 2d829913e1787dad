"""Reads a request's body into a buffer while the call is still waiting for an instance.

An ASGI app learns of a client's disconnect only by calling `receive`, which also returns the body. So the body must be
read early, or a disconnect would go unnoticed during the wait.
"""

import asyncio
from contextlib import suppress

from starlette.types import Receive

from fnplane_invocation.pipeline.context import CallerDisconnected
from fnplane_relay.dispatcher import CallRefused
from fnplane_relay.dispatcher.sessions import SessionCall
from fnplane_relay.protocol.frames import CHUNK_BYTES
from fnplane_relay.protocol.link import CallAborted


class UploadBuffer:
    """A buffer for the part of a request body that the client has sent and the function has not received yet.

    Once the buffer holds `CHUNK_BYTES`, reading from the client pauses until there is room again.
    """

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
        """Remove up to one chunk from the buffer.

        Return those bytes, and whether they are the end of the request body.
        """
        body = bytes(self._body[:CHUNK_BYTES])
        del self._body[:CHUNK_BYTES]
        self._has_room.set()
        return body, self._has_ended and not self._body

    async def forward_to(self, call: SessionCall) -> None:
        """Stream the rest of the request body to the function. The first chunk was sent when the call started.

        If the call fails, this returns without an error. The code that reads the call's response sees the same failure,
        and reports it.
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
