"""The loop that observes a version, decides and applies.

Replicas need no leader. Counts are absolute, and each write names the count that it replaces, so of two that decide
alike the second changes nothing. A factor is applied only to a count that `icms` says has stood for a whole step.
"""

import time
from dataclasses import dataclass, field
from uuid import UUID

from fnplane_autoscaler import sizing, stepping
from fnplane_autoscaler.demand import Demand, Reading
from fnplane_autoscaler.fleet import Change, is_cold, is_warming_up
from fnplane_autoscaler.metrics import Metrics
from fnplane_autoscaler.promql import PromqlSource
from fnplane_autoscaler.settings import Settings
from fnplane_core.clients.icms import IcmsClient, Scale, WorkloadView, instance_ids
from fnplane_core.errors import Conflict, NotFound
from fnplane_core.loops import Loop
from fnplane_core.workloads import Autoscaling
from fnplane_relay.load import LoadBoard

_SWEEP_SECONDS = 30
_TICK_SECONDS = 1.0
_FLEET_FRESH_SECONDS = 5.0


@dataclass
class _Watch:
    demand: Demand
    fleet: list[WorkloadView] = field(default_factory=list)
    fresh_until: float = 0.0
    step_at: float = 0.0

    @property
    def policy(self) -> Autoscaling | None:
        """That of the newest specification, as a change reaches the workloads one by one."""
        return max(self.fleet, key=lambda it: it.spec.generation).spec.autoscaling if self.fleet else None


class Scaler:
    def __init__(
        self, settings: Settings, icms: IcmsClient, board: LoadBoard, promql: PromqlSource | None, metrics: Metrics
    ) -> None:
        self.loop = Loop("Scaling", self.reconcile, icms.versions_above_minimum, every=_SWEEP_SECONDS)
        self._step_seconds = settings.scaling_step_seconds
        self._sample_seconds = settings.scaling_sample_seconds
        self._icms = icms
        self._board = board
        self._promql = promql
        self._metrics = metrics
        self._watches: dict[UUID, _Watch] = {}

    def fleet_changed(self, version_id: UUID) -> None:
        if watch := self._watches.get(version_id):
            watch.fresh_until = watch.step_at = 0.0
        self.loop.wake(version_id)

    async def reconcile(self, version_id: UUID) -> float | None:
        now = time.monotonic()
        watch = self._watches.setdefault(version_id, _Watch(Demand(now, self._sample_seconds)))
        step_is_due = now >= watch.step_at
        if step_is_due and watch.policy:
            watch.fresh_until = 0.0  # Another replica may have stepped, and its notice been lost.
        try:
            await self._fetch_fleet(version_id, watch, now)
        except Exception:
            watch.fresh_until = 0.0
            self._observe(watch, await self._read(version_id, watch.fleet))
            raise
        reading = await self._read(version_id, watch.fleet)
        now = self._observe(watch, reading)
        changes = self._decide(watch, now, step_is_due) if reading else []
        if not watch.fleet:
            self._metrics.forget(version_id)
        else:
            utilisation = stepping.utilisation(watch.fleet, watch.demand.sample(now))
            self._metrics.note(watch.fleet, changes, utilisation, has_data=reading is not None)
        if changes:
            watch.fresh_until = 0.0
            await self._apply(version_id, changes)
        if changes or self._is_worth_watching(watch, now):
            return min(_TICK_SECONDS, self._step_seconds)
        del self._watches[version_id]
        self._metrics.forget(version_id)
        return None

    async def _fetch_fleet(self, version_id: UUID, watch: _Watch, now: float) -> None:
        if now >= watch.fresh_until:
            watch.fresh_until = now + _FLEET_FRESH_SECONDS  # First, so that a notice during the fetch undoes it.
            watch.fleet = [workload for workload in await self._icms.fleet(version_id) if not workload.removed]

    async def _read(self, version_id: UUID, fleet: list[WorkloadView]) -> Reading | None:
        instances = instance_ids(fleet)
        load = self._board.load(version_id, instances)
        if self._promql and not (load and load.queued and is_cold(fleet)):  # A cold start waits for no scrape.
            scraped, held = self._promql.read(version_id), self._board.held(version_id, instances).running
            # Not a sum: the scraped calls may be the same ones, before their 202.
            return Reading(max(scraped.calls, held), scraped.mean + held) if scraped else None
        if load and _would_grow_on_a_sum(Reading.of(load).calls, load.sure_peak, fleet):
            load = await self._board.fresh_load(version_id, instances)
        return Reading.of(load) if load else None

    @staticmethod
    def _observe(watch: _Watch, reading: Reading | None) -> float:
        now = time.monotonic()
        watch.demand.observe(reading or Reading(), now)
        if reading is None or is_warming_up(watch.fleet):
            watch.demand.restart_clocks(now)
        return now

    def _decide(self, watch: _Watch, now: float, step_is_due: bool) -> list[Change]:
        if watch.policy is None:
            return sizing.decide(watch.fleet, watch.demand, now)
        wait = stepping.seconds_to_step(watch.fleet, self._step_seconds)
        if step_is_due:
            watch.step_at = now + (wait or self._step_seconds)
        return stepping.decide(watch.policy, watch.fleet, watch.demand, now, may_step=step_is_due and not wait)

    async def _apply(self, version_id: UUID, changes: list[Change]) -> None:
        for change in changes:
            scale = Scale(wanted=change.wanted, if_wanted=change.workload.wanted, reason=change.reason)
            try:
                await self._icms.scale(version_id, change.workload.id, scale)
            except (Conflict, NotFound):  # The other changes rest on the same stale view.
                self._metrics.rejected.inc()
                return
            self._metrics.processed.inc()

    def _is_worth_watching(self, watch: _Watch, now: float) -> bool:
        if watch.demand.calls or any(workload.wanted > workload.spec.min_instances for workload in watch.fleet):
            return True
        # Calls that come in bursts add up to a utilisation only if they are remembered in between.
        return watch.policy is not None and stepping.remembers_calls(watch.policy, watch.demand, now)


def _would_grow_on_a_sum(calls: int, sure_calls: int, fleet: list[WorkloadView]) -> bool:
    """Reports are up to a second apart, so a caller that moved between dispatchers may be in two of them."""
    if is_cold(fleet) or any(workload.spec.autoscaling for workload in fleet):
        return False
    return calls > sure_calls and bool(sizing.growth(fleet, calls))
