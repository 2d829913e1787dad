"""The dispatcher's representation of one function call, and the interface for choosing the call's worker."""

import time
from collections.abc import Callable
from itertools import chain
from typing import Protocol

from fnplane_contracts.errors import TimedOut
from fnplane_relay.dispatcher.worker_state import WorkerState
from fnplane_relay.protocol.frames import (
    CHUNK_BYTES,
    TIMED_OUT_STATUS,
    Abort,
    AssetRequestStart,
    CallMode,
    Cancel,
    Chunk,
    Headers,
    RequestStart,
)
from fnplane_relay.protocol.link import WINDOW_BYTES, CallAborted, CallStream
from fnplane_relay.protocol.subjects import WorkerAddress

GRACE_SECONDS = 2  # As in NVCF, response headers may arrive this long after NVCF-POLL-SECONDS has elapsed.


class BalancingPolicy(Protocol):
    """Chooses the worker for one call. A call without a policy goes to the worker with the most free slots."""

    def choose(self, workers: list[WorkerState], waited: float) -> WorkerState | None:
        """Choose one of `workers` for the call, which has been queued for `waited` seconds.

        All of `workers` accept calls, but some may be fully busy. If the result is None or a fully busy worker, the
        call stays queued and this method is called again later.
        """

    def on_offered(self, worker: WorkerState) -> None:
        """Record that the call was sent to this worker. If the worker refuses it, `choose` is called again."""


class CallPool(Protocol):
    """The methods that a call uses on its `WorkerPool`, which queues and assigns one function version's calls."""

    def extend_body(self, call: "Call", body: bytes) -> bool:
        """Append more of the request body to a call that is still queued, and return whether that succeeded.

        If the queue's limit on bytes would be exceeded, append nothing and return False.
        """

    def finish(self, call: "Call") -> None:
        """Stop tracking a call, whether it is queued or running on a worker."""

    def on_bounce(self, call: "Call") -> None:
        """Put a call back in the queue, because the bus could not deliver it to the chosen worker."""


class Call(CallStream):
    """One function call, from its submission to the end of its response.

    The code that serves the client (a frontend) submits the call, writes the rest of the request to it, and reads the
    response from it: first a `ResponseStart` frame, then `Data` frames. Finally it closes the call.

    A worker may refuse the call, which is then queued and sent again. The same object is used throughout, so the
    frontend does not notice these retries.
    """

    pinned: WorkerState | None = None
    """The worker that has the call's session. It gets one offer even if it is draining, which no policy could make."""

    def __init__(self, request: RequestStart, account: str, *, priority: int = 0) -> None:
        super().__init__(request.call, 0, WINDOW_BYTES)
        self.sent = 1
        self.request = request
        self.offer: RequestStart | AssetRequestStart = request
        self.request_id = request.request_id
        self.account = account
        self.arrived = time.monotonic()
        self.deadline = self.arrived + request.timeout_seconds
        self.rank = (priority, 0, self.arrived, self.request_id)
        """The call's sort key in the queue: its priority, its round, its arrival time and its request id.

        The lowest key is served first, so a lower priority number is more urgent.

        The round is a number that makes accounts take turns. An account's successive calls get successive round
        numbers. Sorting by round therefore serves one call from each account before a second call from any of them.
        """
        self.size = 0
        """The bytes of memory that the call holds while it is queued. It is measured when the call first is."""
        self.buffered_bytes = 0
        """How many bytes of the request body have been read from the client, but are not in the first chunk.

        The code that reads from the client buffers these bytes while the call is queued. They are recorded here so that
        they count towards the queue's limit on memory.
        """
        self.pool: CallPool | None = None
        self.worker: WorkerAddress | None = None
        """The worker that the call was most recently offered to."""
        self.policy: BalancingPolicy | None = None
        self.failed_connects = 0
        self.on_slow: Callable[[], None] | None = None
        """A callback that runs once if the call has to wait for long, in the queue or for its response.

        A frontend uses it to put off work that quick calls do not need, such as watching for the client to disconnect.
        """

    def measure(self) -> None:
        """Set `size`."""
        request = self.request
        header_bytes = len(request.target) + len(b"".join(chain.from_iterable(request.headers)))
        self.size = header_bytes + len(request.body) + self.buffered_bytes

    def is_overdue(self, now: float) -> bool:
        """Return whether no response has started, although the call's deadline passed over `GRACE_SECONDS` ago.

        A call that can be polled may reach a worker after its deadline. The worker then still has `GRACE_SECONDS` to
        send the 202, because a 504 would cancel a call that has only just started.
        """
        deadline = self.deadline
        if self.link and self.request.mode is CallMode.COLLECT:
            deadline -= min(0, self.request.timeout_seconds)  # The seconds that were left when it was offered.
        return not self.received and now > deadline + GRACE_SECONDS

    def mark_slow(self) -> None:
        """Report that the call was not answered quickly, by running its `on_slow` callback at most once."""
        if callback := self.on_slow:
            self.on_slow = None
            callback()

    async def write(self, body: bytes | memoryview, end: bool, trailers: Headers | None = None) -> None:
        """Send part of a call's request body to its worker.

        A queued call has no worker yet. In that case the data is added to the first chunk of the request, which is sent
        when the call gets a worker. The frontend can thus keep reading the request while the call is queued. If the
        data does not fit in that chunk, this method waits for a worker.
        """
        fits = len(self.request.body) + len(body) <= CHUNK_BYTES and not trailers
        while fits and self.pool and not self._credit:  # Until the worker gives credit, it may still refuse the call.
            if self.link is None and self.pool.extend_body(self, bytes(body)):
                self.request.end = end
                return
            await self._wait_for_writer_wakeup()
        await super().write(body, end, trailers)

    def close(self, error: Exception | None = None) -> None:
        """Remove the call from its queue or, if it is running, cancel it at its worker.

        If `error` is given, it is raised in any coroutine that is waiting to read from or write to the call.
        """
        self.on_slow = None  # The callback refers to this call, and a reference cycle would cost garbage collections.
        if self.pool:
            timed_out = isinstance(error, TimedOut)
            abort = (
                Abort(self.id, str(error), TIMED_OUT_STATUS)
                if timed_out
                else Abort(self.id, "The caller disconnected.")
            )
            self.error = error
            if self.link:
                self.link.send(abort)
            self.fail(CallAborted(abort))

    def fail(self, error: Exception) -> None:
        if (
            self.link and self.request.mode is CallMode.COLLECT
        ):  # The worker may have sent a 202 that no poll will follow.
            self.link.send(Cancel(self.request_id))
        self.leave_pool()
        super().fail(error)

    def on_chunk(self, chunk: Chunk) -> None:
        super().on_chunk(chunk)
        if chunk.end:  # Free the slot now, however slowly the client reads the rest.
            self.leave_pool()

    def leave_pool(self) -> None:
        if pool := self.pool:
            self.pool = None
            pool.finish(self)
