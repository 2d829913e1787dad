"""Listening, and stopping gracefully."""

import asyncio
import gc
import os
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from fnplane_core.errors import Misconfigured
from fnplane_core.loops import background, repeat
from fnplane_core.service.connections import Connection

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 95  # Longer than the pools of common proxies, which otherwise send into a closing connection.


def bind(host: str, port: int, option: str = "--port") -> socket.socket:
    """Take the port before anything else starts, so that a clash changes nothing."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise Misconfigured(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --host or {option}."
        ) from None


def stop_requested() -> asyncio.Event:
    """An event that SIGINT or SIGTERM sets. A second SIGINT ends the process at once."""
    event = asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        if event.is_set() and number is signal.SIGINT:
            os._exit(128 + number)
        event.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    return event


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process has more to stop than this server, so signals are its affair.


@asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    *,
    grace: int,
    lame_duck: int = 0,
    patience: int = 60,
) -> AsyncIterator[None]:
    """Serve for as long as the block lasts and `lame_duck` seconds more, then give open requests `grace` to finish."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=grace,
        timeout_lame_duck=lame_duck,
        ssl_context_factory=(lambda *_: tls) if tls else None,
    )
    server = _Server(config)
    gc.freeze()  # What start-up has made lives for ever.

    async def close_stalled() -> None:
        for connection in list(server.server_state.connections):
            if isinstance(connection, Connection):
                connection.watch(patience)

    async with background(repeat("Watching connections", close_stalled, every=1)):
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await task
