"""The loop that chooses each function version's instance counts from its load, and sends them to `icms`.

`icms` is the service that places instances. Several autoscaler replicas can run this loop without a leader. Each write
gives both the new count and the count that it replaces, so if two replicas make the same decision, the second write
changes nothing.

That is not enough for a version with custom autoscaling rules, which multiply the count by a factor: a second replica
could read the new count and multiply it again. Such a rule is therefore applied only if `icms` reports that the count
has not changed for `scaling_step_seconds`.
"""

import time
from dataclasses import dataclass, field
from uuid import UUID

from fnplane_autoscaler import concurrency_policy, step_policy
from fnplane_autoscaler.fleet import ScaleChange, is_cold, is_warming_up
from fnplane_autoscaler.load_history import LoadHistory, LoadReading
from fnplane_autoscaler.metrics import ScalingMetrics
from fnplane_autoscaler.promql import PromqlSource
from fnplane_autoscaler.settings import Settings
from fnplane_contracts.errors import Conflict, NotFound
from fnplane_contracts.fleet import ScaleRequest, WorkloadView, instance_ids
from fnplane_contracts.workloads import Autoscaling
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.loops import Reconciler
from fnplane_relay.protocol.load import LoadAggregator

_RESYNC_SECONDS = 30
_TICK_SECONDS = 1.0
_FLEET_CACHE_SECONDS = 5.0
_FLEET_REFRESHES_PER_SECOND = 10  # With many versions, each is cached for longer, up to `_RESYNC_SECONDS`.


@dataclass
class _VersionState:
    """What the autoscaler remembers about one function version between scaling passes.

    This includes the version's load history, and a cached copy of its workloads (groups of identical instances).
    """

    history: LoadHistory
    fleet: list[WorkloadView] = field(default_factory=list)
    fresh_until: float = 0.0
    next_step_at: float = 0.0
    reported: tuple[int, int, int, int] | None = None
    """The counts in the load report that last caused a pass."""

    @property
    def policy(self) -> Autoscaling | None:
        """The version's custom autoscaling rules, or None if it has none.

        Each of the version's workloads (groups of identical instances) has a copy of the rules. An update reaches the
        workloads one at a time, so their copies can differ for a moment. This property returns the copy in the most
        recently updated workload.
        """
        return max(self.fleet, key=lambda workload: workload.spec.generation).spec.autoscaling if self.fleet else None


