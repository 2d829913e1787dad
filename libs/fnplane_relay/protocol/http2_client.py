"""A minimal cleartext HTTP/2 client, used to call gRPC functions."""

import asyncio

from h2 import events

from fnplane_core.net import http2
from fnplane_relay.protocol.frames import Headers
from fnplane_relay.protocol.http1_client import ConnectionBroken


class _Connection(http2.Connection):
    def __init__(self) -> None:
        super().__init__(client=True)
        self.settings_received = asyncio.Event()

    @property
    def has_capacity(self) -> bool:
        return not self.is_ending and len(self.streams) < self.h2.remote_settings.max_concurrent_streams

    def on_event(self, event: events.Event) -> None:
        self.settings_received.set()  # A server's first frame is SETTINGS, which has its limits.
        if isinstance(event, events.ConnectionTerminated):
            for stream_id, stream in self.streams.items():
                if stream_id > (event.last_stream_id or 0):
                    stream.fail("it was closing the connection, and did not take the call")
        super().on_event(event)

    def on_closed(self, error: Exception | None) -> None:
        super().on_closed(error)
        self.settings_received.set()


class Http2Channel:
    """HTTP/2 connections to one address. Another is opened only when the server's limit on streams requires it."""

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._connections: list[_Connection] = []
        self._connecting = asyncio.Lock()

    async def request(self, method: str, target: bytes, headers: Headers, end: bool) -> http2.Stream:
        """Open a stream and send the request headers. An `OSError` proves that nothing reached the function."""
        async with self._connecting:
            connection = next((it for it in self._connections if it.has_capacity), None) or await self._connect()
        stream_id = connection.h2.get_next_available_stream_id()
        stream = connection.streams[stream_id] = http2.Stream(connection, stream_id)
        authority = f"{self._host}:{self._port}".encode()
        pseudo_headers = [
            (b":method", method.encode()),
            (b":scheme", b"http"),
            (b":authority", authority),
            (b":path", target),
        ]
        stream.send_headers([*pseudo_headers, (b"te", b"trailers"), *headers], end)
        return stream

    def close(self) -> None:
        while self._connections:
            self._connections.pop().transport.abort()

    async def _connect(self) -> _Connection:
        _, connection = await asyncio.get_running_loop().create_connection(_Connection, self._host, self._port)
        self._connections = [*(it for it in self._connections if not it.transport.is_closing()), connection]
        await connection.settings_received.wait()
        if not connection.has_capacity:
            connection.transport.abort()
            raise ConnectionBroken("it does not speak HTTP/2, which gRPC needs")
        return connection
