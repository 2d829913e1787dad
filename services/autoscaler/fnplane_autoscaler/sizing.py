"""The default scaling policy: run as many instances as the concurrent calls need.

It scales up at once, scales down to the peak of a recent window, and scales to the minimum when the function is idle.
"""

from collections.abc import Callable
from math import ceil
from uuid import UUID

from fnplane_autoscaler.demand import CALM_SECONDS, Demand
from fnplane_autoscaler.fleet import Change, preferred_first, ready, retire_idle, viable
from fnplane_core.clients.icms import WorkloadView


def decide(fleet: list[WorkloadView], demand: Demand, now: float) -> list[Change]:
    """Return the changes that this policy makes now."""
    return growth(fleet, demand.calls) or retire_idle(fleet, demand.idle_for(now)) or _surplus(fleet, demand, now)


def growth(fleet: list[WorkloadView], calls: int) -> list[Change]:
    """Return the changes that add enough instances for `calls` concurrent calls."""
    needed = _spread(calls, fleet, _attainable)
    return [
        Change(workload, needed[workload.id], f"{calls} queued or running")
        for workload in preferred_first(fleet)
        if needed[workload.id] > workload.wanted
    ]


def _surplus(fleet: list[WorkloadView], demand: Demand, now: float) -> list[Change]:
    """Return the changes that remove the instances which the recent peak did not need."""
    changes = []
    for workload in preferred_first(fleet):
        calm = min(CALM_SECONDS, workload.spec.scale_to_zero_after.total_seconds())
        peak = demand.peak_over(calm, now)
        # Count only ready instances as capacity, so that a running instance is never replaced by one that is still
        # starting.
        if peak is not None and (enough := _spread(max(1, peak), fleet, ready)[workload.id]) < workload.wanted:
            changes.append(Change(workload, enough, f"at most {peak} queued or running for {calm:.0f} s"))
    return changes


def _attainable(workload: WorkloadView) -> int:
    """Return how many instances a workload can reach: its maximum, or only its viable ones if some cannot start."""
    return viable(workload) if workload.blocked else workload.spec.max_instances


def _spread(calls: int, fleet: list[WorkloadView], at_most: Callable[[WorkloadView], int]) -> dict[UUID, int]:
    """Return how many instances each workload needs so that together they can serve `calls` concurrent calls.

    Every workload's minimum is counted first, and then the workloads are filled in their preferred order. A workload is
    assigned its full share, but only `at_most(workload)` of its instances count as capacity. The remaining calls spill
    over to the next workload.
    """

    def slots(workload: WorkloadView, count: int) -> int:
        return min(count, at_most(workload)) * workload.spec.launch.max_concurrency

    calls -= sum(slots(workload, workload.spec.min_instances) for workload in fleet)
    counts = {}
    for workload in preferred_first(fleet):
        calls += slots(workload, workload.spec.min_instances)
        counts[workload.id] = workload.spec.clamp(ceil(calls / workload.spec.launch.max_concurrency))
        calls -= slots(workload, counts[workload.id])
    return counts
