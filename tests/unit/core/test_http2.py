"""Tests of an HTTP/2 client and server joined by a socket pair."""

import asyncio
import socket

import pytest
from h2.events import RequestReceived

from fnplane_core.net.http2 import STREAM_WINDOW, Connection, Stream, StreamBroken
from tests.support.waiting import eventually

REQUEST_HEADERS = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"localhost"), (b":path", b"/")]


class Server(Connection):
    def on_event(self, event):
        if isinstance(event, RequestReceived):
            self.streams[event.stream_id] = Stream(self, event.stream_id)
        super().on_event(event)


@pytest.mark.parametrize("size", [1, STREAM_WINDOW // 2, STREAM_WINDOW])
async def test_data_sent_before_a_reset_is_read_and_then_reading_fails(size):
    client, server = Connection(client=True), Server(client=False)
    for end, wire in zip((client, server), socket.socketpair(), strict=True):
        await asyncio.get_running_loop().create_connection(lambda end=end: end, sock=wire)
    try:
        sending = client.streams[1] = Stream(client, 1)
        sending.send_headers(REQUEST_HEADERS, False)
        await sending.write(bytes(size), False)
        sending.close()
        await eventually(lambda: server.streams and server.streams[1].error)
        assert await server.streams[1].read() == (bytes(size), False)
        with pytest.raises(StreamBroken, match="CANCEL"):
            await server.streams[1].read()
    finally:
        client.transport.abort()
        server.transport.abort()
