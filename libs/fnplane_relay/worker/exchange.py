"""Forwards one admitted call from the worker to the function instance."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from uuid import UUID

from fnplane_relay.protocol import tracing
from fnplane_relay.protocol.frames import (
    MAX_INLINE_BYTES,
    Abort,
    CallMode,
    Headers,
    Outcome,
    RequestStart,
    ResponseStart,
)
from fnplane_relay.protocol.headers import HOP_BY_HOP, end_to_end_headers
from fnplane_relay.protocol.http1_client import ConnectionPool, HttpConnection
from fnplane_relay.protocol.link import WINDOW_BYTES, CallAborted, CallStream
from fnplane_relay.worker.assets import ASSETS_DIR_NAME, AssetDirs
from fnplane_relay.worker.outputs import OutputDirs
from fnplane_relay.worker.redirects import with_redirect_path
from fnplane_relay.worker.results import BufferedResult

_CONNECT_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Upstream:
    """The function instance that a worker forwards calls to."""

    version_id: str
    instance_id: str
    host: str
    port: int
    max_concurrency: int
    headers: Mapping[str, str]
    """The headers that identify the function and where it runs. Calls in a sticky session do not get them."""
    output_dir: Path
    """The directory for calls' output files. Each call gets a subdirectory, unless it is in a sticky session.

    Calls' input files (assets) go in a sibling directory named `inputAssets`. A function in a container may see the two
    directories at other paths, but they are siblings there too.
    """
    max_result_bytes: int = 256 * 1024 * 1024
    output_dir_in_function: str | None = None
    """The path at which the function sees the directory for calls' output files, as from inside a container.

    It is None if the function sees that directory at the same path as the worker does (`output_dir`).
    """
    sampler: tracing.OwnerSpanSampler | None = None
    """The object that chooses which calls to trace for the function's owner. None if the owner wants no traces."""

    def path_in_function(self, directory: str) -> str:
        """Translate the path of a call's output directory to the path at which the function sees it."""
        return (
            f"{self.output_dir_in_function}/{directory.rpartition('/')[2]}"
            if self.output_dir_in_function
            else directory
        )

    @cached_property
    def outputs(self) -> OutputDirs:
        return OutputDirs(self.output_dir)

    @cached_property
    def assets(self) -> AssetDirs:
        return AssetDirs(
            self.output_dir.with_name(ASSETS_DIR_NAME),
            Path(self.output_dir_in_function or self.output_dir).with_name(ASSETS_DIR_NAME),
        )

    @cached_property
    def host_line(self) -> bytes:
        return f"host: {self.host}:{self.port}\r\n".encode()

    @cached_property
    def header_lines(self) -> bytes:
        """The Host header and the other fixed headers of a call outside a sticky session, in HTTP/1.1 format."""
        headers = {"nvcf-max-response-size-bytes": MAX_INLINE_BYTES, **self.headers}
        return self.host_line + "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


class UpstreamUnreachable(Exception):
    """Raised when the worker cannot connect to the function, so the call did not reach it."""


