"""Queues a dispatcher's calls to one function version, and tracks the free capacity of its workers."""

import asyncio
import itertools
import time

from fnplane_contracts.errors import TimedOut
from fnplane_core.bus import Bus
from fnplane_relay.dispatcher.call import Call
from fnplane_relay.dispatcher.queue import FairQueue, QueueLimits
from fnplane_relay.dispatcher.worker_state import PROBE_AFTER, REMOVE_AFTER, WorkerState
from fnplane_relay.protocol import subjects
from fnplane_relay.protocol.frames import Abort, AnyFrame, Refused, SlotRequest, WorkerStatus, encode
from fnplane_relay.protocol.link import HEARTBEAT_SECONDS, CallAborted
from fnplane_relay.protocol.load import Load
from fnplane_relay.protocol.subjects import WorkerAddress

_MAX_FAILED_CONNECTS = 3
_MAX_SKIPPED = 128
_REDISPATCH_SECONDS = 0.025
_FIRST_PROBE_SECONDS = 0.05
_REPROBE_SECONDS = 0.25
_MOVING_QUEUE_SECONDS = 0.01
"""A call that joins a queue this soon after another call has finished is not yet counted as slow."""
_SLOW_SECONDS = 0.1
_OFFER_IDS = itertools.count()


class WorkerPool:
    """The queue, the running calls and the known workers of one function version, at one dispatcher."""

    def __init__(self, bus: Bus, dispatcher: str, version: str, limits: QueueLimits) -> None:
        self.queue = FairQueue(limits)
        self.calls: dict[str, Call] = {}
        self.worker_states: dict[WorkerAddress, WorkerState] = {}
        self.used_at = time.monotonic()
        self._first_probe_until = self.used_at + _FIRST_PROBE_SECONDS
        """The time until which this pool, when newly created, waits for workers to report their status.

        Some calls have a balancing policy, an object that chooses their worker. Those calls stay queued until this
        time, so that the policy chooses among all the workers and not just the first to reply.
        """
        self._reprobe_until = 0.0
        """The time until which this pool, after being idle, waits for its known workers to report their status.

        Some calls have a balancing policy, an object that chooses their worker. Those calls stay queued until all known
        workers have reported, or until this time, so that the policy can choose among all of them.
        """
        self._active_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._resume_at = 0
        self._bus = bus
        self._dispatcher = dispatcher
        self._probe_subject = subjects.probe(version, dispatcher)
        self._peak = self._last_peak = 0
        self._finished_call_seconds = self._finished_at = 0.0
        self._sample = self._last_sample = (self.used_at, 0.0)

    @property
    def has_workers(self) -> bool:
        return any(worker.accepting for worker in self.worker_states.values())

    @property
    def available_workers(self) -> list[WorkerState]:
        return [worker for worker in self.worker_states.values() if worker.accepting and not worker.is_unresponsive]

    @property
    def _has_unresponsive_workers(self) -> bool:
        return any(worker.accepting and worker.is_unresponsive for worker in self.worker_states.values())

    @property
    def awaits_probe_responses(self) -> bool:
        """Whether the pool is still waiting for workers to answer its request for their status.

        While this is true, `available_workers` may be incomplete.
        """
        now = time.monotonic()
        return now < self._first_probe_until or (now < self._reprobe_until and self._has_unresponsive_workers)

    @property
    def _is_in_use(self) -> bool:
        return bool(self._peak or self._last_peak) or time.monotonic() < self._active_until

    def keep_active(self) -> None:
        """Keep asking this pool's workers for their status for the next two heartbeat intervals.

        A pool that has no calls would otherwise stop asking. Using this method does not add to the load that the pool
        reports.
        """
        self._probe_if_idle()
        self.used_at = time.monotonic()
        self._active_until = self.used_at + 2 * HEARTBEAT_SECONDS

    def submit(self, call: Call) -> None:
        """Offer a call to a worker with a free slot, or queue it.

        If the queue is full, the call may evict a call of an account that has more calls queued. Raises `Overloaded` if
        it cannot.
        """
        if not self._peak:
            self._probe_if_idle()
        worker = None if self.queue.calls else self._worker_for(call)
        if not (worker and self._offer(call, worker)):
            self.queue.add(call)
        call.pool = self
        self.calls[call.request_id] = call
        self.used_at = call.arrived
        if len(self.calls) > self._peak:
            self._peak = len(self.calls)
        if call.link is None:
            if call.arrived - self._finished_at > _MOVING_QUEUE_SECONDS:
                call.mark_slow()
            if self._dispatch() and call.link is None and (position := self.queue.position(call)) >= _MAX_SKIPPED:
                self._scan(position, position + 1)

    def record_demand(self) -> bool:
        """Make the autoscaler see demand for this function version, so that it starts an instance.

        The dispatcher periodically reports the version's peak number of calls. This method raises that peak to 1 if it
        is zero, and returns whether it did so.
        """
        self.used_at, is_first = time.monotonic(), not self._peak
        self._peak = self._peak or 1
        return is_first

    def extend_body(self, call: Call, body: bytes) -> bool:
        return self.queue.extend_body(call, body)

    def finish(self, call: Call) -> None:
        """Stop tracking a call that has ended. If that frees a worker's slot, dispatch a queued call."""
        del self.calls[call.request_id]
        now = time.monotonic()
        self._finished_call_seconds += now - call.arrived
        if call.link:
            self._finished_at = now
            call.detach()
            if self.queue.calls:
                self._dispatch()
        else:
            self.queue.remove(call)

    def receive(self, address: WorkerAddress, frame: AnyFrame) -> None:
        """Handle a frame (a relay message) that the worker `address` sent over the bus."""
        if type(frame) is WorkerStatus:
            self._on_status(address, frame)
            return
        # A worker that was removed from the pool must still be told that its calls are unknown here.
        worker = self.worker_states.get(address) or WorkerState(self._bus, self._dispatcher, address)
        worker.missed_heartbeats = 0
        worker.receive(frame)
        if type(frame) is Refused:
            self._on_refusal(worker, frame)

    def on_bounce(self, call: Call) -> None:
        """Put a call back in the queue, because its worker is no longer subscribed on the bus and never got it."""
        if isinstance(worker := call.link, WorkerState):
            # The worker's other calls either bounce too, or end when its heartbeats time out.
            worker.accepting = False
            self._requeue(call)
            self._dispatch()

    def probe_workers(self) -> None:
        """Ask every worker of this function version for its status.

        The pool repeats this while calls are queued, so a lost message only causes a delay.
        """
        self._bus.publish(self._probe_subject, encode(self._slot_request()))

    def tick(self, now: float) -> None:
        """Do the pool's periodic work on calls.

        Fail the calls that are overdue. Report those that are slow, through their `on_slow` callbacks. If any call
        is queued, ask the workers for their status.
        """
        overdue = [call for call in self.calls.values() if call.is_overdue(now)]
        # Close queued calls first, so that none takes a slot that an overdue running call frees.
        for call in sorted(overdue, key=lambda call: call.link is not None):
            call.close(self._timeout_error(call))
        for call in self.calls.values():
            if now - call.arrived > _SLOW_SECONDS:
                call.mark_slow()
        if self.queue.calls:
            self.probe_workers()

    def heartbeat(self) -> None:
        """Do the pool's once-a-second work on workers.

        Send heartbeats to the workers that have open calls. If the pool is in use, ask for the status of workers that
        have been silent for a short time, and remove those that have been silent too long. Then start a new interval
        for measuring the load.
        """
        in_use = self._is_in_use
        for worker in list(self.worker_states.values()):
            # An idle pool sends no probes, so its workers do not expire.
            worker.missed_heartbeats += in_use or not worker.is_unresponsive
            if worker.is_silent or worker.missed_heartbeats > REMOVE_AFTER:
                self._remove_worker(worker, "The instance stopped responding.")
            else:
                worker.heartbeat()
        if in_use and any(
            worker.accepting and worker.missed_heartbeats >= PROBE_AFTER for worker in self.worker_states.values()
        ):
            self.probe_workers()
        self._last_peak, self._peak = self._peak, len(self.calls)
        self._last_sample, self._sample = self._sample, self._call_seconds()

    def load(self) -> Load | None:
        """Return how many calls are queued and running now, with their recent peak and mean.

        Return None if the pool has had no call in the last two heartbeat intervals (about two seconds).
        """
        if not (peak := max(self._peak, self._last_peak)):
            return None
        busy = frozenset(worker.address.instance for worker in self.worker_states.values() if worker.streams)
        (sampled_at, sampled_total), (now, total) = self._last_sample, self._call_seconds()
        mean = (total - sampled_total) / max(now - sampled_at, HEARTBEAT_SECONDS)
        return Load(len(self.queue.calls), len(self.calls) - len(self.queue.calls), peak, busy, mean, peak)

    def _probe_if_idle(self) -> None:
        if not self._is_in_use and self._has_unresponsive_workers:
            self._reprobe_until = time.monotonic() + _REPROBE_SECONDS
            self.probe_workers()

    def _call_seconds(self) -> tuple[float, float]:
        """Return the current monotonic time, and the total seconds that all calls have spent in this pool so far.

        The growth of the total between two samples, divided by the time between them, is the mean number of concurrent
        calls.
        """
        now = time.monotonic()
        return now, self._finished_call_seconds + sum(now - call.arrived for call in self.calls.values())

    def _dispatch(self) -> bool:
        """Send queued calls to the workers that appear to have a free slot (capacity for one more call).

        Other dispatchers may be using the same workers, and could take each slot as it becomes free. So if calls remain
        queued, ask each full worker that is shared in this way to reserve its next free slot for this dispatcher.

        Return whether a call was skipped, because its balancing policy wants a worker that is full.
        """
        calls, position = self.queue.calls, self._scan(0, _MAX_SKIPPED)
        if position == _MAX_SKIPPED:  # Scan the rest of the queue one slice per pass, to bound the cost of a pass.
            start = self._resume_at if position < self._resume_at < len(calls) else position
            self._resume_at = self._scan(start, start + _MAX_SKIPPED)
        if position and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_REDISPATCH_SECONDS, self._redispatch)
        if calls:
            for worker in self.worker_states.values():
                if worker.accepting and worker.used_by_others and worker.free <= 0 and not worker.slot_requested:
                    worker.slot_requested = worker.send(self._slot_request())
        return position > 0

    def _scan(self, position: int, end: int) -> int:
        """Send the queued calls from index `position` up to `end` to workers, while any worker has capacity.

        A call may have a balancing policy, an object that chooses its worker. If the policy chooses no worker or a
        fully busy one, the call is skipped and stays queued. Return the index at which the scan stopped.
        """
        calls = self.queue.calls
        while position < len(calls) and position < end and (best := self._worker_with_most_free_slots()):
            if (worker := self._worker_for(calls[position]) if calls[position].policy else best) is None:
                position += 1
            elif not self._offer(call := self.queue.take(position), worker):
                self.queue.put_back(call)
                break
        return position

    def _redispatch(self) -> None:
        """Try again to send the queued calls that are waiting for a particular worker. A timer calls this.

        A call's balancing policy can keep it queued for a preferred worker, even though other workers are free. The
        policy may accept another worker once the call has waited longer.
        """
        self._timer = None
        self._dispatch()

    def _worker_for(self, call: Call) -> WorkerState | None:
        if call.policy is None:
            return self._worker_with_most_free_slots()
        if (pinned := call.pinned) and not pinned.accepting and not pinned.is_unresponsive:
            call.pinned = None
            return pinned
        if self.awaits_probe_responses or not (workers := self.available_workers):
            return None
        worker = call.policy.choose(workers, time.monotonic() - call.arrived)
        return worker if worker and worker.free > 0 else None

    def _worker_with_most_free_slots(self) -> WorkerState | None:
        best, most_free = None, 0
        for worker in self.worker_states.values():
            if (free := worker.free) > most_free:
                best, most_free = worker, free
        return best

    def _offer(self, call: Call, worker: WorkerState) -> bool:
        """Send a call to a worker, and return whether the bus accepted the message.

        Each attempt gets a new call id, so that late messages about an earlier attempt are ignored.
        """
        call.request.timeout_seconds = call.deadline - time.monotonic()
        call.id = call.request.call = str(next(_OFFER_IDS))
        sent = worker.send(call.offer, subjects.bounce(self._dispatcher, call.request_id))
        if sent:
            call.attach(worker)
            call.worker = worker.address
            if call.policy:
                call.policy.on_offered(worker)
        return sent

    def _slot_request(self) -> SlotRequest:
        """Build the message that asks a worker to reserve capacity for this pool's first queued call.

        If no call is queued, the message is empty, which withdraws any earlier request.
        """
        if not self.queue.calls:
            return SlotRequest()
        first = self.queue.calls[0]
        return SlotRequest(time.monotonic() - first.arrived, first.rank[0], self.queue.next_accounts())

    def _on_status(self, address: WorkerAddress, status: WorkerStatus) -> None:
        worker = self.worker_states.get(address)
        if worker is None:
            worker = self.worker_states[address] = WorkerState(self._bus, self._dispatcher, address)
        if status.gone:
            self._remove_worker(worker, "The instance has stopped.")
            return
        worker.accepting, worker.limit, worker.missed_heartbeats = status.accepting, status.limit, 0
        worker.used_by_others = sum(status.taken.values()) - status.taken.get(self._dispatcher, 0)
        if status.reserved:
            worker.slot_requested = False
        calls_before = len(worker.streams)
        self._dispatch()
        if status.reserved and len(worker.streams) == calls_before and (worker.free > 0 or not self.queue.calls):
            worker.send(SlotRequest())

    def _on_refusal(self, worker: WorkerState, refusal: Refused) -> None:
        call = worker.streams.get(refusal.call)
        if not isinstance(call, Call):
            return
        worker.accepting = refusal.accepting
        call.failed_connects += refusal.unreachable
        if call.failed_connects >= _MAX_FAILED_CONNECTS:
            call.fail(
                CallAborted(Abort(call.id, "The function accepts no connections.", source="inference-connection"))
            )
            return
        self._requeue(call)
        worker.used_by_others, worker.slot_requested = worker.limit - len(worker.streams), False
        self._dispatch()

    def _requeue(self, call: Call) -> None:
        call.detach()
        self.queue.put_back(call)
        call.mark_slow()

    def _remove_worker(self, worker: WorkerState, detail: str) -> None:
        del self.worker_states[worker.address]
        worker.abort_all(detail)

    def _timeout_error(self, call: Call) -> TimedOut:
        if call.link:
            return TimedOut("The function did not start responding in time. Raise NVCF-POLL-SECONDS to wait longer.")
        if self.has_workers:
            return TimedOut("The call did not run: every instance stayed busy for all of NVCF-POLL-SECONDS.")
        return TimedOut(
            "The call did not run: the function is on a cold start, and no instance is ready.", retry_after=5
        )
