"""Polls a specific worker for the outcome of a call that returned 202."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Self

from fnplane_core.bus import Bus, Message, Subscription
from fnplane_relay import frames, subjects
from fnplane_relay.dispatcher.call import GRACE_SECONDS
from fnplane_relay.frames import GONE, Abort, Cancel, Chunk, Finished, Mode, Open, Refused
from fnplane_relay.link import PULSE_SECONDS, WINDOW_BYTES, Broken, Link, Stream
from fnplane_relay.subjects import EVERY_WORKER, Address


class Busy(Exception):
    """Raised when a poll must be forwarded to the function itself, which needs a slot, and the worker has none free."""


class Poll(Stream):
    """A request that is read like a `Call`, but goes to one specific worker and is never queued."""

    def __init__(self, request: Open) -> None:
        super().__init__(request.call, may_send=0, may_receive=WINDOW_BYTES)
        self.sent = 1
        self.request = request
        self.wait_until = time.monotonic() + request.patience

    @classmethod
    def of_held_call(cls, request_id: str, patience: int, *, stores: bool) -> Self:
        """Return a poll for a call that a worker holds. `stores_result` means that the sender will store the result."""
        id = secrets.token_hex(8)
        return cls(Open(id, 0, b"", True, request_id, "GET", b"", [], Mode.POLL, patience, patience, stores=stores))

    def close(self, error: Exception | None = None) -> None:
        self.error = self.error or error
        self.abort(Abort(self.id, "The caller disconnected."))

    def on_chunk(self, chunk: Chunk) -> None:
        super().on_chunk(chunk)
        if chunk.end:
            self.detach()


class Polls:
    """Sends polls to workers and receives their responses.

    The client has its own name on the bus, so that polls do not affect the dispatcher's count of slots.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._name = secrets.token_hex(6)
        self._links: dict[Address, Link] = {}
        self._subscriptions = [
            bus.subscribe(subjects.to_dispatcher(self._name, EVERY_WORKER), self._on_frame),
            bus.subscribe(subjects.bounce(self._name, "*"), self._on_bounce),
        ]

    def submit(self, worker: Address, poll: Poll) -> None:
        link = self._link(worker)
        poll.attach(link)
        if not link.send(poll.request, subjects.bounce(self._name, poll.id)):
            poll.fail(Broken(Abort(poll.id, "The bus is down.")))

    def cancel(self, worker: Address, request_id: str) -> None:
        """Tell a worker to cancel a call that it holds for polling, or to discard the call's result."""
        self._link(worker).send(Cancel(request_id))

    def listen(self, on_finished: Callable[[Address, Finished], None]) -> Subscription:
        """Subscribe to announcements of results that need storing. Each announcement goes to only one replica."""

        def note(message: Message) -> None:
            if isinstance(frame := frames.decode(message.data), Finished):
                on_finished(Address.ending(message.subject), frame)

        return self._bus.subscribe(subjects.finished(EVERY_WORKER), note, group="results")

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(PULSE_SECONDS)
                self._pulse()
        finally:
            for subscription in self._subscriptions:
                subscription.cancel()

    def _pulse(self) -> None:
        for worker, link in list(self._links.items()):
            for poll in list(link.streams.values()):
                if isinstance(poll, Poll) and not poll.received and time.monotonic() > poll.wait_until + GRACE_SECONDS:
                    poll.abort(Abort(poll.id, "The instance did not respond to the poll in time."))
            if link.is_silent:
                link.abort_all("The instance stopped responding.")
            link.pulse()
            if not link.streams:
                del self._links[worker]

    def _on_frame(self, message: Message) -> None:
        link = self._link(Address.ending(message.subject))
        if frame := frames.decode(message.data):
            link.receive(frame)
            if isinstance(frame, Refused) and (poll := link.streams.get(frame.call)):
                poll.fail(Busy())

    def _on_bounce(self, message: Message) -> None:
        id = subjects.last_part(message.subject)
        for link in self._links.values():
            if poll := link.streams.get(id):
                poll.fail(Broken(Abort(id, "The instance that had the call is gone.", GONE)))

    def _link(self, worker: Address) -> Link:
        if worker not in self._links:
            self._links[worker] = Link(self._bus, subjects.to_worker(worker, self._name))
        return self._links[worker]
