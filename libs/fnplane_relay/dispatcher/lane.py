"""Queues one dispatcher's calls to one function version, and tracks the free slots of that version's workers."""

import asyncio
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
_MOST_PASSED_OVER = 128
_STEER_AGAIN_SECONDS = 0.025
_ROLL_CALL_SECONDS = 0.05
_RECALL_SECONDS = 0.25
# The number of missed heartbeats after which a worker is probed, gets no calls until it responds, and is removed.
_ASK_AFTER, _DOUBT_AFTER, _FORGET_AFTER = 2, 3, 6
_OFFERS = itertools.count()


class Peer(Link):
    """A dispatcher's view of one worker.

    The worker is the authority on its slots, so a stale view only costs a refusal. A call that was sent to an
    unreachable worker can never safely be retried, so only workers that were heard from recently get calls.
    """

    def __init__(self, bus: Bus, dispatcher: str, address: Address) -> None:
        super().__init__(bus, subjects.to_worker(address, dispatcher))
        self.address = address
        self.accepting = False
        self.limit = 0
        self.others = 0
        """The number of this worker's slots that other dispatchers use."""
        self.knows_we_wait = False
        self.quiet_pulses = 0

    @property
    def is_doubted(self) -> bool:
        return self.quiet_pulses >= _DOUBT_AFTER

    @property
    def load(self) -> int:
        """The number of slots in use on this worker, across all dispatchers."""
        return self.others + len(self.streams)

    @property
    def free(self) -> int:
        """The number of slots that appear free. It is 0 if the worker is unresponsive or accepts no calls."""
        if self.accepting and self.quiet_pulses < _DOUBT_AFTER:
            return self.limit - self.others - len(self.streams)
        return 0


