"""Tests of HTTP requests to a server that resets each connection at once."""

import asyncio
import socket
import struct

import httpx2 as httpx
import pytest
import uvloop

from fnplane_core.net.uvloop_resets import report_early_resets
from tests.support.waiting import eventually


class ResettingLoop(uvloop.Loop):
    """An event loop on which every outgoing connection is reset by its server before the client can use it."""

    async def create_connection(self, protocol_factory, *arguments, **options):
        transport, protocol = await super().create_connection(protocol_factory, *arguments, **options)
        with self.listener.accept()[0] as accepted:
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await eventually(transport.is_closing)
        await asyncio.sleep(0)  # The transport releases its socket one loop iteration later.
        return transport, protocol


def test_connection_that_is_reset_as_it_opens_is_a_connect_error():
    async def request(port):
        async with httpx.AsyncClient(trust_env=False) as http:
            await http.get(f"http://127.0.0.1:{port}")

    report_early_resets()
    with socket.create_server(("127.0.0.1", 0)) as listener, asyncio.Runner(loop_factory=ResettingLoop) as runner:
        runner.get_loop().listener = listener
        with pytest.raises(httpx.ConnectError, match="reset by peer"):
            runner.run(request(listener.getsockname()[1]))
