"""Tests of how the gateway's reverse proxy connects to a service."""

import asyncio
import socket

import httpx2 as httpx

from fnplane_launcher.gateway.proxy import ServiceProxy
from tests.support.plane import ok, refused
from tests.support.servers import make_certificates
from tests.support.waiting import DEADLINE


async def get(proxy):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(proxy)) as http:
        return await http.get("http://gateway/")


async def test_a_single_url_is_tried_again_as_it_may_stand_for_several_replicas(tmp_path):
    files = make_certificates(tmp_path)

    def drop_a_connection_and_answer_the_next():
        listener.accept()[0].close()
        with files.server_context().wrap_socket(listener.accept()[0], server_side=True) as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\nconnection: close\r\n\r\nyes")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(DEADLINE)
        proxy = ServiceProxy("api", f"https://127.0.0.1:{listener.getsockname()[1]}", files.client_context())
        response, _ = await asyncio.gather(get(proxy), asyncio.to_thread(drop_a_connection_and_answer_the_next))
    assert ok(response) == b"yes"
    refused(await get(proxy), 503, "No replica of the api service can be reached")
