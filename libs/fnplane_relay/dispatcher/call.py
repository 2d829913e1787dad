"""One call, as a door holds it."""

import time
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Protocol

from fnplane_relay.frames import CHUNK_BYTES, Abort, Chunk, Headers, Laden, Open
from fnplane_relay.link import WINDOW_BYTES, Broken, Stream
from fnplane_relay.subjects import Address

if TYPE_CHECKING:
    from fnplane_relay.dispatcher.lane import Lane, Peer

GRACE_SECONDS = 2  # As in NVCF, a head may come this long after the poll seconds.


class Steering(Protocol):
    """Picks a call's worker, which otherwise is the one with the most free slots."""

    def choose(self, peers: "list[Peer]", waited: float) -> "Peer | None":
        """One of the workers that take calls. The call waits, and is asked again, unless that one has a free slot."""

    def offered(self, peer: "Peer") -> None:
        """The call has been sent there. If it is refused, it will be asked to choose again."""


class Call(Stream):
    """A door submits it, reads a `Head` and then `Data` from it, writes the rest of the request, and closes it.

    It is the same object while it is queued, offered, refused and offered again, so its reader never notices.
    """

    def __init__(self, request: Open, account: str, *, priority: int = 0) -> None:
        super().__init__(request.call, may_send=0, may_receive=WINDOW_BYTES)
        self.sent = 1
        self.request = request
        self.offer: Open | Laden = request
        self.request_id = request.request_id
        self.account = account
        self.arrived = time.monotonic()
        self.wait_until = self.arrived + request.patience
        self.rank = (priority, 0, self.arrived, self.request_id)
        """Its place in the queue: priority, the round of turns between accounts, then age."""
        self.buffered_bytes = 0
        """What its door holds of the body besides the first chunk. It counts towards the queue's limit."""
        self.lane: Lane | None = None
        self.worker: Address | None = None
        """The last that it was offered to."""
        self.steering: Steering | None = None
        self.failed_connects = 0
        self.on_linger: Callable[[], None] | None = None
        """Called once if the call is queued or lasts a while, so that quick calls need no watch on their caller."""

    @cached_property
    def size(self) -> int:
        """The bytes that it holds while it is queued."""
        request = self.request
        head = len(request.target) + sum(map(len, chain.from_iterable(request.headers)))
        return head + len(request.body) + self.buffered_bytes

    def is_overdue(self, now: float) -> bool:
        return not self.received and now > self.wait_until + GRACE_SECONDS

    def linger(self) -> None:
        if notify := self.on_linger:
            self.on_linger = None
            notify()

    async def write(self, body: bytes, end: bool, trailers: Headers | None = None) -> None:
        """While the call is queued its body gathers in its first chunk, so that the door goes on reading its caller."""
        fits = len(self.request.body) + len(body) <= CHUNK_BYTES and not trailers
        while fits and self.lane and not self._credit:  # Until it has credit, an offer may yet be refused.
            if self.link is None and self.lane.queue.extend(self, body):
                self.request.end = end
                return
            await self._until_writer_is_woken()
        await super().write(body, end, trailers)

    def close(self, error: Exception | None = None) -> None:
        """Withdraw or cancel whatever is left of the call. A reader or writer gets `error`."""
        self.on_linger = None  # It refers back to us, and cycles would wake the garbage collector.
        if self.lane:
            abort = Abort(self.id, "The caller has gone.")
            self.error = error
            if self.link:
                self.link.send(abort)
            self.fail(Broken(abort))

    def fail(self, error: Exception) -> None:
        self._leave_lane()
        super().fail(error)

    def on_chunk(self, chunk: Chunk) -> None:
        super().on_chunk(chunk)
        if chunk.end:  # The slot is free now, however slowly the caller reads the rest.
            self._leave_lane()

    def _leave_lane(self) -> None:
        if lane := self.lane:
            self.lane = None
            lane.finish(self)
