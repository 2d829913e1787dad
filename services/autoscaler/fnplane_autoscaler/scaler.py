"""The reconciler that reads each function version's load, chooses its instance counts and sends them to `icms`.

Replicas need no leader. Each write sets an absolute count and names the count that it replaces, so if two replicas make
the same decision, the second write changes nothing. A scaling factor is applied only to a count that `icms` reports as
unchanged for a whole step.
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
    """The load history and the cached workloads of one function version."""

    demand: Demand
    fleet: list[WorkloadView] = field(default_factory=list)
    fresh_until: float = 0.0
    step_at: float = 0.0

    @property
    def policy(self) -> Autoscaling | None:
        """The autoscaling policy of the newest workload specification, because an update reaches the workloads one at a
        time.
        """
        return max(self.fleet, key=lambda it: it.spec.generation).spec.autoscaling if self.fleet else None


class Scaler:
    """Scales every function version that has calls or is above its minimum."""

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
        """Expire a function version's cached workloads, and reconcile the version at once."""
        if watch := self._watches.get(version_id):
            watch.fresh_until = watch.step_at = 0.0
        self.loop.wake(version_id)

    async def reconcile(self, version_id: UUID) -> float | None:
        """Scale one function version. Return the seconds until its next pass, or None to stop tracking it."""
        now = time.monotonic()
        watch = self._watches.setdefault(version_id, _Watch(Demand(now, self._sample_seconds)))
        step_is_due = now >= watch.step_at
        if step_is_due and watch.policy:
            watch.fresh_until = 0.0  # Refetch, in case another replica took a step and its notification was lost.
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
            # Set this first, so that a notification during the fetch resets it.
            watch.fresh_until = now + _FLEET_FRESH_SECONDS
            watch.fleet = [workload for workload in await self._icms.fleet(version_id) if not workload.removed]

    async def _read(self, version_id: UUID, fleet: list[WorkloadView]) -> Reading | None:
        """Return a function version's load from the PromQL store or the bus, or None if there is no data."""
        instances = instance_ids(fleet)
        load = self._board.load(version_id, instances)
        # A cold start uses the bus, so that it need not wait for a scrape.
        if self._promql and not (load and load.queued and is_cold(fleet)):
            scraped, held = self._promql.read(version_id), self._board.held(version_id, instances).running
            # Take the larger count and not the sum, because a held call may also have been scraped before its 202
            # response.
            return Reading(max(scraped.calls, held), scraped.mean + held) if scraped else None
        if load and _would_grow_on_a_sum(Reading.of(load).calls, load.sure_peak, fleet):
            load = await self._board.fresh_load(version_id, instances)
        return Reading.of(load) if load else None

    @staticmethod
    def _observe(watch: _Watch, reading: Reading | None) -> float:
        """Add a reading to the history, and return its time. Missing data or a warm-up resets the idle time."""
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
            except (Conflict, NotFound):  # The remaining changes are based on the same stale data.
                self._metrics.rejected.inc()
                return
            self._metrics.processed.inc()

    def _is_worth_watching(self, watch: _Watch, now: float) -> bool:
        if watch.demand.calls or any(workload.wanted > workload.spec.min_instances for workload in watch.fleet):
            return True
        # Keep the history between bursts of calls, so that the bursts count towards the utilisation.
        return watch.policy is not None and stepping.remembers_calls(watch.policy, watch.demand, now)


def _would_grow_on_a_sum(calls: int, sure_calls: int, fleet: list[WorkloadView]) -> bool:
    """Return whether the concurrency policy would scale up based on a sum of calls that may be too high.

    Dispatchers report up to a second apart, so a caller that moved between two of them may appear in both reports.
    """
    if is_cold(fleet) or any(workload.spec.autoscaling for workload in fleet):
        return False
    return calls > sure_calls and bool(sizing.growth(fleet, calls))
