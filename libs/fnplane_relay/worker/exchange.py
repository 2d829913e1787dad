"""Running one admitted call against the function."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fnplane_relay import tracing
from fnplane_relay.frames import Head, Headers, Mode, Open, Outcome
from fnplane_relay.headers import HOP_BY_HOP, end_to_end
from fnplane_relay.http import Connection, Pool
from fnplane_relay.link import WINDOW_BYTES, Broken, Stream
from fnplane_relay.worker.outputs import OutputDirs
from fnplane_relay.worker.results import INLINE_BYTES

_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Function:
    """The instance beside which a worker runs."""

    version_id: str
    instance_id: str
    host: str
    port: int
    max_concurrency: int
    headers: Mapping[str, str]
    """Sent with every call: what the function is, and where."""
    output_dir: Path
    max_result_bytes: int = 256 * 1024 * 1024

    @cached_property
    def outputs(self) -> OutputDirs:
        return OutputDirs(self.output_dir)

    @cached_property
    def header_lines(self) -> bytes:
        headers = {"host": f"{self.host}:{self.port}", "nvcf-max-response-size-bytes": INLINE_BYTES, **self.headers}
        return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


class Unreachable(Exception):
    """The call did not reach the function."""


class Exchange(Stream):
    """A call at the worker. If the call fails, the task that runs it is cancelled, and the function sees a close."""

    def __init__(self, request: Open) -> None:
        super().__init__(request.call, may_send=WINDOW_BYTES, may_receive=0)
        self.received = 1
        self.request = request
        self.task: asyncio.Task[None] | None = None
        self.began = time.monotonic()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if self.task and self.task is not asyncio.current_task():
            self.task.cancel()

    def send_head(
        self, status: int, headers: Headers, body: bytes, end: bool, outcome: Outcome = Outcome.ANSWER
    ) -> None:
        if self.link:
            self.link.send(Head(self.id, 0, body, end, status, headers, outcome))
            self.sent = 1

    async def run(self, function: Function, pool: Pool, answer: Callable[[Connection, str], Awaitable[None]]) -> None:
        """Send the request, and leave it to `answer` to read the response and look in the output directory."""
        request = self.request
        collects = request.mode is Mode.COLLECT
        output_dir = function.outputs.take(request.request_id, new=collects)
        connection = upload = span = None
        answered = False
        try:
            if request.trace:
                span, request.headers = tracing.begin("call function", request.trace, request.headers, tracing.CLIENT)
            connection = pool.idle() or await _connect(pool)
            lines = b"%bnvcf-large-output-dir: %b\r\nnvcf-poll-seconds: %d\r\n" % (
                function.header_lines,
                os.fsencode(output_dir),
                math.ceil(request.patience),
            )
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
            if upload:
                upload.cancel()
            if connection:
                pool.release(connection)
            function.outputs.give_back(output_dir, reusable=answered and not collects)

    async def pass_through(self, connection: Connection, output_dir: str) -> None:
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


async def _connect(pool: Pool) -> Connection:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            return await pool.connect()
    except OSError as error:
        raise Unreachable from error