class Exchange(CallStream):
    """The worker's end of one call: it receives the request from the dispatcher, and sends the response back.

    If the call fails, the asyncio task that runs it is cancelled, which closes the connection to the function.
    """

    def __init__(self, request: RequestStart, assets: Sequence[tuple[UUID, int]] = ()) -> None:
        super().__init__(request.call, may_send=WINDOW_BYTES, may_receive=0)
        self.received = 1
        self.request = request
        self.assets = assets
        self.task: asyncio.Task[None] | None = None
        self.started_at = time.monotonic()
        self.status = 0
        self._upstream: Upstream

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if self.task and self.task is not asyncio.current_task():
            self.task.cancel()

    def start_response(
        self,
        status: int,
        headers: Headers,
        body: bytes,
        end: bool,
        outcome: Outcome = Outcome.RESPONSE,
        held_seconds: float = 0,
    ) -> None:
        """Send the response's status and headers, with the start of its body, unless the caller has left."""
        self.status = status
        if self.link:
            self.link.send(ResponseStart(self.id, 0, body, end, status, headers, outcome, held_seconds))
            self.sent = 1

    async def send_result(self, result: BufferedResult, held_seconds: float = 0) -> None:
        """Send a fully buffered response to the dispatcher, and end this request.

        Raises `CallAborted` if the dispatcher abandons the request before all of the response is sent.
        """
        chunks = result.chunks()
        self.start_response(result.status, result.headers, *next(chunks), result.outcome, held_seconds)
        for body, end in chunks:
            await self.write(body, end)
        self.detach()

    async def run(
        self,
        upstream: Upstream,
        pool: ConnectionPool,
        handle_response: Callable[[HttpConnection, str], Awaitable[None]],
    ) -> None:
        """Send the request to the function, and clean up when the call ends.

        `handle_response` must read the function's response. It is given the connection, and the path of the directory
        in which the function can write this call's output files. For a call in a sticky session, there is no such
        directory, and the path is "".
        """
        request, self._upstream = self.request, upstream
        output_dir = "" if request.in_session else upstream.outputs.create(request.request_id)
        connection = upload = span = owner_span = None
        completed = False
        try:
            if request.trace:
                span, request.headers = tracing.start_span(
                    "call function", request.trace, request.headers, tracing.CLIENT
                )
            owner_span = upstream.sampler.start_span(request) if upstream.sampler else None
            if self.assets:
                await self._receive_assets(upstream, pool)
            connection = pool.take_idle() or await _connect(pool)
            header_lines = upstream.host_line
            if output_dir:
                header_lines = b"%bnvcf-large-output-dir: %b\r\nnvcf-poll-seconds: %d\r\n" % (
                    upstream.header_lines,
                    os.fsencode(upstream.path_in_function(output_dir)),
                    math.ceil(request.timeout_seconds),
                )
            if request.mode is CallMode.UPGRADE:
                connection.handshake(request.target, request.headers, header_lines)
            else:
                connection.request(
                    request.method, request.target, request.headers, header_lines, request.body, request.end
                )
            if not request.end:
                self.give_credit()
                upload = asyncio.create_task(self._upload(connection))
            await handle_response(connection, output_dir)
            completed = True
        finally:
            if span:
                span.set_attribute("faas.instance", upstream.instance_id)
                tracing.end_span(span, connection.status if connection else 0)
            if owner_span:
                owner_span.end(connection.status if connection else 0, completed=completed)
            if upload:
                upload.cancel()
            if connection:
                pool.release(connection)
            if output_dir:
                upstream.outputs.remove(output_dir)
            if self.assets:
                upstream.assets.remove(request.request_id)

    async def _receive_assets(self, upstream: Upstream, pool: ConnectionPool) -> None:
        # Test the connection first: until the assets are requested, the call can still go to another instance.
        (await _connect(pool)).close()
        self.give_credit()
        try:
            self.request.headers += await upstream.assets.write_assets(self.request.request_id, self.assets, self)
        except OSError as error:
            abort = Abort(self.id, f"The call did not run: its assets cannot be stored: {error.strerror}.", 502)
            self.abort(abort)
            raise CallAborted(abort) from error

    def with_redirect_path(self, status: int, headers: Headers) -> Headers:
        """Return the headers of the function's response, with the path that any redirect within the function has."""
        return with_redirect_path(status, headers, self.request.target, self._upstream.host, self._upstream.port)

    async def stream_response(self, connection: HttpConnection, output_dir: str) -> None:
        """Stream the function's response to the dispatcher as it arrives."""
        await connection.read_headers()
        body, end = connection.take()
        headers = self.with_redirect_path(connection.status, end_to_end_headers(connection.headers, HOP_BY_HOP))
        self.start_response(connection.status, headers, body, end)
        while not end:
            body, end = await connection.read()
            await self.write(body, end, connection.trailers)

    async def _upload(self, connection: HttpConnection) -> None:
        end = False
        while not end:
            try:
                chunk = await self.read()
            except CallAborted:
                return
            end = chunk.end
            await connection.upload(chunk.body, end)


@asynccontextmanager
async def connecting_upstream() -> AsyncIterator[None]:
    """Limit the time for connecting to the function, and turn a failure or timeout into `UpstreamUnreachable`."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            yield
    except OSError as error:
        raise UpstreamUnreachable from error


async def _connect(pool: ConnectionPool) -> HttpConnection:
    async with connecting_upstream():
        return await pool.connect()
