"""A proxy for version 4 of Cassandra's protocol that can drop or time out one request, or drop its response."""

import asyncio
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, Self

# The stream id, which a response shares with its request, and the length of the body.
_HEADER = struct.Struct("!2xhxi")
# An error's body: the code for a read timeout, an empty message, LOCAL_QUORUM, 0 of 1 responses, and no data.
_READ_TIMEOUT = struct.pack("!iHHii?", 0x1200, 0, 6, 0, 1, False)


class _Fault(NamedTuple):
    containing: bytes
    reaches_server: bool
    then: Callable[[], Awaitable[object]] | None = None
    error: bytes = b""


class CassandraProxy:
    """A proxy in front of one Cassandra node. Clients connect to `port` instead of the node's port.

    The proxy runs on the test's event loop, inside `async with`.
    """

    def __init__(self, server_port: int) -> None:
        self._server_port = server_port
        self._links: set[asyncio.Task] = set()
        self._fault: _Fault | None = None
        self._passing = asyncio.Event()
        """An event that is set while the proxy forwards requests. While it is clear, requests wait.

        A test can have the proxy drop a response, and then run a callback. The event is clear until both have happened,
        so that the client's retry reaches Cassandra only after the callback.
        """
        self._passing.set()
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
        """Drop the next request that contains these bytes."""
        self._fault = _Fault(containing, reaches_server=False)

    def time_out_read(self, containing: bytes) -> None:
        """Answer the next request that contains these bytes with Cassandra's own error for a read that timed out."""
        self._fault = _Fault(containing, reaches_server=False, error=_READ_TIMEOUT)

    def lose_response(
        self, to_request_containing: bytes, *, then: Callable[[], Awaitable[object]] | None = None
    ) -> None:
        """Forward the next request that contains these bytes to Cassandra, but drop its response.

        `then` is an optional async callback. It runs after Cassandra has responded, and before any retry is forwarded.
        """
        self._fault = _Fault(to_request_containing, reaches_server=True, then=then)

    async def _link(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        self._links.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
        responses_to_drop: dict[int, _Fault] = {}

        async def requests() -> None:
            while True:
                stream, frame = await _read_frame(from_client)
                await self._passing.wait()
                if (fault := self._fault) and fault.containing in frame:
                    self._fault = None
                    self.faults += 1
                    if fault.error:
                        to_client.write(_error_frame(stream, fault.error))
                    if not fault.reaches_server:
                        continue
                    responses_to_drop[stream] = fault
                    self._passing.clear()
                to_server.write(frame)

        async def responses() -> None:
            while True:
                stream, frame = await _read_frame(from_server)
                if fault := responses_to_drop.pop(stream, None):
                    if fault.then:
                        await fault.then()
                    self._passing.set()
                else:
                    to_client.write(frame)

        with suppress(asyncio.CancelledError):
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(requests())
                    group.create_task(responses())
            except* (ConnectionError, asyncio.IncompleteReadError):
                pass
            finally:
                to_client.close()
                to_server.close()


def _error_frame(stream: int, body: bytes) -> bytes:
    version, flags, opcode = 0x84, 0, 0
    return struct.pack("!BBhBi", version, flags, stream, opcode, len(body)) + body


async def _read_frame(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    header = await reader.readexactly(_HEADER.size)
    stream, length = _HEADER.unpack(header)
    return stream, header + await reader.readexactly(length)
