"""The load reports that each dispatcher publishes once a second, and the aggregator that other services read."""

import asyncio
import time
from collections.abc import Callable, Set
from contextlib import suppress
from typing import Annotated, NamedTuple
from uuid import UUID

import msgspec

from fnplane_core.bus import Bus, Message, Subscription, request
from fnplane_relay.protocol import subjects
from fnplane_relay.protocol.subjects import ANY_WORKER, WorkerAddress

REPORT_TTL_SECONDS = 5.0
_REFRESH_SECONDS = 0.5
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Load(msgspec.Struct, frozen=True):
    """The queued and running calls of one function version, at one dispatcher or summed over several."""

    queued: int = 0
    running: int = 0
    peak: int = 0
    """The highest number of concurrent calls, queued or running, in the last one to two seconds.

    It also reflects calls that started and ended between two reports.
    """
    busy: frozenset[str] = frozenset()
    """The ids of the instances that are running a call."""
    mean: float | None = None
    """The recent time-weighted average number of concurrent calls, queued or running.

    The dispatcher computes the average itself, so a reader that misses one report still gets a correct value from the
    next.
    """
    sure_peak: int = 0
    """A lower bound on the recent peak of concurrent calls: the highest peak at any single dispatcher.

    The `peak` field, in contrast, adds up all the dispatchers' peaks. That sum can be too high, because the dispatchers
    may have peaked at different moments.
    """

    @property
    def average(self) -> float:
        """The recent mean number of concurrent calls or, if no mean was reported, the number queued or running now."""
        return self.queued + self.running if self.mean is None else self.mean

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.queued + other.queued,
            self.running + other.running,
            self.peak + other.peak,
            self.busy | other.busy,
            self.average + other.average,
            max(self.sure_peak, other.sure_peak),
        )


_NO_LOAD = Load()


class LoadReport(msgspec.Struct):
    """One dispatcher's load. `leaving` marks the last report of a dispatcher that is shutting down.

    A report on the subject `LOAD_UPDATE` has only the versions that have just come to need an instance, and amends the
    dispatcher's last full report. Its cost therefore does not grow with the number of other versions.
    """

    dispatcher: str
    versions: dict[str, Load]
    """The load by version id. Versions with no load are omitted."""
    leaving: bool = False


class QueuePosition(msgspec.Struct):
    """The reply to a query for one call's position in the queue."""

    account: str
    function_id: UUID
    version_id: UUID
    ahead: int | None
    """The number of calls ahead of this one in its dispatcher's queue, or None if it is no longer queued."""


