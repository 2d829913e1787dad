"""Listening, and stopping gracefully."""

import asyncio
import gc
import os
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp

from fnplane_core.errors import Misconfigured
from fnplane_core.loops import background, repeat
from fnplane_core.service.connections import Connection, EitherConnection

_BACKLOG = 4096
_OPEN_FILES = 2**17  # Functions inherit it, and some programs close every possible descriptor when they start.
_KEEP_ALIVE_SECONDS = 95  # Longer than the pools of common proxies, which otherwise send into a closing connection.


def bind(host: str, port: int, option: str = "--port") -> socket.socket:
    """Take the port before anything else starts, so that a clash changes nothing."""
    _allow_open_files()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise Misconfigured(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --host or {option}."
        ) from None


def _allow_open_files() -> None:
    """Each waiting caller is an open file, and most systems begin with a limit far below that of a queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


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


class Http2Port(NamedTuple):
    """A second port, which serves HTTP/2 as well and stops together with the first."""

    app: ASGIApp
    listener: socket.socket
    tls: ssl.SSLContext | None


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, http2: Http2Port | None) -> None:
        super().__init__(config)
        self._http2 = http2

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if port := self._http2:

            def connection() -> EitherConnection:
                made = EitherConnection(self.config, self.server_state, {})
                made.app = port.app
                return made

            loop = asyncio.get_running_loop()
            self.servers.append(
                await loop.create_server(connection, sock=port.listener, ssl=port.tls, backlog=_BACKLOG)
            )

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
    http2: Http2Port | None = None,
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
    server = _Server(config, http2)
    gc.freeze()  # What start-up has made lives for ever.

    async def close_stalled() -> None:
        for connection in list(server.server_state.connections):
            connection.watch(patience)  # type: ignore[union-attr]  # They are all ours.

    async with background(repeat("Watching connections", close_stalled, every=1)):
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await task
