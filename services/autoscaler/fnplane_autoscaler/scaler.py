"""The loop that observes a version, decides and applies.

Replicas need no leader. They see the same reports, counts are absolute, and each write names the count that it
replaces, so the second to act changes nothing.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import UUID

from fnplane_autoscaler import sizing
from fnplane_autoscaler.demand import Demand
from fnplane_core.clients.icms import IcmsClient, Scale, WorkloadView
from fnplane_core.errors import Conflict, NotFound
from fnplane_core.loops import Loop
from fnplane_relay.load import LoadBoard

_SWEEP_SECONDS = 30
_TICK_SECONDS = 1.0
_FLEET_FRESH_SECONDS = 5.0


@dataclass
class _Watch:
    demand: Demand
    fleet: list[WorkloadView] = field(default_factory=list)
    fresh_until: float = 0.0


class Scaler:
    def __init__(self, icms: IcmsClient, board: LoadBoard) -> None:
        self.loop = Loop("Scaling", self.reconcile, icms.versions_above_minimum, every=_SWEEP_SECONDS)
        self._icms = icms
        self._board = board
        self._watches: dict[UUID, _Watch] = {}

    def fleet_changed(self, version_id: UUID) -> None:
        if watch := self._watches.get(version_id):
            watch.fresh_until = 0.0
        self.loop.wake(version_id)

    async def reconcile(self, version_id: UUID) -> float | None:
        now = time.monotonic()
        watch = self._watches.setdefault(version_id, _Watch(Demand(now)))
        load = self._board.load(version_id)
        if load:
            watch.demand.observe(load.peak, now)
        fleet = await self._fleet(version_id, watch, now)
        if load is None or sizing.is_warming_up(fleet):
            watch.demand.restart_clocks(now)
        for change in sizing.decide(fleet, watch.demand, now) if load else ():
            watch.fresh_until = 0.0
            with suppress(Conflict, NotFound):
                scale = Scale(wanted=change.wanted, if_wanted=change.workload.wanted, reason=change.reason)
                await self._icms.scale(version_id, change.workload.id, scale)
        if watch.demand.calls or any(workload.wanted > workload.spec.min_instances for workload in fleet):
            return _TICK_SECONDS
        del self._watches[version_id]
        return None

    async def _fleet(self, version_id: UUID, watch: _Watch, now: float) -> list[WorkloadView]:
        if now >= watch.fresh_until:
            watch.fresh_until = now + _FLEET_FRESH_SECONDS  # First, so that a notice during the fetch undoes it.
            try:
                watch.fleet = [workload for workload in await self._icms.fleet(version_id) if not workload.removed]
            except Exception:
                watch.fresh_until = 0.0
                raise
        return watch.fleet
