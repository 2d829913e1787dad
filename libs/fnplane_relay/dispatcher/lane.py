"""One dispatcher's calls to one version, and what it believes about that version's workers."""

import itertools
import time

from fnplane_core.bus import Bus
from fnplane_core.errors import TimedOut
from fnplane_relay import subjects
from fnplane_relay.dispatcher.call import Call
from fnplane_relay.dispatcher.queue import Queue, QueueLimits
from fnplane_relay.frames import Abort, AnyFrame, Refused, Status, Want, encode
from fnplane_relay.link import PULSE_SECONDS, Broken, Link
from fnplane_relay.load import Load
from fnplane_relay.subjects import Address

_MOST_FAILED_CONNECTS = 3
_OFFERS = itertools.count()


class Peer(Link):
    """A worker. It is the authority on its slots; a wrong belief here costs a refusal and nothing more."""

    def __init__(self, bus: Bus, dispatcher: str, address: Address) -> None:
        super().__init__(bus, subjects.to_worker(address, dispatcher))
        self.address = address
        self.accepting = False
        self.limit = 0
        self.others = 0
        """Slots that other dispatchers have."""
        self.knows_we_wait = False
        self.heard_at = time.monotonic()

    @property
    def free(self) -> int:
        return self.limit - self.others - len(self.streams) if self.accepting else 0


