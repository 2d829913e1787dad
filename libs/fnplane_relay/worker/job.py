"""A collected call, which can outlive the request that made it: the caller gets a 202, and polls for the result."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress

from fnplane_relay.frames import Abort, Outcome
from fnplane_relay.http import Connection
from fnplane_relay.link import Broken
from fnplane_relay.worker.exchange import Exchange
from fnplane_relay.worker.outputs import Progress, ProgressFile
from fnplane_relay.worker.results import Result

_LOOK_SECONDS = 0.1
_LEAST_SECONDS_BETWEEN_POLLS = 10


class Job:
    """It keeps its slot until the result is taken, or until its caller stops polling, which cancels the work."""

    def __init__(self, first: Exchange, max_result_bytes: int, on_hold: Callable[["Job"], None]) -> None:
        assert first.task
        self.task = first.task
        self.request_id = first.request.request_id
        self._first = first
        self._max_result_bytes = max_result_bytes
        self._on_hold = on_hold
        self._waiting: Exchange | None = None
        self._answer_by = 0.0
        self._news = asyncio.Event()
        self._wait(first)

    def poll(self, exchange: Exchange) -> None:
        """A newer poll takes the place of one that is still waiting."""
        if self._waiting:
            self._put_off(self._waiting, None)
        self._wait(exchange)

    async def answer(self, connection: Connection, output_dir: str) -> None:
        with closing(Result()) as result:
            collecting = asyncio.create_task(
                result.collect(connection, self.request_id, output_dir, self._max_result_bytes)
            )
            collecting.add_done_callback(lambda _: self._news.set())
            try:
                await self._attend(collecting, result, connection, ProgressFile(output_dir))
            finally:
                collecting.cancel()
                if self._waiting and self._waiting is not self._first:
                    self._waiting.abort(Abort(self._waiting.id, "The call has ended."))

    async def _attend(
        self, collecting: asyncio.Task[None], result: Result, connection: Connection, progress: ProgressFile
    ) -> None:
        between_polls = max(2 * self._first.request.poll_seconds, _LEAST_SECONDS_BETWEEN_POLLS)
        attended_at = time.monotonic()
        while time.monotonic() - attended_at < between_polls:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._news.wait()
            self._news.clear()
            exchange = self._waiting
            if exchange is None or exchange.link is None:
                continue
            if collecting.done():
                collecting.result()
                if await self._hand_over(exchange, result):
                    return
            # A 202 ends the caller's request, so it must wait until the function has all of it.
            elif connection.request_sent and ((news := progress.news()) or time.monotonic() >= self._answer_by):
                self._put_off(exchange, news)
            attended_at = time.monotonic()

    def _wait(self, exchange: Exchange) -> None:
        self._waiting, self._answer_by = exchange, time.monotonic() + exchange.request.patience
        if exchange is not self._first:
            self._news.set()

    def _put_off(self, exchange: Exchange, news: Progress | None) -> None:
        if exchange is self._first:
            exchange.task = None  # From now on the caller's leaving cancels nothing.
            self._on_hold(self)
        body = bytes(news.partial_response) if news else b""
        headers = [(b"content-length", b"%d" % len(body))]
        if news:
            headers += [(b"content-type", b"application/json"), (b"nvcf-percent-complete", b"%d" % news.progress)]
        exchange.send_head(202, headers, body, True, Outcome.PENDING)
        exchange.detach()
        self._waiting = None

    async def _hand_over(self, exchange: Exchange, result: Result) -> bool:
        """False if the poller left part of the way through."""
        self._waiting = None
        chunks = result.chunks()
        exchange.send_head(result.status, result.headers, *next(chunks), result.outcome)
        try:
            for body, end in chunks:
                await exchange.write(body, end)
        except Broken:
            return False
        exchange.detach()
        return True
