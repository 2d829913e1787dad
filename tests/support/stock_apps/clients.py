"""Calls an app with its own client. It takes the kind of app, a token and URLs, and prints the results as JSON."""

import asyncio
import json
import socket
import sys
from pathlib import Path

kind, token, *urls = sys.argv[1:]
headers = {"Authorization": f"Bearer {token}"}
resolve = socket.getaddrinfo


def resolve_localhost(host, *arguments, **options):
    """Resolve `*.localhost` to loopback, as browsers and curl do, and as glibc alone does not."""
    is_local = (host.decode() if isinstance(host, bytes) else host).endswith(".localhost")
    return resolve("127.0.0.1" if is_local else host, *arguments, **options)


def use_gradio(url):
    from gradio_client import Client

    client = Client(url, headers=headers, verbose=False)
    shouts = [client.predict("hi", api_name="/shout") for _ in range(3)]
    client.close()
    return [[text, Path(file).read_text()] for text, file in shouts]


async def use_mcp(url):
    import httpx2
    from mcp import Client
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    async def pids(mode):
        async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
            is_sse = url.endswith("/sse")
            transport = sse_client(url, headers) if is_sse else streamable_http_client(url, http_client=http)
            async with Client(transport, mode=mode) as client:
                return [(await client.call_tool("pid")).structured_content["result"] for _ in range(4)]

    # Only the protocol's older versions have sessions.
    return {"sessions": await asyncio.gather(*(pids("legacy") for _ in range(6))), "newest": await pids("auto")}


socket.getaddrinfo = resolve_localhost
print(json.dumps([use_gradio(url) if kind == "gradio" else asyncio.run(use_mcp(url)) for url in urls]))
