"""A request's body, read ahead so that a caller's leaving is noticed while it waits."""

import asyncio
from contextlib import suppress

from starlette.types import Receive

from fnplane_invocation.relay import CallerGone
from fnplane_relay.bindings import BoundCall, Unbound
from fnplane_relay.frames import CHUNK_BYTES
from fnplane_relay.link import Broken


class Upload:
    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._body = bytearray()
        self._has_ended = False
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()

    async def listen(self) -> None:
        """Raises `CallerGone` in the end."""
        while (message := await self._receive())["type"] == "http.request":
            self._body += message["body"]
            self._has_ended = not message["more_body"]
            self._has_news.set()
            while len(self._body) >= CHUNK_BYTES and not self._has_ended:
                self._has_room.clear()
                await self._has_room.wait()
        raise CallerGone

    def take(self) -> tuple[bytes, bool]:
        body = bytes(self._body[:CHUNK_BYTES])
        del self._body[:CHUNK_BYTES]
        self._has_room.set()
        return body, self._has_ended and not self._body

    async def pass_to(self, call: BoundCall) -> None:
        """Send what was not in the call's first chunk. How the call went is for its reader to say."""
        end = call.request.end
        with suppress(Broken, Unbound):
            while not end:
                await call.until_admitted()
                while not (self._body or self._has_ended):
                    self._has_news.clear()
                    await self._has_news.wait()
                body, end = self.take()
                await call.write(body, end)
