"""The dispatcher's representation of one function call, and the interface for choosing the call's worker."""

import time
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Protocol

from fnplane_relay.dispatcher.worker_state import WorkerState
from fnplane_relay.protocol.frames import CHUNK_BYTES, Abort, AssetRequestStart, Chunk, Headers, RequestStart
from fnplane_relay.protocol.link import WINDOW_BYTES, CallAborted, CallStream
from fnplane_relay.protocol.subjects import WorkerAddress

GRACE_SECONDS = 2  # As in NVCF, response headers may arrive this long after NVCF-POLL-SECONDS has elapsed.


class BalancingPolicy(Protocol):
    """Chooses the worker for one call. A call without a policy goes to the worker with the most free slots."""

    def choose(self, workers: list[WorkerState], waited: float) -> WorkerState | None:
        """Choose one of the workers that accept calls, given the seconds that the call has waited.

        If the result is None or a worker with no free slot, the call stays queued and this method is called again.
        """

    def on_offered(self, worker: WorkerState) -> None:
        """Record that the call was sent to this worker. If the worker refuses it, `choose` is called again."""


class CallPool(Protocol):
    """The operations that a call needs from the worker pool that holds it."""

    def extend_body(self, call: "Call", body: bytes) -> bool:
        """Append to a queued call's body. Return False, and append nothing, if the queue has no room for it."""

    def finish(self, call: "Call") -> None:
        """Remove a call from the pool."""

    def on_bounce(self, call: "Call") -> None:
        """Requeue a call that the bus could not deliver."""


class Call(CallStream):
    """One function call, from its submission to the end of its response.

    A frontend submits the call, reads a `ResponseStart` and then `Data` frames from it, writes the rest of the request,
    and closes it. The same object is used while the call is queued, offered to a worker, refused and offered again, so
    the reader does not notice retries.
    """

    def __init__(self, request: RequestStart, account: str, *, priority: int = 0) -> None:
        super().__init__(request.call, may_send=0, may_receive=WINDOW_BYTES)
        self.sent = 1
        self.request = request
        self.offer: RequestStart | AssetRequestStart = request
        self.request_id = request.request_id
        self.account = account
        self.arrived = time.monotonic()
        self.deadline = self.arrived + request.timeout_seconds
        self.rank = (priority, 0, self.arrived, self.request_id)
        """The queue's sort key: priority, the call's round in the rotation of accounts, arrival time and request id."""
        self.buffered_bytes = 0
        """The bytes of the body that the frontend buffers beyond the first chunk.

        They count towards the queue's limit.
        """
        self.pool: CallPool | None = None
        self.worker: WorkerAddress | None = None
        """The worker that the call was most recently offered to."""
        self.policy: BalancingPolicy | None = None
        self.failed_connects = 0
        self.on_slow: Callable[[], None] | None = None
        """Called once if the call is queued or is still running at the dispatcher's next tick.

        The frontend starts watching for a client disconnect here, so that fast calls avoid that cost.
        """

    @cached_property
    def size(self) -> int:
        """The bytes of memory that the call holds while it is queued."""
        request = self.request
        header_bytes = len(request.target) + sum(map(len, chain.from_iterable(request.headers)))
        return header_bytes + len(request.body) + self.buffered_bytes

    def is_overdue(self, now: float) -> bool:
        """Return whether the deadline and its grace period have passed with no response headers."""
        return not self.received and now > self.deadline + GRACE_SECONDS

    def mark_slow(self) -> None:
        """Run the `on_slow` callback, unless it has already run."""
        if callback := self.on_slow:
            self.on_slow = None
            callback()

    async def write(self, body: bytes, end: bool, trailers: Headers | None = None) -> None:
        """Send part of the request body.

        While the call is queued, the body is appended to its first chunk as far as it fits. This lets the frontend keep
        reading from the client.
        """
        fits = len(self.request.body) + len(body) <= CHUNK_BYTES and not trailers
        while fits and self.pool and not self._credit:  # Until the worker gives credit, it may still refuse the call.
            if self.link is None and self.pool.extend_body(self, body):
                self.request.end = end
                return
            await self._wait_for_writer_wakeup()
        await super().write(body, end, trailers)

    def close(self, error: Exception | None = None) -> None:
        """Remove the call from its queue, or cancel it at its worker. A waiting reader or writer gets `error`."""
        self.on_slow = None  # The callback refers to this call, and a reference cycle would cost garbage collections.
        if self.pool:
            abort = Abort(self.id, "The caller disconnected.")
            self.error = error
            if self.link:
                self.link.send(abort)
            self.fail(CallAborted(abort))

    def fail(self, error: Exception) -> None:
        self._leave_pool()
        super().fail(error)

    def on_chunk(self, chunk: Chunk) -> None:
        super().on_chunk(chunk)
        if chunk.end:  # Free the slot now, however slowly the client reads the rest.
            self._leave_pool()

    def _leave_pool(self) -> None:
        if pool := self.pool:
            self.pool = None
            pool.finish(self)
