"""The dispatcher, which sends function calls to workers and keeps one pool of workers for each version.

It passes incoming bus messages to the right pool, runs the pools' timers, and reports their load.
"""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable

from fnplane_contracts.errors import Overloaded, Unavailable
from fnplane_core.bus import Bus, Message
from fnplane_relay.dispatcher.call import Call
from fnplane_relay.dispatcher.pool import WorkerPool
from fnplane_relay.dispatcher.queue import QueueLimits
from fnplane_relay.dispatcher.worker_state import WorkerState
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.link import HEARTBEAT_SECONDS
from fnplane_relay.protocol.load import LoadReport
from fnplane_relay.protocol.subjects import ANY_WORKER, WorkerAddress

_TICKS_PER_HEARTBEAT = 4
_HEARTBEATS_PER_PROBE = 5
_IDLE_POOL_TTL_SECONDS = 600
_BUS_OUTAGE_TIMEOUT_SECONDS = 5
_PROBE_POLL_SECONDS = 0.002
_MAX_VERSIONS_PER_EXTRA_REPORT = 32


class Dispatcher:
    """Sends the function calls that one `invocation` replica receives to workers.

    It keeps one `WorkerPool` for each function version.
    """

    def __init__(self, bus: Bus, limits: QueueLimits) -> None:
        self.name = secrets.token_hex(6)
        self.pools: dict[str, WorkerPool] = {}
        self._bus = bus
        self._limits = limits
        self._report_scheduled = False
        self._needing_instances: set[str] = set()
        self._bus_up_at = time.monotonic()
        self._subscriptions = [
            bus.subscribe(subjects.to_dispatcher(self.name, ANY_WORKER), self._on_frame),
            bus.subscribe(subjects.announcement(ANY_WORKER), self._on_frame),
            bus.subscribe(subjects.bounce(self.name, "*"), self._on_bounce),
            bus.subscribe(subjects.LOAD_REQUEST, lambda _: self._schedule_load_report()),
        ]

    def submit(self, version: str, call: Call) -> None:
        """Send a call to a worker, or queue it.

        If the queue is full, calls of an account that uses more of the queue may be rejected to make room. Raises
        `Overloaded` if no room can be made.
        """
        pool = self.pools.get(version) or self._create_pool(version)
        pool.submit(call)
        if call.link is None and len(pool.queue.calls) == 1 and not pool.has_workers:
            pool.probe_workers()
            self._schedule_load_update(version)

    def move(self, call: Call, version: str) -> None:
        """Move a queued call to another version. It fails with `Overloaded` if that version's queue has no room."""
        call.leave_pool()
        try:
            self.submit(version, call)
        except Overloaded as error:
            call.fail(error)

    def request_instance(self, version: str) -> None:
        """Report a load of one call for a function version, without queueing a call.

        If the version has no instance, the report makes the control plane start one.
        """
        pool = self.pools.get(version) or self._create_pool(version)
        if pool.record_demand():
            pool.probe_workers()
            self._schedule_load_update(version)

    def find(self, request_id: str) -> Call | None:
        """Return the queued or running call that has this request id, if any."""
        return next((pool.calls[request_id] for pool in self.pools.values() if request_id in pool.calls), None)

    def has_workers(self, version: str) -> bool:
        return version in self.pools and self.pools[version].has_workers

    def known_workers(self, version: str) -> list[WorkerState]:
        """Return a version's workers, oldest first, with those that accept no calls but have not stopped."""
        pool = self.pools.get(version)
        return [worker for worker in pool.worker_states.values() if worker.limit] if pool else []

    def discover_workers(self, version: str) -> None:
        """Ask a version's workers to report, without starting an instance if it has none."""
        pool = self.pools.get(version) or self._create_pool(version)
        pool.keep_active()
        pool.probe_workers()

    async def available_workers(self, versions: list[str]) -> list[WorkerState]:
        """Return the workers of these function versions that accept calls.

        The dispatcher stops checking on a version's workers while the version has no calls, and those workers then
        count as unresponsive. So this method first asks them for their status, and waits briefly for the replies.
        Otherwise an idle version would seem to have no workers, and code that chooses between versions would never
        choose it.

        A version that this dispatcher does not track in `pools` is skipped, even if it has workers. Calling `submit` or
        `request_instance` for a version starts tracking it.
        """
        pools = [self.pools[version] for version in versions if version in self.pools]
        for pool in pools:
            pool.keep_active()
        while any(pool.awaits_probe_responses for pool in pools):  # noqa: ASYNC110  # The wait lasts 0.25 s at most.
            await asyncio.sleep(_PROBE_POLL_SECONDS)
        return [worker for pool in pools for worker in pool.available_workers]

    def fail_queued(self, version: str, error_for: Callable[[str], Exception | None]) -> None:
        """Fail some or all of a function version's queued calls, depending on their account.

        `error_for` takes an account. It returns the error to fail that account's calls with, or None to leave them
        queued.
        """
        if pool := self.pools.get(version):
            for account, calls in list(pool.queue.by_account.items()):
                for call in list(calls) if error_for(account) else ():
                    call.close(error_for(account))

    async def run(self) -> None:
        """Until cancelled, time out overdue calls, and send heartbeats and load reports.

        On cancellation, send a last load report, which says that this dispatcher is stopping.
        """
        try:
            for ticks in itertools.count():
                self._tick(ticks)
                await asyncio.sleep(HEARTBEAT_SECONDS / _TICKS_PER_HEARTBEAT)
        finally:
            for subscription in self._subscriptions:
                subscription.cancel()
            self._bus.publish(subjects.LOAD, frames.encode(LoadReport(self.name, {}, leaving=True)))

    def _create_pool(self, version: str) -> WorkerPool:
        pool = self.pools[version] = WorkerPool(self._bus, self.name, version, self._limits)
        return pool

    def _tick(self, ticks: int) -> None:
        """Do the dispatcher's periodic work: fail overdue calls, check the bus and report the load.

        Every `_TICKS_PER_HEARTBEAT` ticks, also send heartbeats to the workers, and forget the worker pools of function
        versions that have long had no calls.
        """
        now = time.monotonic()
        heartbeats, phase = divmod(ticks, _TICKS_PER_HEARTBEAT)
        busy_pools = [pool for pool in self.pools.values() if pool.calls]
        for pool in busy_pools:
            pool.tick(now)
        self._check_bus(now)
        # A queue makes the autoscaler's work urgent, but a long report is too costly to send at every tick.
        is_urgent = len(busy_pools) <= _MAX_VERSIONS_PER_EXTRA_REPORT and any(pool.queue.calls for pool in busy_pools)
        if phase == 0 or is_urgent:
            self._report_load()
        if phase:
            return
        for version, pool in list(self.pools.items()):
            if heartbeats % _HEARTBEATS_PER_PROBE == 0 and pool.load():
                pool.probe_workers()  # Discover any worker whose announcement was lost.
            pool.heartbeat()
            if not pool.calls and pool.used_at < now - _IDLE_POOL_TTL_SECONDS:
                del self.pools[version]

    def _check_bus(self, now: float) -> None:
        """Fail all queued calls if the message bus has been down for too long.

        During a shorter outage, such as a restart of the bus, the calls stay queued.
        """
        try:
            self._bus.check()
            self._bus_up_at = now
        except Unavailable as error:
            if now - self._bus_up_at > _BUS_OUTAGE_TIMEOUT_SECONDS:
                detail = f"The call did not run. {error}"
                for version in self.pools:
                    self.fail_queued(version, lambda _: Unavailable(detail))

    def _on_frame(self, message: Message) -> None:
        address = WorkerAddress.from_subject(message.subject)
        if (pool := self.pools.get(address.version)) and (frame := frames.decode(message.data)):
            pool.receive(address, frame)

    def _on_bounce(self, message: Message) -> None:
        if (call := self.find(subjects.last_token(message.subject))) and call.pool:
            call.pool.on_bounce(call)

    def _schedule_load_report(self) -> None:
        """Publish a load report on the next iteration of the event loop, unless one is already scheduled.

        Several changes in the same iteration therefore cause only one report.
        """
        if not self._report_scheduled:
            self._report_scheduled = True
            asyncio.get_running_loop().call_soon(self._report_load)

    def _schedule_load_update(self, version: str) -> None:
        """Publish one version's load on the next iteration of the event loop. This triggers its cold start."""
        if not self._needing_instances:
            asyncio.get_running_loop().call_soon(self._update_load)
        self._needing_instances.add(version)

    def _update_load(self) -> None:
        versions, self._needing_instances = self._needing_instances, set()
        loads = {version: load for version in versions if (pool := self.pools.get(version)) and (load := pool.load())}
        self._bus.publish(subjects.LOAD_UPDATE, frames.encode(LoadReport(self.name, loads)))

    def _report_load(self) -> None:
        self._report_scheduled = False
        loads = {version: load for version, pool in self.pools.items() if (load := pool.load())}
        self._bus.publish(subjects.LOAD, frames.encode(LoadReport(self.name, loads)))