class Lane:
    def __init__(self, bus: Bus, dispatcher: str, version: str, limits: QueueLimits) -> None:
        self.queue = Queue(limits)
        self.calls: dict[str, Call] = {}
        self.peers: dict[Address, Peer] = {}
        self.used_at = time.monotonic()
        self._bus = bus
        self._dispatcher = dispatcher
        self._roll_call = subjects.roll_call(version, dispatcher)
        self._peak = self._last_peak = 0
        self._ended_seconds = 0.0
        self._mark = self._last_mark = (self.used_at, 0.0)

    @property
    def has_workers(self) -> bool:
        return any(peer.accepting for peer in self.peers.values())

    def submit(self, call: Call) -> None:
        peer = None if self.queue.calls else self._freest()
        if not (peer and self._offer(call, peer)):
            self.queue.add(call)
        call.lane = self
        self.calls[call.request_id] = call
        self.used_at = call.arrived
        self._peak = max(self._peak, len(self.calls))
        if call.link is None:
            call.linger()
            self._dispatch()

    def count_absent_call(self) -> bool:
        """Show as one call in the load. True if there has been none since the last pulse."""
        self.used_at, first = time.monotonic(), not self._peak
        self._peak = self._peak or 1
        return first

    def finish(self, call: Call) -> None:
        del self.calls[call.request_id]
        self._ended_seconds += time.monotonic() - call.arrived
        if call.link:
            call.detach()
            self._dispatch()
        else:
            self.queue.remove(call)

    def receive(self, address: Address, frame: AnyFrame) -> None:
        if isinstance(frame, Status):
            self._on_status(address, frame)
            return
        # A worker that we had given up on must still be told that its calls are unknown here.
        peer = self.peers.get(address) or Peer(self._bus, self._dispatcher, address)
        peer.receive(frame)
        if isinstance(frame, Refused):
            self._on_refusal(peer, frame)

    def bounced(self, call: Call) -> None:
        """The bus says that nobody got the call."""
        if isinstance(peer := call.link, Peer):
            # Its other calls either bounce too or end when it is found silent.
            peer.accepting = False
            self._take_back(call)
            self._dispatch()

    def call_the_roll(self) -> None:
        """Ask every worker for its status. While calls wait this is repeated, which makes up for any lost message."""
        self._bus.publish(self._roll_call, encode(self._want()))

    def tick(self, now: float) -> None:
        overdue = [call for call in self.calls.values() if call.is_overdue(now)]
        for call in sorted(overdue, key=lambda call: call.link is not None):  # So none takes the slot of another.
            call.close(self._timeout_of(call))
        for call in self.calls.values():
            call.linger()
        if self.queue.calls:
            self.call_the_roll()

    def pulse(self, forget_before: float) -> None:
        for peer in list(self.peers.values()):
            if peer.is_silent:
                self._drop(peer, "The instance stopped answering.")
            elif not peer.streams and peer.heard_at < forget_before:
                del self.peers[peer.address]
            else:
                peer.pulse()
        self._last_peak, self._peak = self._peak, len(self.calls)
        self._last_mark, self._mark = self._mark, self._call_seconds()

    def load(self) -> Load | None:
        if not (peak := max(self._peak, self._last_peak)):
            return None
        busy = frozenset(peer.address.instance for peer in self.peers.values() if peer.streams)
        (then, before), (now, total) = self._last_mark, self._call_seconds()
        mean = (total - before) / max(now - then, PULSE_SECONDS)
        return Load(len(self.queue.calls), len(self.calls) - len(self.queue.calls), peak, busy, mean, peak)

    def _call_seconds(self) -> tuple[float, float]:
        """The time now, and how long all calls have been here by then."""
        now = time.monotonic()
        return now, self._ended_seconds + sum(now - call.arrived for call in self.calls.values())

    def _dispatch(self) -> None:
        """Give waiting calls every slot that seems free, and tell the workers we share that we want more."""
        while self.queue.calls and (peer := self._freest()):
            call = self.queue.take()
            if not self._offer(call, peer):
                self.queue.put_back(call)
                return
        if self.queue.calls:
            for peer in self.peers.values():
                if peer.accepting and peer.others and not peer.knows_we_wait:
                    peer.knows_we_wait = peer.send(self._want())

    def _freest(self) -> Peer | None:
        freest, most = None, 0
        for peer in self.peers.values():
            if (free := peer.free) > most:
                freest, most = peer, free
        return freest

    def _offer(self, call: Call, peer: Peer) -> bool:
        call.request.patience = call.wait_until - time.monotonic()
        call.id = call.request.call = str(next(_OFFERS))
        sent = peer.send(call.request, subjects.bounce(self._dispatcher, call.request_id))
        if sent:
            call.attach(peer)
            call.worker = peer.address
        return sent

    def _want(self) -> Want:
        if not self.queue.calls:
            return Want()
        first = self.queue.calls[0]
        return Want(time.monotonic() - first.arrived, first.rank[0])

    def _on_status(self, address: Address, status: Status) -> None:
        peer = self.peers.get(address)
        if peer is None:
            peer = self.peers[address] = Peer(self._bus, self._dispatcher, address)
        if status.gone:
            self._drop(peer, "The instance has stopped.")
            return
        peer.accepting, peer.limit, peer.heard_at = status.accepting, status.limit, time.monotonic()
        peer.others = sum(status.taken.values()) - status.taken.get(self._dispatcher, 0)
        if status.invited:
            peer.knows_we_wait = False
        had = len(peer.streams)
        self._dispatch()
        if status.invited and len(peer.streams) == had and not self.queue.calls:
            peer.send(Want())

    def _on_refusal(self, peer: Peer, refusal: Refused) -> None:
        call = peer.streams.get(refusal.call)
        if not isinstance(call, Call):
            return
        peer.accepting = refusal.accepting
        call.failed_connects += refusal.unreachable
        if call.failed_connects >= _MOST_FAILED_CONNECTS:
            call.fail(Broken(Abort(call.id, "The function accepts no connections.", source="inference-connection")))
            return
        self._take_back(call)
        peer.others, peer.knows_we_wait = peer.limit - len(peer.streams), False
        self._dispatch()

    def _take_back(self, call: Call) -> None:
        call.detach()
        self.queue.put_back(call)
        call.linger()

    def _drop(self, peer: Peer, detail: str) -> None:
        del self.peers[peer.address]
        peer.abort_all(detail)

    def _timeout_of(self, call: Call) -> TimedOut:
        if call.link:
            return TimedOut("The function did not begin its answer in time. NVCF-POLL-SECONDS can allow it longer.")
        if self.has_workers:
            return TimedOut("The call did not run: every instance stayed busy for all of NVCF-POLL-SECONDS.")
        return TimedOut(
            "The call did not run: the function is on a cold start, and no instance is ready.", retry_after=5
        )
