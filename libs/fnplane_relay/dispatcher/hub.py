"""The dispatcher: it routes the bus's messages to lanes, keeps their time, and reports their load."""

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
        """Send the call, or queue it. Raises `Overloaded` if the queue is full."""
        lane = self.lanes.get(version) or self._open_lane(version)
        lane.submit(call)
        if call.link is None and len(lane.queue.calls) == 1 and not lane.has_workers:
            lane.call_the_roll()
            self._report_soon()  # This is what begins a cold start.

    def wake(self, version: str) -> None:
        """Ask for an instance of a version, as a call would, without leaving a call to wait for it."""
        lane = self.lanes.get(version) or self._open_lane(version)
        if lane.count_absent_call():
            lane.call_the_roll()
            self._report_soon()

    def find(self, id: str) -> Call | None:
        return next((lane.calls[id] for lane in self.lanes.values() if id in lane.calls), None)

    def has_workers(self, version: str) -> bool:
        return version in self.lanes and self.lanes[version].has_workers

    async def pool(self, versions: list[str]) -> list[Peer]:
        """The workers of all these. A lane at rest doubts its own, so they are asked, or it would never be chosen."""
        lanes = [self.lanes[version] for version in versions if version in self.lanes]
        for lane in lanes:
            lane.watch()
        while any(lane.awaits_answers for lane in lanes):  # noqa: ASYNC110 (It lasts a quarter of a second at most.)
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        return [peer for lane in lanes for peer in lane.workers]

    def fail_waiting(self, version: str, error_for: Callable[[str], Exception | None]) -> None:
        """End the queued calls of each account for which there is an error."""
        if lane := self.lanes.get(version):
            for account, calls in list(lane.queue.by_account.items()):
                for call in list(calls) if error_for(account) else ():
                    call.close(error_for(account))

    async def run(self) -> None:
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
                lane.call_the_roll()  # Finds a worker whose announcement was lost.
            lane.pulse()
            if not lane.calls and lane.used_at < now - _FORGET_SECONDS:
                del self.lanes[version]

    def _mind_the_bus(self, now: float) -> None:
        """Calls wait out a restart of the bus in their queues, but are told of a longer outage."""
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
        """One report answers for everything that happens in this turn of the event loop."""
        if not self._report_due:
            self._report_due = True
            asyncio.get_running_loop().call_soon(self._report)

    def _report(self) -> None:
        self._report_due = False
        loads = {version: load for version, lane in self.lanes.items() if (load := lane.load())}
        self._bus.publish(subjects.LOAD, frames.encode(LoadReport(self.name, loads)))
