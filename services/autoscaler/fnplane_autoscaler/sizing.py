"""The default policy: as many instances as the calls need. Up at once, down after a calm period, to zero when idle."""

from dataclasses import dataclass
from math import ceil
from uuid import UUID

from fnplane_autoscaler.demand import CALM_SECONDS, Demand
from fnplane_core.clients.icms import WorkloadView
from fnplane_core.workloads import InstanceState


@dataclass(frozen=True)
class Change:
    workload: WorkloadView
    wanted: int
    reason: str


def is_warming_up(fleet: list[WorkloadView]) -> bool:
    """Instances are on their way and none is ready. A model may load for longer than its first callers wait."""
    coming = any(workload.wanted and not workload.stalled for workload in fleet)
    return coming and not any(workload.count(InstanceState.RUNNING, InstanceState.UNHEALTHY) for workload in fleet)


def spread(calls: int, fleet: list[WorkloadView]) -> dict[UUID, int]:
    """The instances that hold that many calls: every minimum, then each workload in its preferred order."""
    calls -= sum(workload.spec.min_instances * workload.spec.launch.max_concurrency for workload in fleet)
    counts = {}
    for workload in sorted(fleet, key=lambda workload: workload.spec.preferred_order):
        spec = workload.spec
        count = counts[workload.id] = spec.clamp(spec.min_instances + ceil(calls / spec.launch.max_concurrency))
        calls -= (count - spec.min_instances) * spec.launch.max_concurrency
    return counts


def decide(fleet: list[WorkloadView], demand: Demand, now: float) -> list[Change]:
    needed = spread(demand.calls, fleet)
    changes = []
    for workload in fleet:
        idle_limit = workload.spec.scale_to_zero_after.total_seconds()
        calm = min(CALM_SECONDS, idle_limit)
        peak = demand.peak_over(calm, now)
        if needed[workload.id] > workload.wanted:
            changes.append(Change(workload, needed[workload.id], f"{demand.calls} queued or running"))
        elif demand.idle_for(now) >= idle_limit:
            if workload.wanted > workload.spec.min_instances:
                changes.append(Change(workload, workload.spec.min_instances, f"no call for {idle_limit:.0f} s"))
        elif peak is not None and (enough := spread(max(1, peak), fleet)[workload.id]) < workload.wanted:
            changes.append(Change(workload, enough, f"at most {peak} queued or running for {calm:.0f} s"))
    return changes