class Lane:
    """The queue, the running calls and the known workers of one function version, at one dispatcher."""

    def __init__(self, bus: Bus, dispatcher: str, version: str, limits: QueueLimits) -> None:
        self.queue = Queue(limits)
        self.calls: dict[str, Call] = {}
        self.peers: dict[Address, Peer] = {}
        self.used_at = time.monotonic()
        self._steers_from = self.used_at + _ROLL_CALL_SECONDS
        """Balancing policies wait until this time, so that all workers can respond to a new pool's first probe."""
        self._recalls_until = 0.0
        """After an idle period, balancing policies wait until this time while any known worker has yet to respond."""
        self._watched_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._resume_at = 0
        self._bus = bus
        self._dispatcher = dispatcher
        self._roll_call = subjects.roll_call(version, dispatcher)
        self._peak = self._last_peak = 0
        self._ended_seconds = 0.0
        self._mark = self._last_mark = (self.used_at, 0.0)

    @property
    def has_workers(self) -> bool:
        return any(peer.accepting for peer in self.peers.values())

    @property
    def workers(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.accepting and not peer.is_doubted]

    @property
    def _has_doubts(self) -> bool:
        return any(peer.accepting and peer.is_doubted for peer in self.peers.values())

    @property
    def awaits_answers(self) -> bool:
        """Whether probe responses are outstanding, so that `available_workers` may still lack the best worker."""
        now = time.monotonic()
        return now < self._steers_from or (now < self._recalls_until and self._has_doubts)

    @property
    def _is_in_use(self) -> bool:
        return bool(self._peak or self._last_peak) or time.monotonic() < self._watched_until

    def watch(self) -> None:
        """Keep probing the workers for two heartbeats, as if there were calls, but without reporting any load."""
        self._end_rest()
        self.used_at = time.monotonic()
        self._watched_until = self.used_at + 2 * PULSE_SECONDS

    def submit(self, call: Call) -> None:
        self._end_rest()
        peer = None if self.queue.calls else self._peer_for(call)
        if not (peer and self._offer(call, peer)):
            self.queue.add(call)
        call.lane = self
        self.calls[call.request_id] = call
        self.used_at = call.arrived
        self._peak = max(self._peak, len(self.calls))
        if call.link is None:
            call.linger()
            self._dispatch()
            if call.link is None and (place := self.queue.position(call)) >= _MOST_PASSED_OVER:
                self._scan(place, place + 1)

    def count_absent_call(self) -> bool:
        """Make the reported peak load at least one call. Return True if it was zero since the last heartbeat."""
        self.used_at, first = time.monotonic(), not self._peak
        self._peak = self._peak or 1
        return first

    def finish(self, call: Call) -> None:
        """Remove a call from the pool, and give its slot, if it had one, to a queued call."""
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
        # A worker that was removed from the pool must still be told that its calls are unknown here.
        peer = self.peers.get(address) or Peer(self._bus, self._dispatcher, address)
        peer.quiet_pulses = 0
        peer.receive(frame)
        if isinstance(frame, Refused):
            self._on_refusal(peer, frame)

    def bounced(self, call: Call) -> None:
        """Requeue a call that the bus could not deliver because its worker is not subscribed."""
        if isinstance(peer := call.link, Peer):
            # The worker's other calls either bounce too, or end when its heartbeats time out.
            peer.accepting = False
            self._take_back(call)
            self._dispatch()

    def call_the_roll(self) -> None:
        """Ask every worker for its status. This is repeated while calls are queued, which covers lost messages."""
        self._bus.publish(self._roll_call, encode(self._want()))

    def tick(self, now: float) -> None:
        """Time out overdue calls, mark the remaining calls as slow, and probe the workers if any call is queued."""
        overdue = [call for call in self.calls.values() if call.is_overdue(now)]
        # Close queued calls first, so that none takes a slot that an overdue running call frees.
        for call in sorted(overdue, key=lambda call: call.link is not None):
            call.close(self._timeout_of(call))
        for call in self.calls.values():
            call.linger()
        if self.queue.calls:
            self.call_the_roll()

    def pulse(self) -> None:
        """Send heartbeats, remove or probe silent workers, and start a new interval of load measurement."""
        in_use = self._is_in_use
        for peer in list(self.peers.values()):
            # An idle pool sends no probes, so its workers do not expire.
            peer.quiet_pulses += in_use or not peer.is_doubted
            if peer.is_silent or peer.quiet_pulses > _FORGET_AFTER:
                self._drop(peer, "The instance stopped responding.")
            else:
                peer.pulse()
        if in_use and any(peer.accepting and peer.quiet_pulses >= _ASK_AFTER for peer in self.peers.values()):
            self.call_the_roll()
        self._last_peak, self._peak = self._peak, len(self.calls)
        self._last_mark, self._mark = self._mark, self._call_seconds()

    def load(self) -> Load | None:
        """Return the pool's load over the last two heartbeat intervals, or None if there was none."""
        if not (peak := max(self._peak, self._last_peak)):
            return None
        busy = frozenset(peer.address.instance for peer in self.peers.values() if peer.streams)
        (then, before), (now, total) = self._last_mark, self._call_seconds()
        mean = (total - before) / max(now - then, PULSE_SECONDS)
        return Load(len(self.queue.calls), len(self.calls) - len(self.queue.calls), peak, busy, mean, peak)

    def _end_rest(self) -> None:
        if not self._is_in_use and self._has_doubts:
            self._recalls_until = time.monotonic() + _RECALL_SECONDS
            self.call_the_roll()

    def _call_seconds(self) -> tuple[float, float]:
        """Return the current time, and the total seconds that all calls have spent in this pool until then."""
        now = time.monotonic()
        return now, self._ended_seconds + sum(now - call.arrived for call in self.calls.values())

    def _dispatch(self) -> None:
        """Give queued calls every slot that appears free, and request slots from full workers that other dispatchers
        use.
        """
        calls, place = self.queue.calls, self._scan(0, _MOST_PASSED_OVER)
        if place == _MOST_PASSED_OVER:  # Scan the rest of the queue one slice per pass, to bound the cost of a pass.
            start = self._resume_at if place < self._resume_at < len(calls) else place
            self._resume_at = self._scan(start, start + _MOST_PASSED_OVER)
        if place and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_STEER_AGAIN_SECONDS, self._steer_again)
        if calls:
            for peer in self.peers.values():
                if peer.accepting and peer.others and peer.free <= 0 and not peer.knows_we_wait:
                    peer.knows_we_wait = peer.send(self._want())

    def _scan(self, place: int, end: int) -> int:
        """Offer the queued calls from `position` up to `end`, and return the position where the scan stopped.

        A call is skipped if its balancing policy chooses no worker with a free slot.
        """
        calls = self.queue.calls
        while place < len(calls) and place < end and (freest := self._freest()):
            if (peer := self._peer_for(calls[place]) if calls[place].steering else freest) is None:
                place += 1
            elif not self._offer(call := self.queue.take(place), peer):
                self.queue.put_back(call)
                break
        return place

    def _steer_again(self) -> None:
        """Dispatch again, because a balancing policy may accept another worker once its call has waited longer."""
        self._timer = None
        self._dispatch()

    def _peer_for(self, call: Call) -> Peer | None:
        if call.steering is None:
            return self._freest()
        if self.awaits_answers or not (workers := self.workers):
            return None
        peer = call.steering.choose(workers, time.monotonic() - call.arrived)
        return peer if peer and peer.free > 0 else None

    def _freest(self) -> Peer | None:
        freest, most = None, 0
        for peer in self.peers.values():
            if (free := peer.free) > most:
                freest, most = peer, free
        return freest

    def _offer(self, call: Call, peer: Peer) -> bool:
        call.request.patience = call.wait_until - time.monotonic()
        call.id = call.request.call = str(next(_OFFERS))
        sent = peer.send(call.offer, subjects.bounce(self._dispatcher, call.request_id))
        if sent:
            call.attach(peer)
            call.worker = peer.address
            if call.steering:
                call.steering.offered(peer)
        return sent

    def _want(self) -> Want:
        """Return a request that describes the first queued call, or an empty request if no call is queued."""
        if not self.queue.calls:
            return Want()
        first = self.queue.calls[0]
        return Want(time.monotonic() - first.arrived, first.rank[0], self.queue.next_accounts())

    def _on_status(self, address: Address, status: Status) -> None:
        peer = self.peers.get(address)
        if peer is None:
            peer = self.peers[address] = Peer(self._bus, self._dispatcher, address)
        if status.gone:
            self._drop(peer, "The instance has stopped.")
            return
        peer.accepting, peer.limit, peer.quiet_pulses = status.accepting, status.limit, 0
        peer.others = sum(status.taken.values()) - status.taken.get(self._dispatcher, 0)
        if status.invited:
            peer.knows_we_wait = False
        had = len(peer.streams)
        self._dispatch()
        if status.invited and len(peer.streams) == had and (peer.free > 0 or not self.queue.calls):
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
            return TimedOut("The function did not start responding in time. Raise NVCF-POLL-SECONDS to wait longer.")
        if self.has_workers:
            return TimedOut("The call did not run: every instance stayed busy for all of NVCF-POLL-SECONDS.")
        return TimedOut(
            "The call did not run: the function is on a cold start, and no instance is ready.", retry_after=5
        )
