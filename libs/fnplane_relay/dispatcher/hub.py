"""The dispatcher, which routes bus messages to worker pools, drives their timers and reports their load."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable

from fnplane_core.bus import Bus, Message
from fnplane_core.errors import Unavailable
from fnplane_relay import frames, subjects
from fnplane_relay.dispatcher.call import Call
from fnplane_relay.dispatcher.lane import Lane, Peer
from fnplane_relay.dispatcher.queue import QueueLimits
from fnplane_relay.link import PULSE_SECONDS
from fnplane_relay.load import LoadReport
from fnplane_relay.subjects import EVERY_WORKER, Address

_TICKS_PER_PULSE = 4
_PULSES_PER_ROLL_CALL = 5
_FORGET_SECONDS = 600
_BUS_PATIENCE_SECONDS = 5
_LOOK_AGAIN_SECONDS = 0.002


class Dispatcher:
    """Sends one replica's calls to workers, using one `WorkerPool` for each function version."""

    def __init__(self, bus: Bus, limits: QueueLimits) -> None:
        self.name = secrets.token_hex(6)
        self.lanes: dict[str, Lane] = {}
        self._bus = bus
        self._limits = limits
        self._report_due = False
        self._bus_up_at = time.monotonic()
        self._subscriptions = [
            bus.subscribe(subjects.to_dispatcher(self.name, EVERY_WORKER), self._on_frame),
            bus.subscribe(subjects.announcement(EVERY_WORKER), self._on_frame),
            bus.subscribe(subjects.bounce(self.name, "*"), self._on_bounce),
            bus.subscribe(subjects.LOAD_WANTED, lambda _: self._report_soon()),
        ]

    def submit(self, version: str, call: Call) -> None:
        """Send the call to a worker, or queue it. Raises `Overloaded` if the queue is full."""
        lane = self.lanes.get(version) or self._open_lane(version)
        lane.submit(call)
        if call.link is None and len(lane.queue.calls) == 1 and not lane.has_workers:
            lane.call_the_roll()
            self._report_soon()  # This load report triggers the cold start.

    def wake(self, version: str) -> None:
        """Report demand for a version so that an instance is started, without queueing a call."""
        lane = self.lanes.get(version) or self._open_lane(version)
        if lane.count_absent_call():
            lane.call_the_roll()
            self._report_soon()

    def find(self, id: str) -> Call | None:
        """Return the queued or running call that has this request id, if any."""
        return next((lane.calls[id] for lane in self.lanes.values() if id in lane.calls), None)

    def has_workers(self, version: str) -> bool:
        return version in self.lanes and self.lanes[version].has_workers

    async def pool(self, versions: list[str]) -> list[Peer]:
        """Return the workers of these versions that accept calls.

        An idle pool treats its workers as unresponsive, so they are probed first. Otherwise the version of an idle pool
        would never be chosen.
        """
        lanes = [self.lanes[version] for version in versions if version in self.lanes]
        for lane in lanes:
            lane.watch()
        while any(lane.awaits_answers for lane in lanes):  # noqa: ASYNC110  # The wait lasts 0.25 s at most.
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        return [peer for lane in lanes for peer in lane.workers]

    def fail_waiting(self, version: str, error_for: Callable[[str], Exception | None]) -> None:
        """Fail the version's queued calls of every account for which `error_for` returns an error."""
        if lane := self.lanes.get(version):
            for account, calls in list(lane.queue.by_account.items()):
                for call in list(calls) if error_for(account) else ():
                    call.close(error_for(account))

    async def run(self) -> None:
        """Drive timeouts, heartbeats and load reports until cancelled, then send a final load report."""
        try:
            for ticks in itertools.count():
                self._tick(ticks)
                await asyncio.sleep(PULSE_SECONDS / _TICKS_PER_PULSE)
        finally:
            for subscription in self._subscriptions:
                subscription.cancel()
            self._bus.publish(subjects.LOAD, frames.encode(LoadReport(self.name, {}, leaving=True)))

    def _open_lane(self, version: str) -> Lane:
        lane = self.lanes[version] = Lane(self._bus, self.name, version, self._limits)
        return lane

    def _tick(self, ticks: int) -> None:
        now = time.monotonic()
        pulses, phase = divmod(ticks, _TICKS_PER_PULSE)
        busy = [lane for lane in self.lanes.values() if lane.calls]
        for lane in busy:
            lane.tick(now)
        self._mind_the_bus(now)
        if phase == 0 or any(lane.queue.calls for lane in busy):
            self._report()
        if phase:
            return
        for version, lane in list(self.lanes.items()):
            if pulses % _PULSES_PER_ROLL_CALL == 0 and lane.load():
                lane.call_the_roll()  # Discover any worker whose announcement was lost.
            lane.pulse()
            if not lane.calls and lane.used_at < now - _FORGET_SECONDS:
                del self.lanes[version]

    def _mind_the_bus(self, now: float) -> None:
        """Fail all queued calls if the bus has been down too long. Calls stay queued during a brief restart."""
        try:
            self._bus.check()
            self._bus_up_at = now
        except Unavailable as error:
            if now - self._bus_up_at > _BUS_PATIENCE_SECONDS:
                detail = f"The call did not run. {error}"
                for version in self.lanes:
                    self.fail_waiting(version, lambda _: Unavailable(detail))

    def _on_frame(self, message: Message) -> None:
        address = Address.ending(message.subject)
        if (lane := self.lanes.get(address.version)) and (frame := frames.decode(message.data)):
            lane.receive(address, frame)

    def _on_bounce(self, message: Message) -> None:
        if (call := self.find(subjects.last_part(message.subject))) and call.lane:
            call.lane.bounced(call)

    def _report_soon(self) -> None:
        """Schedule one load report that covers everything that happens in this iteration of the event loop."""
        if not self._report_due:
            self._report_due = True
            asyncio.get_running_loop().call_soon(self._report)

    def _report(self) -> None:
        self._report_due = False
        loads = {version: load for version, lane in self.lanes.items() if (load := lane.load())}
        self._bus.publish(subjects.LOAD, frames.encode(LoadReport(self.name, loads)))
