"""The worker's end of one request from a dispatcher."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from fnplane_relay.protocol.frames import Abort, Headers, Outcome, Refused, RequestStart, ResponseStart
from fnplane_relay.protocol.http1_client import ConnectionBroken
from fnplane_relay.protocol.link import WINDOW_BYTES, CallAborted, CallStream, Link
from fnplane_relay.worker.results import BufferedResult
from fnplane_relay.worker.upstream import UpstreamUnreachable

log = logging.getLogger(__name__)


class Exchange(CallStream):
    """Receives a request from a dispatcher, and sends the response back.

    `on_end` runs once, when the exchange has ended and holds nothing any more. A failure ends it, after cancelling any
    task that `spawn` started.
    """

    def __init__(self, request: RequestStart, link: Link, on_end: Callable[["Exchange"], None] | None = None) -> None:
        super().__init__(request.call, WINDOW_BYTES, 0)
        self.received = 1
        self.request = request
        self.started_at = time.monotonic()
        self.status = 0
        self.task: asyncio.Task[None] | None = None
        self.is_answered = False
        """Whether the function's whole response has been read. For a sticky session: whether any call got one."""
        self.is_unreachable = False
        """Whether the exchange ended because the function accepted no connection."""
        self._on_end = on_end
        self.attach(link)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the rest of the exchange in a task, and end the exchange with it, unless `work` sets `task` to None."""
        self.task = asyncio.create_task(work)
        self.task.add_done_callback(self._on_task_done)

    def end(self) -> None:
        self.detach()
        if on_end := self._on_end:
            self._on_end = None
            on_end(self)

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if not self.task:
            self.end()
        elif self.task is not asyncio.current_task():
            self.task.cancel()

    def report(self, error: BaseException) -> None:
        """Tell the dispatcher why the call failed."""
        if isinstance(error, UpstreamUnreachable):
            self.is_unreachable = True
            if self.credit_given:  # The call's assets were already sent, so it cannot be retried.
                self.abort(Abort(self.id, "The function accepts no connections.", source="inference-connection"))
            elif self.link:
                self.link.send(Refused(self.id, accepting=False, unreachable=True))
        elif isinstance(error, ConnectionBroken):
            self.abort(Abort(self.id, f"The function failed: {error}.", source="inference-connection"))
        elif not isinstance(error, CallAborted):
            log.error("A call could not be relayed", exc_info=error)
            self.abort(Abort(self.id, "The instance's worker failed."))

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

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if task is self.task:
            self.task = None
            if not task.cancelled() and (error := task.exception()):
                self.report(error)
            self.end()
