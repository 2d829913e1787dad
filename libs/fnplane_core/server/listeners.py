"""Opens listening sockets, serves an ASGI app on them, and shuts down gracefully."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from starlette.types import ASGIApp

from fnplane_contracts.errors import Misconfigured
from fnplane_core.loops import background, repeat
from fnplane_core.server.connection_info import ClientConnection
from fnplane_core.server.draining import DrainState
from fnplane_core.server.http1 import Http1Connection
from fnplane_core.server.state import ServerState

log = logging.getLogger(__name__)

BACKLOG = 4096
_OPEN_FILES = 2**17  # Not higher: functions inherit it, and some close every possible descriptor at start.
_FINAL_GRACE_SECONDS = 2  # The minimum time, after the ports close, for requests that arrived during the drain.
_POLL_SECONDS = 0.02


def bind(host: str, port: int, option: str = "--port") -> socket.socket:
    """Open a listening socket, or raise `Misconfigured`.

    `option` is the command-line option that sets the port, which the error tells the user to change. Call this before
    starting anything else, so that a port conflict has no side effects.
    """
    _raise_open_file_limit()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise Misconfigured(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --host or {option}."
        ) from None


def _raise_open_file_limit() -> None:
    """Raise this process's soft limit on open files.

    Every queued function call keeps its client's socket open. The usual default limit is far below the number of calls
    in a full queue.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def stop_requested() -> asyncio.Event:
    """Return an event that SIGINT or SIGTERM sets. Once it is set, a further SIGINT ends the process at once."""
    event = asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        if event.is_set() and number is signal.SIGINT:
            os._exit(128 + number)
        event.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    return event


class Http2Port(NamedTuple):
    """The gRPC port, which stops together with the main port. Its requests have `CLIENT` in their scopes."""

    app: ASGIApp
    listener: socket.socket
    tls: ssl.SSLContext | None


class _Server:
    """Accepts connections on one or more ports. It waits for open requests before it closes its ports."""

    def __init__(self, drain: DrainState, grace: int, lame_duck: int, client_timeout: int) -> None:
        self._state = ServerState()
        self._ports: list[tuple[asyncio.Server, socket.socket]] = []
        self._drain = drain
        self._grace = grace
        self._lame_duck = lame_duck
        self._client_timeout = client_timeout

    async def listen(self, app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None, *, grpc: bool) -> None:
        def new_connection() -> Http1Connection:
            return Http1Connection(app, self._state, ClientConnection() if grpc else None)

        port = await self._state.loop.create_server(new_connection, sock=listener, ssl=tls, backlog=BACKLOG)
        self._ports.append((port, listener))

    async def watch(self) -> None:
        """Refresh the `Date` header, and close idle and stalled connections. Call this once a second."""
        state = self._state
        state.update_date()
        for connection in list(state.connections):
            if state.is_draining:
                connection.drain()  # It may have been opened during the shutdown.
            connection.watch(self._client_timeout)

    async def drain(self) -> None:
        """Wait for the open requests to finish, and cancel those that outlast the grace period.

        If a lame duck period is configured, this method first lets that period pass. During it, the server works as
        usual, but asks its clients to reconnect to another replica.

        The ports keep accepting requests until after this method returns, but it does not wait for requests that arrive
        once the grace period has begun.
        """
        state = self._state
        if state.is_draining:
            return
        if self._lame_duck:
            state.is_lame_duck = True
            for connection in list(state.connections):
                connection.retire()
            await asyncio.sleep(self._lame_duck)
        state.is_draining = True
        self._drain.begin()
        for connection in list(state.connections):
            connection.drain()
        open_before = set(state.tasks)
        while awaited := (open_before & state.tasks) - self._drain.not_awaited:
            if self._seconds_left <= 0:
                await _cancel_requests(awaited)
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self) -> None:
        """Close the ports, give the remaining requests what is left of the grace period, and drop all connections."""
        state = self._state
        state.is_draining = state.is_closed = True
        self._drain.closing.set()
        for port, listener in self._ports:
            port.close()
            listener.close()
        for connection in list(state.connections):
            connection.shutdown()
        seconds = self._seconds_left if self._drain.begun.is_set() else 0
        deadline = time.monotonic() + max(seconds, _FINAL_GRACE_SECONDS)
        while (state.connections or state.tasks) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        await _cancel_requests(state.tasks)
        for connection in list(state.connections):
            connection.transport.abort()

    @property
    def _seconds_left(self) -> float:
        return self._drain.began_at + self._grace - time.monotonic()


async def _cancel_requests(requests: Iterable[asyncio.Task[None]]) -> None:
    if tasks := list(requests):
        log.warning("Cutting off %d requests that outlasted FNPLANE_SHUTDOWN_SECONDS", len(tasks))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_FINAL_GRACE_SECONDS)


@asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    *,
    grace: int,
    lame_duck: int = 0,
    client_timeout: int = 60,
    http2: Http2Port | None = None,
    drain: DrainState | None = None,
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Serve an app during the `with` block, and then shut down gracefully.

    The shutdown has three steps. First, the server keeps serving for `lame_duck` seconds, while it asks clients to
    reconnect elsewhere. Second, it waits up to `grace` seconds for open requests to finish. Third, it closes its ports.

    The context manager yields an async function that runs only the first two steps. Call that function if something
    else must be stopped after the requests have finished, but while the ports are still open.

    A client that stalls for `client_timeout` seconds is disconnected.
    """
    server = _Server(drain or DrainState(), grace, lame_duck, client_timeout)
    gc.freeze()  # Objects created at start-up are never freed, so spare the collector from scanning them.
    async with background(repeat("Watching connections", server.watch, every=1)):
        try:
            await server.listen(app, listener, tls, grpc=False)
            if http2:
                await server.listen(*http2, grpc=True)
            try:
                yield server.drain
            finally:
                await server.drain()
        finally:
            await server.close()