class Scaler:
    """Adjusts the instance count of each function version that has calls, or has more than its minimum count."""

    def __init__(
        self,
        settings: Settings,
        icms: IcmsClient,
        load_aggregator: LoadAggregator,
        promql: PromqlSource | None,
        metrics: ScalingMetrics,
    ) -> None:
        self.loop = Reconciler("Scaling", self.reconcile, icms.versions_above_minimum, every=_RESYNC_SECONDS)
        self._step_seconds = settings.scaling_step_seconds
        self._sample_seconds = settings.scaling_sample_seconds
        self._icms = icms
        self._load_aggregator = load_aggregator
        self._promql = promql
        self._metrics = metrics
        self._versions: dict[UUID, _VersionState] = {}

    def load_reported(self, version_id: UUID) -> None:
        """Schedule an immediate scaling pass for a function version, unless its counts of calls are as before.

        A dispatcher's periodic report lists every version that has load. The unchanged ones wait for their timer.
        """
        state, load = self._versions.get(version_id), self._load_aggregator.load(version_id)
        counts = (load.queued, load.running, load.peak, load.sure_peak) if load else None
        if state is None or state.reported != counts:
            self.loop.wake(version_id)
        if state:
            state.reported = counts

    def fleet_changed(self, version_id: UUID) -> None:
        """Schedule a scaling pass for a function version whose instances or deployment have changed.

        That pass fetches the version's state from the `icms` service again, instead of using the cached copy.
        """
        if state := self._versions.get(version_id):
            state.fresh_until = state.next_step_at = 0.0
        self.loop.wake_soon(version_id)

    async def reconcile(self, version_id: UUID) -> float | None:
        """Scale one function version. Return the seconds until its next pass, or None to stop tracking it."""
        now = time.monotonic()
        state = self._versions.setdefault(version_id, _VersionState(LoadHistory(now, self._sample_seconds)))
        step_is_due = now >= state.next_step_at
        if step_is_due and state.policy:
            state.fresh_until = 0.0  # Refetch, in case another replica took a step and its notification was lost.
        try:
            await self._fetch_fleet(version_id, state, now)
        except Exception:
            state.fresh_until = 0.0
            self._observe(state, await self._read_load(version_id, state.fleet))
            raise
        reading = await self._read_load(version_id, state.fleet)
        now = self._observe(state, reading)
        changes = self._decide(state, now, step_is_due) if reading else []
        if not state.fleet:
            self._metrics.forget(version_id)
        else:
            utilisation = step_policy.utilisation(state.fleet, state.history.sample(now))
            self._metrics.record(state.fleet, changes, utilisation, has_data=reading is not None)
        if changes:
            state.fresh_until = 0.0
            await self._apply(version_id, changes)
        if changes or self._needs_tracking(state, now):
            return min(_TICK_SECONDS, self._step_seconds)
        del self._versions[version_id]
        self._metrics.forget(version_id)
        return None

    async def _fetch_fleet(self, version_id: UUID, state: _VersionState, now: float) -> None:
        if now >= state.fresh_until:
            # Set this first, so that a notification during the fetch resets it.
            seconds = max(_FLEET_CACHE_SECONDS, len(self._versions) / _FLEET_REFRESHES_PER_SECOND)
            state.fresh_until = now + min(seconds, _RESYNC_SECONDS)
            state.fleet = [workload for workload in await self._icms.fleet(version_id) if not workload.removed]

    async def _read_load(self, version_id: UUID, fleet: list[WorkloadView]) -> LoadReading | None:
        """Return a function version's load from the PromQL store or the bus, or None if there is no data."""
        instances = instance_ids(fleet)
        load = self._load_aggregator.load(version_id, instances)
        # A cold start uses the bus, so that it need not wait for a scrape.
        if self._promql and not (load and load.queued and is_cold(fleet)):
            scraped, held = self._promql.read(version_id), self._load_aggregator.held(version_id, instances).running
            # Take the larger count and not the sum, because a call that its worker holds after a 202 response may
            # also have been scraped before that response.
            return LoadReading(max(scraped.calls, held), scraped.mean + held, scraped.age) if scraped else None
        if load and _growth_may_be_double_counted(LoadReading.of(load).calls, load.sure_peak, fleet):
            load = await self._load_aggregator.fresh_load(version_id, instances)
        return LoadReading.of(load, self._load_aggregator.oldest_report_age) if load else None

    @staticmethod
    def _observe(state: _VersionState, reading: LoadReading | None) -> float:
        """Add a load reading to a function version's history, and return the current monotonic time.

        `reading` is None if the load is unknown. A version must not count as idle while its load is unknown, or while
        its first instances are starting. In both cases, this method restarts the measurement of how long the version
        has been idle.
        """
        now = time.monotonic()
        state.history.observe(reading or LoadReading(), now)
        if reading is None or is_warming_up(state.fleet):
            state.history.reset_windows(now)
        return now

    def _decide(self, state: _VersionState, now: float, step_is_due: bool) -> list[ScaleChange]:
        if state.policy is None:
            return concurrency_policy.decide(state.fleet, state.history, now)
        wait = step_policy.seconds_until_step(state.fleet, self._step_seconds)
        if step_is_due:
            state.next_step_at = now + (wait or self._step_seconds)
        return step_policy.decide(state.policy, state.fleet, state.history, now, may_step=step_is_due and not wait)

    async def _apply(self, version_id: UUID, changes: list[ScaleChange]) -> None:
        for change in changes:
            scale = ScaleRequest(wanted=change.wanted, if_wanted=change.workload.wanted, reason=change.reason)
            try:
                await self._icms.scale(version_id, change.workload.id, scale)
            except (Conflict, NotFound):  # The remaining changes are based on the same stale data.
                self._metrics.rejected.inc()
                return
            self._metrics.processed.inc()

    def _needs_tracking(self, state: _VersionState, now: float) -> bool:
        if state.history.calls or any(workload.wanted > workload.spec.min_instances for workload in state.fleet):
            return True
        # Keep the history between bursts of calls, so that the bursts count towards the utilisation.
        return state.policy is not None and step_policy.has_recent_calls(state.policy, state.history, now)


def _growth_may_be_double_counted(calls: int, certain_calls: int, fleet: list[WorkloadView]) -> bool:
    """Return whether the default scaling policy would add instances based on a count that may be too high.

    `calls` is the number of concurrent calls, summed over the reports of the `invocation` replicas. Those reports can
    be up to a second apart, so two consecutive calls through different replicas can look concurrent. `certain_calls` is
    the number of calls that are known to have been concurrent. If `calls` is greater, it may be too high.

    Always return False for a cold start, and for a version that has custom autoscaling rules.
    """
    if is_cold(fleet) or any(workload.spec.autoscaling for workload in fleet):
        return False
    return calls > certain_calls and bool(concurrency_policy.scale_up(fleet, calls))
