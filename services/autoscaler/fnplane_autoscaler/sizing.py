"""The default policy: as many instances as the calls need. Up at once, down after a calm period, to zero when idle."""

from collections.abc import Callable
from math import ceil
from uuid import UUID

from fnplane_autoscaler.demand import CALM_SECONDS, Demand
from fnplane_autoscaler.fleet import Change, preferred_first, ready, retire_idle, viable
from fnplane_core.clients.icms import WorkloadView


def decide(fleet: list[WorkloadView], demand: Demand, now: float) -> list[Change]:
    return growth(fleet, demand.calls) or retire_idle(fleet, demand.idle_for(now)) or _surplus(fleet, demand, now)


def growth(fleet: list[WorkloadView], calls: int) -> list[Change]:
    needed = _spread(calls, fleet, _attainable)
    return [
        Change(workload, needed[workload.id], f"{calls} queued or running")
        for workload in preferred_first(fleet)
        if needed[workload.id] > workload.wanted
    ]


def _surplus(fleet: list[WorkloadView], demand: Demand, now: float) -> list[Change]:
    changes = []
    for workload in preferred_first(fleet):
        calm = min(CALM_SECONDS, workload.spec.scale_to_zero_after.total_seconds())
        peak = demand.peak_over(calm, now)
        # Only ready instances can take over: one that serves is never given up for one that still boots.
        if peak is not None and (enough := _spread(max(1, peak), fleet, ready)[workload.id]) < workload.wanted:
            changes.append(Change(workload, enough, f"at most {peak} queued or running for {calm:.0f} s"))
    return changes


def _attainable(workload: WorkloadView) -> int:
    return viable(workload) if workload.blocked else workload.spec.max_instances


def _spread(calls: int, fleet: list[WorkloadView], at_most: Callable[[WorkloadView], int]) -> dict[UUID, int]:
    """The instances that hold that many calls: every minimum, then each workload in its preferred order.

    A workload is asked for all that it should have, but relied on for `at_most`. The rest spills to the next.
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
