"""The worker, which tells dispatchers about one function instance and forwards their calls to it.

A worker has no queue: it admits or refuses each call immediately.
"""

import asyncio
import itertools
import math
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from uuid import UUID

from fnplane_core.bus import Bus, Message
from fnplane_core.server.metrics import LatencyHistogram
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.frames import (
    CALL_GONE_STATUS,
    HELD_BY_WORKER,
    Abort,
    AssetRequestStart,
    CallMode,
    Cancel,
    JoinSession,
    LeaveSession,
    Refused,
    RequestStart,
    ResultReady,
    SessionJoined,
    SlotRequest,
    WorkerStatus,
)
from fnplane_relay.protocol.http1_client import ConnectionPool
from fnplane_relay.protocol.link import HEARTBEAT_SECONDS, Link
from fnplane_relay.protocol.subjects import WorkerAddress
from fnplane_relay.worker.abandoned_calls import AbandonedCalls
from fnplane_relay.worker.exchange import Exchange
from fnplane_relay.worker.http_exchange import HttpExchange
from fnplane_relay.worker.pollable_call import PollableCall
from fnplane_relay.worker.session import WorkerSession
from fnplane_relay.worker.slots import SlotAllocator
from fnplane_relay.worker.unstored_results import UnstoredResults
from fnplane_relay.worker.upstream import Upstream

_RESERVATION_SECONDS = 0.25
_HEARTBEATS_PER_SWEEP = 60
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.005, 0.1


