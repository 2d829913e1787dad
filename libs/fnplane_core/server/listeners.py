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
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.errors import Misconfigured
from fnplane_core.loops import background, repeat
from fnplane_core.server.connection_info import UPGRADE
from fnplane_core.server.draining import DrainState
from fnplane_core.server.http1 import DualProtocolConnection, Http1Connection
from fnplane_core.server.problem_details import problem_response

log = logging.getLogger(__name__)

_BACKLOG = 4096
_OPEN_FILES = 2**17  # Not higher: functions inherit it, and some close every possible descriptor at start.
_KEEP_ALIVE_SECONDS = 95  # Longer than common proxies' idle timeouts, so that they never reuse a closing connection.
_FINAL_GRACE_SECONDS = 2  # The minimum time, after the ports close, for requests that arrived during the drain.
_DRAIN_POLL_SECONDS = 0.05
_CUT_OFF_MESSAGE = "fnplane stopped before this request had ended (FNPLANE_SHUTDOWN_SECONDS). It may have run."


def bind(host: str, port: int, option: str = "--port") -> socket.socket:
    """Open a listening socket, or raise `Misconfigured`.

    `option` is the command-line option that sets the port, which the error tells the user to change. Call this before
    starting anything else, so that a port conflict has no side effects.
    """
    _raise_open_file_limit()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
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
    """A second port that serves both HTTP/1.1 and HTTP/2, and stops together with the main port."""

    app: ASGIApp
    listener: socket.socket
    tls: ssl.SSLContext | None


class _Server(uvicorn.Server):
    """A uvicorn server with an optional HTTP/2 port. It waits for open requests before it closes its ports."""

    def __init__(
        self, config: uvicorn.Config, http2: Http2Port | None, drain: DrainState, grace: int, lame_duck: int
    ) -> None:
        super().__init__(config)
        self._http2 = http2
        self._drain = drain
        self._grace = grace
        self._lame_duck = lame_duck

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if port := self._http2:

            def new_connection() -> DualProtocolConnection:
                protocol = DualProtocolConnection(self.config, self.server_state, {})
                protocol.app = _respond_when_cancelled(port.app)
                return protocol

            loop = asyncio.get_running_loop()
            self.servers.append(
                await loop.create_server(new_connection, sock=port.listener, ssl=port.tls, backlog=_BACKLOG)
            )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process handles signals itself, as it has more than this server to stop.

    async def drain(self) -> None:
        """Wait for the open requests to finish, and cancel those that outlast the grace period.

        If a lame duck period is configured, this method first lets that period pass. During it, the server works as
        usual, but asks its clients to reconnect to another replica.

        The ports keep accepting requests until after this method returns, but it does not wait for requests that arrive
        once the grace period has begun.
        """
        state = self.server_state
        if self._drain.begun.is_set():
            return
        if self._lame_duck:
            state.lame_duck = True
            for connection in list(state.connections):
                connection.retire(within=self._lame_duck / 2)
            await asyncio.sleep(self._lame_duck)
        self._drain.begin()
        self.drain_connections()
        open_before = set(state.tasks)
        while awaited := (open_before & state.tasks) - self._drain.not_awaited:
            if self._seconds_left <= 0:
                await _cancel_requests(awaited)
                return
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def drain_connections(self) -> None:
        """If a graceful shutdown has begun, close the connections that would never end, such as WebSockets.

        The server calls this every second, so connections that are opened during the shutdown are closed too.
        """
        for connection in list(self.server_state.connections) if self._drain.begun.is_set() else ():
            connection.drain()  # type: ignore[union-attr]  # All connections are fnplane's classes.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._drain.closing.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(self._seconds_left, _FINAL_GRACE_SECONDS)):
                await super().shutdown(sockets)
        await _cancel_requests(self.server_state.tasks)
        for connection in list(self.server_state.connections):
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


def _respond_when_cancelled(app: ASGIApp) -> ASGIApp:
    """Wrap an app so that a request that is cancelled by shutdown gets a 500 response, and logs no traceback.

    This applies to ordinary HTTP/1.1 requests whose response has not begun. Any other request has its stream or
    connection closed instead.
    """

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:
            if scope["http_version"] == "2" or UPGRADE in scope:  # The stream or connection is reset instead.
                raise
            # If the response has begun, uvicorn refuses this, and returning then closes the connection.
            with suppress(RuntimeError, TimeoutError):
                async with asyncio.timeout(_FINAL_GRACE_SECONDS / 2):
                    await problem_response(500, _CUT_OFF_MESSAGE, scope["path"])(scope, receive, send)

    return guarded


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
    config = uvicorn.Config(
        _respond_when_cancelled(app),
        interface="asgi3",
        http=Http1Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_context_factory=(lambda *_: tls) if tls else None,
    )
    server = _Server(config, http2, drain or DrainState(), grace, lame_duck)
    gc.freeze()  # Objects created at start-up are never freed, so spare the collector from scanning them.

    async def watch() -> None:
        server.drain_connections()
        for connection in list(server.server_state.connections):
            connection.watch(client_timeout)  # type: ignore[union-attr]  # All connections are fnplane's classes.

    async with background(repeat("Watching connections", watch, every=1)):
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield server.drain
        finally:
            try:
                await server.drain()
            finally:
                server.should_exit = True
                await task
