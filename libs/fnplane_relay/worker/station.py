"""The worker, which announces one instance on the bus and forwards calls to it.

A worker has no queue: it admits or refuses each call immediately.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from uuid import UUID

from fnplane_core.bus import Bus, Message
from fnplane_core.service.metrics import Latencies
from fnplane_relay import frames, subjects
from fnplane_relay.frames import (
    GONE,
    HELD,
    Abort,
    Cancel,
    Finished,
    Join,
    Joined,
    Laden,
    Leave,
    Mode,
    Open,
    Refused,
    Status,
    Want,
)
from fnplane_relay.http import ConnectionBroken, Pool
from fnplane_relay.link import PULSE_SECONDS, Broken, Link
from fnplane_relay.subjects import Address
from fnplane_relay.worker.binding import Binding
from fnplane_relay.worker.exchange import Exchange, Function, Unreachable
from fnplane_relay.worker.finished import FinishedCalls
from fnplane_relay.worker.job import Job
from fnplane_relay.worker.slots import Slots

log = logging.getLogger(__name__)

_HOLD_SECONDS = 0.25
_PULSES_PER_SWEEP = 60
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.005, 0.1


class Worker:
    """Serves calls from all dispatchers for one function instance, up to the instance's concurrency limit."""

    def __init__(self, bus: Bus, function: Function, on_unreachable: Callable[[], None]) -> None:
        self.latencies = Latencies()
        self._bus = bus
        self._function = function
        self._on_unreachable = on_unreachable
        self._address = Address(function.version_id, function.instance_id, secrets.token_hex(4))
        self._pool = Pool(function.host, function.port)
        self._slots = Slots(function.max_concurrency)
        self._links: dict[str, Link] = {}
        self._tasks: dict[asyncio.Task[None], str] = {}
        """The task of each running call, and the dispatcher name under which the call holds its slot."""
        self._held: dict[str, Job | Binding] = {}
        self._finished = FinishedCalls(self._announce_finished)
        self._accepting = self._is_draining = False
        self._was_busy = False
        function.assets.clear()
        self._subscriptions = [
            bus.subscribe(subjects.to_worker(self._address, "*"), self._on_frame),
            bus.subscribe(subjects.roll_call(function.version_id, "*"), self._on_roll_call),
        ]

    @property
    def calls(self) -> int:
        return self._slots.in_use

    def accept(self, accepting: bool) -> None:
        """Start or stop accepting new calls. Calls in progress continue."""
        self._accepting = accepting
        self._announce_soonest(_FIRST_RETRY_SECONDS)

    def resize(self, max_concurrency: int) -> None:
        if max_concurrency != self._slots.limit:
            self._slots.limit = max_concurrency
            self._announce(self._status())

    async def drain(self) -> None:
        """Stop accepting calls, and wait for running calls, for sticky sessions and for results to be stored."""
        self._is_draining, was_accepting = True, self._accepting
        self.accept(False)
        for binding in self._deserted():
            binding.end()
        # Allow time to refuse calls in transit, so that they are retried elsewhere instead of failing at shutdown.
        if was_accepting:
            await asyncio.sleep(_HOLD_SECONDS)
        while self._tasks:
            await asyncio.wait(self._tasks)
        await self._finished.until_stored()

    async def run(self) -> None:
        """Send heartbeats until cancelled. Then abort every open call, and announce that this worker has stopped."""
        try:
            for pulses in itertools.count(1):
                await asyncio.sleep(PULSE_SECONDS)
                self._pulse()
                if pulses % _PULSES_PER_SWEEP == 0:
                    self._function.outputs.sweep()
        finally:
            self._accepting = False
            for subscription in self._subscriptions:
                subscription.cancel()
            for link in self._links.values():
                link.abort_all(frames.INSTANCE_STOPPED)
                link.send(Status(False, 0, {}, gone=True))
            self._announce(Status(False, 0, {}))
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._pool.close()
            self._finished.close()

    def _pulse(self) -> None:
        for dispatcher, link in list(self._links.items()):
            if link.is_silent:
                link.abort_all("The platform stopped responding.")
            link.pulse()
            if not link.streams:
                del self._links[dispatcher]
        if self._was_busy or self._slots.in_use:
            self._announce(self._status())
        if self._held:
            self._report_held()
        self._finished.pulse()
        self._was_busy = bool(self._slots.in_use)

    def _on_frame(self, message: Message) -> None:
        dispatcher = subjects.last_part(message.subject)
        if frame := frames.decode(message.data):
            link = self._link(dispatcher)
            link.receive(frame)
            if isinstance(frame, Open):
                self._on_open(dispatcher, link, frame)
            elif isinstance(frame, Laden):
                self._on_open(dispatcher, link, frame.request, frame.assets)
            elif isinstance(frame, Want):
                self._on_want(dispatcher, frame)
            elif isinstance(frame, Cancel):
                self._on_cancel(frame.request_id)
            elif isinstance(frame, Leave) and isinstance(binding := self._held.get(frame.binding), Binding):
                binding.leave(broken=frame.broken and not self._is_draining)

    def _on_roll_call(self, message: Message) -> None:
        dispatcher = subjects.last_part(message.subject)
        if isinstance(want := frames.decode(message.data), Want) and dispatcher not in self._on_want(dispatcher, want):
            self._link(dispatcher).send(self._status())

    def _on_want(self, dispatcher: str, want: Want) -> list[str]:
        if want.waited is None:
            self._slots.withdraw(dispatcher)
        else:
            self._slots.want(dispatcher, want.priority, want.accounts, time.monotonic() - want.waited)
            if not self._slots.has_free and (deserted := self._deserted()):
                deserted[0].end()  # A queued call takes precedence over a client that might reconnect.
        return self._invite()

    def _on_open(self, dispatcher: str, link: Link, request: Open, assets: Sequence[tuple[UUID, int]] = ()) -> None:
        if request.mode is Mode.POLL:
            self._on_poll(link, request)
        elif request.bound:
            self._on_bound(link, request)
        elif self._accepting and self._slots.admit(dispatcher):
            exchange = Exchange(request, assets)
            exchange.attach(link)
            task = exchange.task = asyncio.create_task(self._serve(exchange, link))
            task.add_done_callback(partial(self._on_done, exchange))
            self._tasks[task] = dispatcher
        else:
            link.send(Refused(request.call, self._accepting))

    def _on_poll(self, link: Link, request: Open) -> None:
        exchange = Exchange(request)
        exchange.attach(link)
        if request.request_id in self._finished:
            self._finished.send(exchange)
        elif isinstance(job := self._held.get(request.request_id), Job) and not job.has_ended:
            job.poll(exchange)
        else:
            exchange.abort(Abort(request.call, "The instance no longer has the call.", GONE))

    def _on_cancel(self, request_id: str) -> None:
        if request_id in self._finished:
            self._finished.remove(request_id)
        elif job := self._held.get(request_id):
            job.task.cancel()

    def _on_bound(self, link: Link, request: Open) -> None:
        if isinstance(binding := self._held.get(request.request_id), Binding) and not binding.has_ended:
            exchange = Exchange(request)
            exchange.attach(link)
            binding.start(exchange, self._serve(exchange, link, binding))
        else:
            link.send(Refused(request.call, self._accepting))

    def _on_join(self, binding: Binding, message: Message) -> None:
        if isinstance(join := frames.decode(message.data), Join):
            binding.join()
            self._link(subjects.last_part(message.subject)).send(Joined(join.call, binding.owner))

    async def _serve(self, exchange: Exchange, link: Link, binding: Binding | None = None) -> None:
        answer, mode = exchange.pass_through, exchange.request.mode
        if mode is Mode.COLLECT:
            hold = partial(self._hold, link)
            answer = Job(exchange, self._function.max_result_bytes, self._bus, self._finished, hold).answer
        try:
            if binding:
                await binding.relay(exchange)
            elif mode is Mode.BIND:
                await self._bind(exchange, link)
            else:
                await exchange.run(self._function, self._pool, answer)
        except Unreachable:
            self._accepting = False
            if exchange.credit_given:  # The call's assets were already sent, so it cannot be retried.
                exchange.abort(
                    Abort(exchange.id, "The function accepts no connections.", source="inference-connection")
                )
            else:
                link.send(Refused(exchange.id, accepting=False, unreachable=True))
            self._on_unreachable()
        except ConnectionBroken as error:
            exchange.abort(Abort(exchange.id, f"The function failed: {error}.", source="inference-connection"))
        except Broken:
            pass
        except Exception:
            log.exception("A call could not be relayed", extra={"instance": self._function.instance_id})
            exchange.abort(Abort(exchange.id, "The instance's worker failed."))
        exchange.detach()

    async def _bind(self, exchange: Exchange, link: Link) -> None:
        binding = Binding(exchange, self._function)
        joining = self._bus.subscribe(subjects.binding(binding.request_id, "*"), partial(self._on_join, binding))
        try:
            self._hold(link, binding)
            exchange.send_head(200, [], b"", True)
            exchange.detach()
            await binding.last()
        finally:
            joining.cancel()

    def _deserted(self) -> list[Binding]:
        return [it for it in self._held.values() if isinstance(it, Binding) and it.is_deserted and not it.has_ended]

    def _hold(self, link: Link, job: Job | Binding) -> None:
        """Transfer the slot of a pollable call or a sticky session from its dispatcher to the worker.

        The dispatcher is about to consider the call finished, and must not assume that the slot is free.
        """
        self._slots.transfer(self._tasks[job.task], HELD)
        self._tasks[job.task], self._held[job.request_id] = HELD, job
        link.send(self._status())
        self._report_held()

    def _on_done(self, exchange: Exchange, task: asyncio.Task[None]) -> None:
        self._slots.release(self._tasks.pop(task))
        self.latencies.observe(time.monotonic() - exchange.began)
        if self._held.pop(exchange.request.request_id, None):
            self._announce(self._status())
            self._report_held()
        if self._slots.is_wanted:
            self._invite()

    def _report_held(self) -> None:
        self._bus.publish(subjects.held(self._address), frames.encode(len(self._held)))

    def _announce_finished(self, finished: Finished) -> None:
        self._bus.publish(subjects.finished(self._address), frames.encode(finished))

    def _invite(self) -> list[str]:
        until = time.monotonic() + _HOLD_SECONDS
        invited = self._slots.invite(until) if self._accepting else []
        for dispatcher in invited:
            self._link(dispatcher).send(self._status(invited=True))
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._lapse, dispatcher, until)
        return invited

    def _lapse(self, dispatcher: str, until: float) -> None:
        self._slots.lapse(dispatcher, until)
        self._invite()

    def _link(self, dispatcher: str) -> Link:
        link = self._links.get(dispatcher)
        if link is None:
            link = self._links[dispatcher] = Link(self._bus, subjects.to_dispatcher(dispatcher, self._address))
        return link

    def _status(self, *, invited: bool = False) -> Status:
        return Status(self._accepting, self._slots.limit, self._slots.taken(), invited)

    def _announce(self, status: Status) -> bool:
        return self._bus.publish(subjects.announcement(self._address), frames.encode(status))

    def _announce_soonest(self, retry: float) -> None:
        """Announce the worker's status, retrying quickly while the bus is not connected.

        A fast function is ready before its worker has connected, and its callers should not wait for the next probe.
        """
        if not self._announce(self._status()) and self._accepting and retry < _LAST_RETRY_SECONDS:
            asyncio.get_running_loop().call_later(retry, self._announce_soonest, retry * 1.25)