class Worker:
    """Serves calls from all dispatchers for one function instance, up to the instance's concurrency limit."""

    def __init__(
        self, bus: Bus, upstream: Upstream, on_unreachable: Callable[[], None], abandoned_seconds: float = math.inf
    ) -> None:
        self.abandoned = AbandonedCalls(abandoned_seconds)
        self.latencies = LatencyHistogram()
        self._bus = bus
        self._upstream = upstream
        self._on_unreachable = on_unreachable
        self._address = WorkerAddress(upstream.version_id, upstream.instance_id, secrets.token_hex(4))
        self._pool = ConnectionPool(upstream.host, upstream.port)
        self._slots = SlotAllocator(upstream.max_concurrency)
        self._links: dict[str, Link] = {}
        self._holders: dict[Exchange, str] = {}
        """The calls and sticky sessions that occupy a slot, each with the name under which the slot is counted.

        That is normally the name of the dispatcher that sent the call. It is `HELD_BY_WORKER` for a sticky session, for
        a call that has returned 202, and for an abandoned call.
        """
        self._call_ended = asyncio.Event()
        self._held: dict[str, PollableCall | WorkerSession] = {}
        self._unstored = UnstoredResults(self._announce_result)
        self._accepting = self._is_draining = False
        self._was_busy = False
        upstream.assets.clear()
        self._subscriptions = [
            bus.subscribe(subjects.to_worker(self._address, "*"), self._on_frame),
            bus.subscribe(subjects.probe(upstream.version_id, "*"), self._on_probe),
        ]

    @property
    def calls(self) -> int:
        """The number of slots in use, by running calls and by sticky sessions."""
        return self._slots.in_use

    def set_accepting(self, accepting: bool) -> None:
        """Start or stop accepting new calls and new sticky sessions.

        Calls in progress continue, and a sticky session that is already open can still make new calls.
        """
        self._accepting = accepting
        self._announce_with_retry(_FIRST_RETRY_SECONDS)

    def resize(self, max_concurrency: int) -> None:
        """Change the number of slots, and tell the dispatchers. Running calls are not affected."""
        if max_concurrency != self._slots.limit:
            self._slots.limit = max_concurrency
            self._announce(self._status())

    async def drain(self) -> None:
        """Stop accepting calls, and wait until the worker can stop without losing anything.

        That is when all running calls and sticky sessions have ended, and the control plane has stored all results. A
        sticky session that has no client connection is ended at once.
        """
        self._is_draining, was_accepting = True, self._accepting
        self.set_accepting(False)
        for session in self._disconnected_sessions():
            session.end()
        # Allow time to refuse calls in transit, so that they are retried elsewhere instead of failing at shutdown.
        if was_accepting:
            await asyncio.sleep(_RESERVATION_SECONDS)
        while len(self._holders) > len(self.abandoned):
            self._call_ended.clear()
            await self._call_ended.wait()
        await self._unstored.wait_until_stored()

    async def run(self) -> None:
        """Send heartbeats until cancelled. Then abort every open call, and announce that this worker has stopped."""
        try:
            for heartbeats in itertools.count(1):
                await asyncio.sleep(HEARTBEAT_SECONDS)
                self._heartbeat()
                if heartbeats % _HEARTBEATS_PER_SWEEP == 0:
                    self._upstream.outputs.sweep()
        finally:
            self._accepting = False
            for subscription in self._subscriptions:
                subscription.cancel()
            for link in list(self._links.values()):
                link.abort_all(frames.INSTANCE_STOPPED)
                link.send(WorkerStatus(False, 0, {}, gone=True))
            self._announce(WorkerStatus(False, 0, {}))
            tasks = [exchange.task for exchange in self._holders if exchange.task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self.abandoned.close()
            self._upstream.outputs.close()
            self._pool.close()
            self._unstored.close()

    def _heartbeat(self) -> None:
        for dispatcher, link in list(self._links.items()):
            if link.is_silent:
                link.abort_all("The platform stopped responding.")
            link.heartbeat()
            if not link.streams:
                del self._links[dispatcher]
        if self._was_busy or self._slots.in_use:
            self._announce(self._status())
        if self._held or self.abandoned:
            self._report_held()
        self.abandoned.tick(has_other_calls=len(self._holders) > len(self.abandoned))
        self._unstored.tick()
        self._was_busy = bool(self._slots.in_use)

    def _on_frame(self, message: Message) -> None:
        dispatcher = subjects.last_token(message.subject)
        if frame := frames.decode(message.data):
            link = self._links.get(dispatcher) or self._link(dispatcher)
            link.receive(frame)
            if isinstance(frame, RequestStart):
                self._on_request(dispatcher, link, frame)
            elif isinstance(frame, AssetRequestStart):
                self._on_request(dispatcher, link, frame.request, frame.assets)
            elif isinstance(frame, SlotRequest):
                self._on_slot_request(dispatcher, frame)
            elif isinstance(frame, Cancel):
                self._on_cancel(frame.request_id)
            elif isinstance(frame, LeaveSession) and isinstance(
                session := self._held.get(frame.session_id), WorkerSession
            ):
                session.leave(broken=frame.broken and not self._is_draining)

    def _on_probe(self, message: Message) -> None:
        dispatcher = subjects.last_token(message.subject)
        frame = frames.decode(message.data)
        if isinstance(frame, SlotRequest) and dispatcher not in self._on_slot_request(dispatcher, frame):
            self._link(dispatcher).send(self._status())

    def _on_slot_request(self, dispatcher: str, slot_request: SlotRequest) -> list[str]:
        """Record that a dispatcher is waiting for a free slot (capacity for one call), or no longer is.

        Then reserve any free slots for waiting dispatchers, and return the names of those that got one.
        """
        if slot_request.waited is None:
            self._slots.withdraw(dispatcher)
        else:
            self._slots.add_waiter(
                dispatcher, slot_request.priority, slot_request.accounts, time.monotonic() - slot_request.waited
            )
            if not self._slots.has_free and (disconnected := self._disconnected_sessions()):
                disconnected[0].end()  # A queued call takes precedence over a client that might reconnect.
        return self._reserve_slots()

    def _on_request(
        self, dispatcher: str, link: Link, request: RequestStart, assets: Sequence[tuple[UUID, int]] = ()
    ) -> None:
        if request.mode is CallMode.POLL:
            self._on_poll(link, request)
        elif request.in_session:
            self._on_session_call(link, request)
        elif not ((self._accepting or (request.is_pinned and self._is_draining)) and self._slots.admit(dispatcher)):
            link.send(Refused(request.call, self._accepting))
        elif request.mode is CallMode.OPEN_SESSION:
            self._holders[opening := Exchange(request, link, self._on_end)] = dispatcher
            opening.spawn(self._run_session(opening))
        else:
            exchange = HttpExchange(request, link, self._upstream, self._pool, self._on_end)
            self._holders[exchange] = dispatcher
            exchange.on_abandoned = self._on_abandoned
            if request.mode is CallMode.COLLECT:
                exchange.on_slow_result = self._collect_slowly
            exchange.start(assets)

    def _on_poll(self, link: Link, request: RequestStart) -> None:
        exchange = Exchange(request, link)
        if request.request_id in self._unstored:
            self._unstored.send(exchange)
        elif isinstance(held := self._held.get(request.request_id), PollableCall) and not held.has_ended:
            held.poll(exchange)
        else:
            exchange.abort(Abort(request.call, "The instance no longer has the call.", CALL_GONE_STATUS))

    def _on_cancel(self, request_id: str) -> None:
        if request_id in self._unstored:
            self._unstored.remove(request_id)
        elif (held := self._held.get(request_id)) and held.first.task:
            held.first.task.cancel()

    def _on_session_call(self, link: Link, request: RequestStart) -> None:
        if isinstance(session := self._held.get(request.request_id), WorkerSession) and not session.has_ended:
            session.start(request, link)
        else:
            link.send(Refused(request.call, self._accepting))

    def _on_join(self, session: WorkerSession, message: Message) -> None:
        if isinstance(join := frames.decode(message.data), JoinSession):
            session.join()
            self._link(subjects.last_token(message.subject)).send(SessionJoined(join.call, session.owner))

    def _collect_slowly(self, exchange: HttpExchange) -> None:
        call = PollableCall(exchange, self._upstream.max_result_bytes, self._bus, self._unstored, self._hold)
        exchange.spawn(call.run())

    def _stop_accepting(self) -> None:
        self._accepting = False
        self._on_unreachable()

    async def _run_session(self, exchange: Exchange) -> None:
        session = WorkerSession(exchange, self._upstream, self._stop_accepting)
        subscription = self._bus.subscribe(subjects.session(session.request_id, "*"), partial(self._on_join, session))
        try:
            self._hold(session)
            exchange.start_response(200, [], b"", True)
            exchange.detach()
            await session.run()
        finally:
            subscription.cancel()

    def _disconnected_sessions(self) -> list[WorkerSession]:
        return [
            session
            for session in self._held.values()
            if isinstance(session, WorkerSession) and session.is_disconnected and not session.has_ended
        ]

    def _hold(self, held: PollableCall | WorkerSession) -> None:
        """Keep a slot occupied for a call or sticky session that continues after its dispatcher gets a response.

        A slot is the capacity for one concurrent call. The dispatcher is about to get a complete response: a 202, or
        the confirmation that a session is open. It would then assume that the slot is free. So this method counts the
        slot as the worker's own instead of the dispatcher's, and sends the dispatcher a status that shows the slot as
        taken.
        """
        self._held[held.request_id] = held
        self._take_over_slot(held.first)

    def _on_abandoned(self, exchange: HttpExchange) -> None:
        self._held.pop(exchange.request.request_id, None)
        self.abandoned.add(exchange)
        self._take_over_slot(exchange)
        self._call_ended.set()

    def _take_over_slot(self, exchange: Exchange) -> None:
        dispatcher, self._holders[exchange] = self._holders[exchange], HELD_BY_WORKER
        self._slots.transfer(dispatcher, HELD_BY_WORKER)
        if dispatcher != HELD_BY_WORKER:
            self._link(dispatcher).send(self._status())
        self._report_held()

    def _on_end(self, exchange: Exchange) -> None:
        holder, now = self._holders.pop(exchange), time.monotonic()
        self._slots.release(holder)
        self.latencies.observe(now - exchange.started_at)
        if exchange.is_answered or (exchange.status and holder is not HELD_BY_WORKER):
            self.abandoned.answered_at = now
        elif exchange.is_unreachable:
            self._stop_accepting()
        if holder is HELD_BY_WORKER:
            self._held.pop(exchange.request.request_id, None)
            self._announce(self._status())
            self._report_held()
        if self._is_draining:
            self._call_ended.set()
        if self._slots.has_waiters:
            self._reserve_slots()

    def _report_held(self) -> None:
        self._bus.publish(subjects.held(self._address), frames.encode(len(self._held) + len(self.abandoned)))

    def _announce_result(self, result_ready: ResultReady) -> None:
        self._bus.publish(subjects.result_ready(self._address), frames.encode(result_ready))

    def _reserve_slots(self) -> list[str]:
        until = time.monotonic() + _RESERVATION_SECONDS
        reserved_for = self._slots.reserve_for_waiters(until) if self._accepting else []
        for dispatcher in reserved_for:
            self._link(dispatcher).send(self._status(reserved=True))
            asyncio.get_running_loop().call_later(_RESERVATION_SECONDS, self._expire_reservation, dispatcher, until)
        return reserved_for

    def _expire_reservation(self, dispatcher: str, until: float) -> None:
        self._slots.expire_reservation(dispatcher, until)
        self._reserve_slots()

    def _link(self, dispatcher: str) -> Link:
        link = self._links.get(dispatcher)
        if link is None:
            link = self._links[dispatcher] = Link(self._bus, subjects.to_dispatcher(dispatcher, self._address))
        return link

    def _status(self, *, reserved: bool = False) -> WorkerStatus:
        return WorkerStatus(self._accepting, self._slots.limit, self._slots.taken(), reserved)

    def _announce(self, status: WorkerStatus) -> bool:
        return self._bus.publish(subjects.announcement(self._address), frames.encode(status))

    def _announce_with_retry(self, delay: float) -> None:
        """Broadcast the worker's status to the dispatchers, retrying quickly while the bus is not connected.

        A function that starts quickly can be ready before its worker has connected to the bus. Without the retries,
        queued calls would wait until a dispatcher next asked for the status.
        """
        if not self._announce(self._status()) and self._accepting and delay < _MAX_RETRY_SECONDS:
            asyncio.get_running_loop().call_later(delay, self._announce_with_retry, delay * 1.25)