class LoadAggregator:
    """Collects the load reports of all dispatchers and workers, and sums them for each function version."""

    def __init__(self, bus: Bus, clock: Callable[[], float] = time.monotonic) -> None:
        self._bus = bus
        self._clock = clock
        self._reports: dict[str, tuple[float, LoadReport]] = {}
        self._held: dict[str, dict[str, tuple[float, int]]] = {}
        self._report_arrived = asyncio.Event()

    @property
    def dispatchers(self) -> list[str]:
        """The names of the dispatchers that have reported recently."""
        self._expire_reports()
        return list(self._reports)

    @property
    def oldest_report_age(self) -> float:
        """The seconds since the oldest of the dispatchers' current reports arrived, or 0 if there is none."""
        self._expire_reports()
        now = self._clock()
        return max((now - received_at for received_at, _ in self._reports.values()), default=0.0)

    def listen(self, on_load: Callable[[UUID], None] | None = None) -> Subscription:
        """Subscribe to load reports. `on_load` is called with the id of each version that a report mentions."""

        def on_report(message: Message) -> None:
            report = msgspec.msgpack.decode(message.data, type=LoadReport)
            self._reports[report.dispatcher] = (self._clock(), report)
            if report.leaving:
                del self._reports[report.dispatcher]
            self._expire_held_counts()
            self._report_arrived.set()
            self._report_arrived.clear()
            if on_load:
                for version in report.versions:
                    on_load(UUID(version))

        def on_update(message: Message) -> None:
            update = msgspec.msgpack.decode(message.data, type=LoadReport)
            # Without a full report, the dispatcher's other versions would seem to have no load.
            if last := self._reports.get(update.dispatcher):
                last[1].versions.update(update.versions)
                if on_load:
                    for version in update.versions:
                        on_load(UUID(version))

        def on_held_count(message: Message) -> None:
            version, instance, _ = WorkerAddress.from_subject(message.subject)
            count = msgspec.msgpack.decode(message.data, type=_Count)
            self._held.setdefault(version, {})[instance] = (self._clock(), count)
            if on_load:
                on_load(UUID(version))

        handlers = {subjects.LOAD: on_report, subjects.LOAD_UPDATE: on_update, subjects.held(ANY_WORKER): on_held_count}
        return _Subscriptions([self._bus.subscribe(subject, handler) for subject, handler in handlers.items()])

    def load(self, version_id: UUID, instances: Set[str] | None = None) -> Load | None:
        """Return a function version's load, summed over all dispatchers that have reported recently.

        The sum includes what only workers count: sticky sessions, and running calls that have returned 202. Return None
        if no dispatcher has reported recently. That may be due to a fault, so the caller must not treat None as zero
        load.
        """
        self._expire_reports()
        if not self._reports:
            return None
        version, at_workers = str(version_id), self.held(version_id, instances)
        return sum((report.versions.get(version, _NO_LOAD) for _, report in self._reports.values()), at_workers)

    def held(self, version_id: UUID, instances: Set[str] | None = None) -> Load:
        """Return a function version's load from sticky sessions, and from running calls that have returned 202.

        Dispatchers do not count this load, so the workers report it.

        If `instances` is given, only the workers of those instances are counted. This excludes a worker that keeps
        reporting after its instance or cluster has been removed.
        """
        if not (reports := self._held and self._held.get(str(version_id))):
            return _NO_LOAD
        held = {id: count for id, (_, count) in reports.items() if count and (instances is None or id in instances)}
        calls = sum(held.values())
        return Load(running=calls, peak=calls, busy=frozenset(held), sure_peak=calls)

    async def fresh_load(self, version_id: UUID, instances: Set[str] | None = None) -> Load | None:
        """Ask every dispatcher for a new load report, and then return a function version's total load.

        The arguments and the result are the same as for the `load` method, which uses the reports already received.
        """
        await self.refresh()
        return self.load(version_id, instances)

    async def position(self, request_id: UUID) -> QueuePosition | None:
        """Ask all replicas of the `invocation` service for a call's position in their queues.

        The replica that has the call replies. If the call has already returned 202, any replica can reply. Return None
        if no reply arrives in time.
        """
        try:
            reply = await request(self._bus, subjects.position(str(request_id)), b"?", timeout=2 * _REFRESH_SECONDS)
        except TimeoutError:
            return None
        return msgspec.msgpack.decode(reply, type=QueuePosition)

    async def refresh(self) -> None:
        """Ask every dispatcher to report its queued and running calls now.

        Wait briefly for the reports, until each dispatcher that is already known has sent a new one.
        """
        requested_at = self._clock()
        self._expire_reports()
        self._bus.publish(subjects.LOAD_REQUEST, b"")
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                while not self._reports or any(received_at < requested_at for received_at, _ in self._reports.values()):
                    await self._report_arrived.wait()

    def _expire_reports(self) -> None:
        now = self._clock()
        self._reports = {name: last for name, last in self._reports.items() if now - last[0] <= REPORT_TTL_SECONDS}

    def _expire_held_counts(self) -> None:
        since = self._clock() - REPORT_TTL_SECONDS
        recent = {
            version: {id: (received_at, count) for id, (received_at, count) in counts.items() if received_at >= since}
            for version, counts in self._held.items()
        }
        self._held = {version: counts for version, counts in recent.items() if counts}


class _Subscriptions(NamedTuple):
    members: list[Subscription]

    def cancel(self) -> None:
        for subscription in self.members:
            subscription.cancel()
