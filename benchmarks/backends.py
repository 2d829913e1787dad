"""Builds the command lines that start the functions which the benchmarks call.

Most of these functions are an nginx that sends a fixed response. The streaming benchmarks instead run this module as a
script, and it then acts as their server.
"""

import asyncio
import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

EVENTS_PER_STREAM = 2000
GIB = 1024**3
SLOW_BYTES_PER_SECOND = 100 * 1024**2

_NGINX_CONFIG = """daemon off; master_process off; pid nginx.pid; error_log stderr;
events { worker_connections 4096; }
http {
  access_log off; keepalive_requests 100000000;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  %s
}
"""


def _nginx_command(directory: Path, http_block: str) -> list[str]:
    """Create `directory` with an nginx configuration in it, and return a command that runs nginx on $PORT.

    The command must be run in `directory`.
    """
    directory.mkdir()
    (directory / "template").write_text(_NGINX_CONFIG % http_block)
    return ["sh", "-c", 'sed "s/@/$0/" template > nginx.conf && exec nginx -p . -c nginx.conf -e stderr', "$PORT"]


def static_kib_command(directory: Path) -> list[str]:
    """Create `directory`, and return a command to run there that answers every request with a fixed 1 KiB body."""
    return _nginx_command(directory, f"server {{ listen 127.0.0.1:@ backlog=4096; return 200 {'x' * 1024}; }}")


def static_chat_command(directory: Path) -> list[str]:
    """Create `directory`, and return a command to run there that serves a fixed, streamed chat completion.

    The response is about 1 KiB. Its events are a role, two pieces of text, the token usage and `[DONE]`.
    """
    common_fields = {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    deltas = [{"role": "assistant"}, {"content": "x" * 150}, {"content": "x" * 150}]
    reasons = [None, None, "stop"]
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
        for delta, reason in zip(deltas, reasons, strict=True)
    ]
    chunks.append({"choices": [], "usage": {"prompt_tokens": 250, "completion_tokens": 75, "total_tokens": 325}})
    events = "".join(f"data: {json.dumps(common_fields | chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    directives = f"default_type text/event-stream; return 200 '{events}';"
    return _nginx_command(directory, f"server {{ listen 127.0.0.1:@ backlog=4096; {directives} }}")


def proxy_command(directory: Path, port: int) -> list[str]:
    """Create `directory`, and return a command to run there that starts an nginx reverse proxy to local `port`."""
    upstream = f"upstream backend {{ server 127.0.0.1:{port}; keepalive 128; keepalive_requests 100000000; }}"
    directives = 'proxy_pass http://backend; proxy_http_version 1.1; proxy_set_header Connection "";'
    return _nginx_command(
        directory, f"{upstream} server {{ listen 127.0.0.1:@ backlog=4096; location / {{ {directives} }} }}"
    )


def streams_command(directory: Path) -> list[str]:
    """Create `directory`, and return the command that runs this module as the streaming server."""
    directory.mkdir()
    return [sys.executable, __file__]


def function_definition(directory: Path, command: list[str]) -> dict[str, str]:
    """Return the request body that registers `command` as a process function."""
    image = f"process://{directory}"
    return {"name": "bench", "inferenceUrl": "/", "containerImage": image, "containerArgs": shlex.join(command)}


async def _serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Serve one client connection.

    At /events it sends server-sent events, at /download it sends a 1 GiB body, and at /upload it slowly reads a 1 GiB
    request body.
    """
    event = b"28\r\ndata: " + b"x" * 32 + b"\n\n\r\n"
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        while path := (await reader.readuntil(b"\r\n\r\n")).split()[1]:
            if path == b"/events":
                writer.write(
                    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
                )
                for _ in range(EVENTS_PER_STREAM):
                    writer.write(event)
                    await writer.drain()
                writer.write(b"0\r\n\r\n")
            elif path == b"/download":
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % GIB)
                for _ in range(1024):
                    writer.write(bytes(GIB // 1024))
                    await writer.drain()
            else:
                for _ in range(1024 if path == b"/upload" else 0):
                    await reader.readexactly(GIB // 1024)
                    await asyncio.sleep(GIB / 1024 / SLOW_BYTES_PER_SECOND)
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
    writer.close()


async def _main() -> None:
    server = await asyncio.start_server(_serve_connection, "127.0.0.1", int(os.environ["PORT"]), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main())
