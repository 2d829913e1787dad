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

from fnplane_relay import tracing
from fnplane_relay.frames import Abort, Head, Headers, Mode, Open, Outcome
from fnplane_relay.headers import HOP_BY_HOP, end_to_end
from fnplane_relay.http import Connection, Pool
from fnplane_relay.link import WINDOW_BYTES, Broken, Stream
from fnplane_relay.worker.assets import ASSETS, AssetDirs
from fnplane_relay.worker.outputs import OutputDirs
from fnplane_relay.worker.results import INLINE_BYTES, Result

_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Function:
    """The function instance that a worker forwards calls to."""

    version_id: str
    instance_id: str
    host: str
    port: int
    max_concurrency: int
    headers: Mapping[str, str]
    """The headers added to every call, which identify the function and where it runs."""
    output_dir: Path
    """The parent of the calls' output directories. The asset directory is its sibling, for the function too."""
    max_result_bytes: int = 256 * 1024 * 1024
    output_dir_as_seen: str | None = None
    """The path at which the function sees `output_dir`, if that differs from the worker's path."""
    sampler: tracing.Sampler | None = None
    """The span sampler, if the function's owner has asked for traces."""

    def as_seen(self, directory: str) -> str:
        """Translate the path of a call's output directory to the path at which the function sees it."""
        return f"{self.output_dir_as_seen}/{directory.rpartition('/')[2]}" if self.output_dir_as_seen else directory

    @cached_property
    def outputs(self) -> OutputDirs:
        return OutputDirs(self.output_dir)

    @cached_property
    def assets(self) -> AssetDirs:
        return AssetDirs(
            self.output_dir.with_name(ASSETS), Path(self.output_dir_as_seen or self.output_dir).with_name(ASSETS)
        )

    @cached_property
    def host_line(self) -> bytes:
        return f"host: {self.host}:{self.port}\r\n".encode()

    @cached_property
    def header_lines(self) -> bytes:
        headers = {"nvcf-max-response-size-bytes": INLINE_BYTES, **self.headers}
        return self.host_line + "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


class Unreachable(Exception):
    """Raised when the worker cannot connect to the function, so the call did not reach it."""


class Exchange(Stream):
    """The worker's end of one call.

    If the call fails, the task that runs it is cancelled, which closes the connection to the function.
    """

    def __init__(self, request: Open, assets: Sequence[tuple[UUID, int]] = ()) -> None:
        super().__init__(request.call, may_send=WINDOW_BYTES, may_receive=0)
        self.received = 1
        self.request = request
        self.assets = assets
        self.task: asyncio.Task[None] | None = None
        self.began = time.monotonic()
        self.status = 0

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if self.task and self.task is not asyncio.current_task():
            self.task.cancel()

    def send_head(
        self,
        status: int,
        headers: Headers,
        body: bytes,
        end: bool,
        outcome: Outcome = Outcome.ANSWER,
        held_seconds: float = 0,
    ) -> None:
        self.status = status
        if self.link:
            self.link.send(Head(self.id, 0, body, end, status, headers, outcome, held_seconds))
            self.sent = 1

    async def send_result(self, result: Result, held_seconds: float = 0) -> None:
        """Send a complete result and end the exchange. Raises `CallAborted` if the other end leaves first."""
        chunks = result.chunks()
        self.send_head(result.status, result.headers, *next(chunks), result.outcome, held_seconds)
        for body, end in chunks:
            await self.write(body, end)
        self.detach()

    async def run(self, function: Function, pool: Pool, answer: Callable[[Connection, str], Awaitable[None]]) -> None:
        """Send the request to the function, and clean up when the call ends.

        `handle_response` is given the connection and the call's output directory, and must read the response.
        """
        request = self.request
        output_dir = "" if request.bound else function.outputs.make(request.request_id)
        connection = upload = span = sampled = None
        answered = False
        try:
            if request.trace:
                span, request.headers = tracing.begin("call function", request.trace, request.headers, tracing.CLIENT)
            sampled = function.sampler.begin(request) if function.sampler else None
            if self.assets:
                await self._receive_assets(function, pool)
            connection = pool.idle() or await _connect(pool)
            lines = function.host_line
            if output_dir:
                lines = b"%bnvcf-large-output-dir: %b\r\nnvcf-poll-seconds: %d\r\n" % (
                    function.header_lines,
                    os.fsencode(function.as_seen(output_dir)),
                    math.ceil(request.patience),
                )
            if request.mode is Mode.UPGRADE:
                connection.handshake(request.target, request.headers, lines)
            else:
                connection.request(request.method, request.target, request.headers, lines, request.body, request.end)
            if not request.end:
                self.give_credit()
                upload = asyncio.create_task(self._upload(connection))
            await answer(connection, output_dir)
            answered = True
        finally:
            if span:
                span.set_attribute("faas.instance", function.instance_id)
                tracing.end(span, connection.status if connection else 0)
            if sampled:
                sampled.end(connection.status if connection else 0, whole=answered)
            if upload:
                upload.cancel()
            if connection:
                pool.release(connection)
            if output_dir:
                function.outputs.remove(output_dir)
            if self.assets:
                function.assets.remove(request.request_id)

    async def _receive_assets(self, function: Function, pool: Pool) -> None:
        # Test the connection first: until the assets are requested, the call can still go to another instance.
        (await _connect(pool)).close()
        self.give_credit()
        try:
            self.request.headers += await function.assets.fill(self.request.request_id, self.assets, self)
        except OSError as error:
            abort = Abort(self.id, f"The call did not run: its assets cannot be stored: {error.strerror}.", 502)
            self.abort(abort)
            raise Broken(abort) from error

    async def pass_through(self, connection: Connection, output_dir: str) -> None:
        """Stream the function's response to the dispatcher as it arrives."""
        await connection.head()
        body, end = connection.take()
        self.send_head(connection.status, end_to_end(connection.headers, HOP_BY_HOP), body, end)
        while not end:
            body, end = await connection.read()
            await self.write(body, end, connection.trailers)

    async def _upload(self, connection: Connection) -> None:
        end = False
        while not end:
            try:
                chunk = await self.read()
            except Broken:
                return
            end = chunk.end
            await connection.upload(chunk.body, end)


@asynccontextmanager
async def reaching() -> AsyncIterator[None]:
    """Limit the time for connecting to the function, and turn a failure or timeout into `UpstreamUnreachable`."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            yield
    except OSError as error:
        raise Unreachable from error


async def _connect(pool: Pool) -> Connection:
    async with reaching():
        return await pool.connect()
