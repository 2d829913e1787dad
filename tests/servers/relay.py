"""A faulty network between a client and a server on loopback."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self


class Relay:
    """Connect to `port` in place of the server's. It runs on the test's event loop, within `async with`."""

    def __init__(self, server_port: int) -> None:
        self._server_port = server_port
        self._links: set[asyncio.Task] = set()
        self._fault: tuple[bytes, bool, Callable[[], Awaitable[object]] | None] | None = None
        self.faults = 0

    async def __aenter__(self) -> Self:
        self._listener = await asyncio.start_server(self._link, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_) -> None:
        self._listener.close()
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    def lose_request(self, containing: bytes) -> None:
        self._fault = (containing, False, None)

    def lose_answer(self, to_request_containing: bytes, *, then: Callable[[], Awaitable[object]] | None = None) -> None:
        self._fault = (to_request_containing, True, then)

    async def _link(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        self._links.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
        doomed = []

        async def requests() -> None:
            while data := await from_client.read(65536):
                if self._fault and self._fault[0] in data:
                    (_, arrives, then), self._fault = self._fault, None
                    self.faults += 1
                    if not arrives:
                        continue
                    doomed.append(then)
                to_server.write(data)
            raise ConnectionError

        async def answers() -> None:
            while data := await from_server.read(65536):
                if not doomed:
                    to_client.write(data)
                elif then := doomed.pop():
                    await then()
            raise ConnectionError

        with suppress(asyncio.CancelledError):
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(requests())
                    group.create_task(answers())
            except* ConnectionError:
                pass
            finally:
                to_client.close()
                to_server.close()
