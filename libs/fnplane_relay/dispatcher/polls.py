"""Asks a worker for the result of a slow call, whose caller got status 202 and is now polling."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Self

from fnplane_core.bus import Bus, Message, Subscription
from fnplane_relay.dispatcher.call import GRACE_SECONDS
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.frames import (
    CALL_GONE_STATUS,
    Abort,
    CallMode,
    Cancel,
    Chunk,
    Refused,
    RequestStart,
    ResultReady,
)
from fnplane_relay.protocol.link import HEARTBEAT_SECONDS, WINDOW_BYTES, CallAborted, CallStream, Link
from fnplane_relay.protocol.subjects import ANY_WORKER, WorkerAddress


class CallRefused(Exception):
    """Raised when a request for one specific worker did not reach the function, and so can be sent again.

    There are two kinds of such request. The first is a poll for a result that the function itself must answer. It is
    refused if the worker has no free slot or is not accepting calls. The second is a call in a sticky session. It is
    refused if the session has ended or its instance is gone. Both kinds are also refused if the worker cannot connect
    to the function.
    """


class Poll(CallStream):
    """A request that goes straight to one specific worker, such as a poll for a slow call's result.

    It is never queued. Its response is read in the same way as that of a `Call`.
    """

    def __init__(self, request: RequestStart) -> None:
        super().__init__(request.call, may_send=0, may_receive=WINDOW_BYTES)
        self.sent = 1
        self.request = request
        self.deadline = time.monotonic() + request.timeout_seconds

    @classmethod
    def for_held_call(cls, request_id: str, timeout_seconds: int, *, stores_result: bool) -> Self:
        """Build a poll for the result of a call that returned 202 and is still at its worker.

        Set `stores_result` if this process will save the result. The worker then keeps its own copy until it is told
        that the result is saved.
        """
        call_id = secrets.token_hex(8)
        return cls(
            RequestStart(
                call_id,
                0,
                b"",
                True,
                request_id,
                "GET",
                b"",
                [],
                CallMode.POLL,
                timeout_seconds,
                timeout_seconds,
                stores_result=stores_result,
            )
        )

    def close(self, error: Exception | None = None) -> None:
        """Abandon this poll for a slow call's result, and tell the worker that the caller has disconnected."""
        self.error = self.error or error
        self.abort(Abort(self.id, "The caller disconnected."))

    def on_chunk(self, chunk: Chunk) -> None:
        super().on_chunk(chunk)
        if chunk.end:
            self.detach()


class PollClient:
    """Sends polls for slow calls' results to workers, and receives the responses.

    This client has its own address on the bus, separate from that of the dispatcher in the same process. The dispatcher
    therefore never sees the polls, and does not count them among its own calls.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._name = secrets.token_hex(6)
        self._links: dict[WorkerAddress, Link] = {}
        self._subscriptions = [
            bus.subscribe(subjects.to_dispatcher(self._name, ANY_WORKER), self._on_frame),
            bus.subscribe(subjects.bounce(self._name, "*"), self._on_bounce),
        ]

    def submit(self, worker: WorkerAddress, poll: Poll) -> None:
        """Send a request, such as a poll for a slow call's result, straight to one worker.

        If the bus is down, the request fails at once.
        """
        link = self._link(worker)
        poll.attach(link)
        if not link.send(poll.request, subjects.bounce(self._name, poll.id)):
            poll.fail(CallAborted(Abort(poll.id, "The bus is down.")))

    def cancel(self, worker: WorkerAddress, request_id: str) -> None:
        """Tell a worker to cancel a call that returned 202 or, if the call has finished, to discard its result."""
        self._link(worker).send(Cancel(request_id))

    def listen(self, on_finished: Callable[[WorkerAddress, ResultReady], None]) -> Subscription:
        """Call `on_finished` when a worker announces that a slow call's result is ready to be fetched and stored.

        Each announcement goes to only one replica of the `invocation` service.
        """

        def on_message(message: Message) -> None:
            if isinstance(frame := frames.decode(message.data), ResultReady):
                on_finished(WorkerAddress.from_subject(message.subject), frame)

        return self._bus.subscribe(subjects.result_ready(ANY_WORKER), on_message, group="results")

    async def run(self) -> None:
        """Run until cancelled, sending heartbeats to the workers that have open polls.

        A poll is aborted if its response is overdue, or if its worker has stopped sending messages.
        """
        try:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                self._heartbeat()
        finally:
            for subscription in self._subscriptions:
                subscription.cancel()

    def _heartbeat(self) -> None:
        for worker, link in list(self._links.items()):
            for poll in list(link.streams.values()):
                if isinstance(poll, Poll) and not poll.received and time.monotonic() > poll.deadline + GRACE_SECONDS:
                    poll.abort(Abort(poll.id, "The instance did not respond to the poll in time."))
            if link.is_silent:
                link.abort_all("The instance stopped responding.")
            link.heartbeat()
            if not link.streams:
                del self._links[worker]

    def _on_frame(self, message: Message) -> None:
        link = self._link(WorkerAddress.from_subject(message.subject))
        if frame := frames.decode(message.data):
            link.receive(frame)
            if isinstance(frame, Refused) and (poll := link.streams.get(frame.call)):
                poll.fail(CallRefused())

    def _on_bounce(self, message: Message) -> None:
        call_id = subjects.last_token(message.subject)
        for link in self._links.values():
            if poll := link.streams.get(call_id):
                poll.fail(CallAborted(Abort(call_id, "The instance that had the call is gone.", CALL_GONE_STATUS)))

    def _link(self, worker: WorkerAddress) -> Link:
        if worker not in self._links:
            self._links[worker] = Link(self._bus, subjects.to_worker(worker, self._name))
        return self._links[worker]
