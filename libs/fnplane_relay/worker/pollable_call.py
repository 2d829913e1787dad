"""The worker's side of a call on the `pexec` route, which can outlive its original HTTP request.

If the function is slow, the caller gets status 202 and then polls for the result.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from fnplane_core.bus import Bus, is_connected
from fnplane_relay.protocol.frames import Abort, Outcome
from fnplane_relay.protocol.http1_client import HttpConnection
from fnplane_relay.worker.exchange import Exchange
from fnplane_relay.worker.http_exchange import HttpExchange
from fnplane_relay.worker.outputs import CallProgress, ProgressFile
from fnplane_relay.worker.results import BufferedResult
from fnplane_relay.worker.unstored_results import UnstoredResults

_CHECK_INTERVAL_SECONDS = 0.1
_MIN_POLL_TIMEOUT_SECONDS = 10
_NOT_POLLED = "The call was cancelled, as it was not polled in time."


class PollableCall:
    """A call whose response the worker buffers, so that a caller who got status 202 can poll for it.

    The call counts towards the worker's concurrency limit until it finishes. It is cancelled if the caller stops
    polling. If the call finishes after it has returned 202, its result is passed to the worker's `UnstoredResults`,
    which keeps it until the control plane has stored it.
    """

    def __init__(
        self,
        first: HttpExchange,
        max_result_bytes: int,
        bus: Bus,
        unstored: UnstoredResults,
        on_hold: Callable[["PollableCall"], None],
    ) -> None:
        self.request_id = first.request.request_id
        self.has_ended = False
        self.first = first
        self._max_result_bytes = max_result_bytes
        self._bus = bus
        self._unstored = unstored
        self._on_hold = on_hold
        self._held_at: float | None = None
        self._waiting: Exchange | None = None
        self._respond_by = 0.0
        self._wakeup = asyncio.Event()
        self._set_waiting(first)

    def poll(self, exchange: Exchange) -> None:
        """Accept a poll for this call's result. The poll then waits for the call to finish.

        Only one request can wait at a time. If an earlier one is still waiting, it is answered with status 202 (still
        running).
        """
        if self._waiting:
            self._respond_pending(self._waiting, None)
        self._set_waiting(exchange)

    async def run(self) -> None:
        """Buffer the function's whole response, and then deliver it to the caller.

        Until the response is complete, answer the caller's polls with 202 (still running).
        """
        connection, output_dir = self.first.connection, self.first.output_dir
        assert connection
        with ExitStack() as cleanup:
            result = cleanup.enter_context(closing(BufferedResult()))
            collecting = asyncio.create_task(
                result.collect(connection, self.request_id, output_dir, self._max_result_bytes)
            )
            collecting.add_done_callback(lambda _: self._wakeup.set())
            try:
                if await self._serve_polls(collecting, connection, ProgressFile(output_dir)):
                    collecting.result()
                    result.headers = self.first.with_redirect_path(result.status, result.headers)
                    self.first.is_answered = connection.is_complete
                    cleanup.pop_all()
                else:
                    self.first.timed_out = True
                    result = BufferedResult()
                    result.replace_with_problem(504, _NOT_POLLED, "nvcf-worker-service")
            except BaseException:
                if self._waiting and self._waiting is not self.first:
                    self._waiting.abort(Abort(self._waiting.id, "The call has ended."))
                raise
            finally:
                collecting.cancel()
                self.has_ended = True
        if self._held_at is None:
            with closing(result):
                await self.first.send_result(result)
        else:
            await self._unstored.add(self.request_id, result, time.monotonic() - self._held_at, self._waiting)

    async def _serve_polls(
        self, collecting: asyncio.Task[None], connection: HttpConnection, progress: ProgressFile
    ) -> bool:
        """While a slow call runs, answer the caller's original request and each later poll with status 202.

        Each gets its 202 when its time to wait runs out, or when the function reports progress. Return True when the
        call finishes, or False if the caller stops polling before then.
        """
        poll_timeout = max(2 * self.first.request.poll_seconds, _MIN_POLL_TIMEOUT_SECONDS)
        polled_at = time.monotonic()
        while time.monotonic() - polled_at < poll_timeout:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_INTERVAL_SECONDS):
                    await self._wakeup.wait()
            self._wakeup.clear()
            if collecting.done():
                return True
            exchange = self._waiting
            if exchange and exchange.link:
                # A 202 ends the caller's request, so it must wait until the function has received the whole body.
                if connection.request_sent and (
                    (update := progress.read_update()) or time.monotonic() >= self._respond_by
                ):
                    self._respond_pending(exchange, update)
            elif is_connected(self._bus):  # While the bus is down no poll can arrive, so that time is not counted.
                continue
            polled_at = time.monotonic()
        return False

    def _set_waiting(self, exchange: Exchange) -> None:
        self._waiting, self._respond_by = exchange, exchange.started_at + exchange.request.timeout_seconds
        if exchange is not self.first:
            self._wakeup.set()

    def _respond_pending(self, exchange: Exchange, update: CallProgress | None) -> None:
        """Respond with 202 to a call's first request, or to a later poll for its result.

        If `update` is given, the response includes the progress that the function reported in it.
        """
        if exchange is self.first:
            self._held_at = time.monotonic()
            self._on_hold(self)
        body = bytes(update.partial_response) if update else b""
        headers = [(b"content-length", b"%d" % len(body))]
        if update:
            headers += [(b"content-type", b"application/json"), (b"nvcf-percent-complete", b"%d" % update.progress)]
        exchange.start_response(202, headers, body, True, Outcome.PENDING)
        exchange.detach()  # From now on, a disconnect of the caller does not cancel the call.
        self._waiting = None
