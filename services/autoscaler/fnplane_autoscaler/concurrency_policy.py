"""The default scaling policy: run as many instances as the concurrent calls need.

The policy adds instances as soon as they are needed. It removes an instance only if even the busiest recent moment did
not need it. An idle function goes down to its minimum number of instances.
"""

from collections.abc import Callable
from math import ceil
from uuid import UUID

from fnplane_autoscaler.fleet import ScaleChange, preferred_first, ready_count, scale_down_idle, viable_count
from fnplane_autoscaler.load_history import SCALE_DOWN_WINDOW_SECONDS, LoadHistory
from fnplane_contracts.fleet import WorkloadView


def decide(fleet: list[WorkloadView], history: LoadHistory, now: float) -> list[ScaleChange]:
    """Decide from a function version's current and recent load how its instance counts should change.

    Return the changes, or an empty list if none is needed.
    """
    return (
        scale_up(fleet, history.calls)
        or scale_down_idle(fleet, history.idle_for(now))
        or _scale_down(fleet, history, now)
    )


def scale_up(fleet: list[WorkloadView], calls: int) -> list[ScaleChange]:
    """Return the increases in instance counts that a function version needs to run `calls` calls at once."""
    needed = _distribute(calls, fleet, _attainable_count)
    return [
        ScaleChange(workload, needed[workload.id], f"{calls} queued or running")
        for workload in preferred_first(fleet)
        if needed[workload.id] > workload.wanted
    ]


def _scale_down(fleet: list[WorkloadView], history: LoadHistory, now: float) -> list[ScaleChange]:
    """Return the decreases in instance counts that still leave enough instances for the recent peak of calls."""
    changes = []
    for workload in preferred_first(fleet):
        window = min(SCALE_DOWN_WINDOW_SECONDS, workload.spec.scale_to_zero_after.total_seconds())
        peak = history.peak_over(window, now)
        # Count only ready instances as capacity, so that a running instance is never replaced by one that is still
        # starting.
        if (
            peak is not None
            and (needed := _distribute(max(1, peak), fleet, ready_count)[workload.id]) < workload.wanted
        ):
            changes.append(ScaleChange(workload, needed, f"at most {peak} queued or running for {window:.0f} s"))
    return changes


def _attainable_count(workload: WorkloadView) -> int:
    """Return the most running instances that a workload (a group of identical instances) can be expected to reach.

    This is normally the workload's `max_instances`. But if some of its instances cannot start, asking for more would
    not help. The result is then the desired count minus the instances that cannot start.
    """
    return viable_count(workload) if workload.blocked else workload.spec.max_instances


def _distribute(calls: int, fleet: list[WorkloadView], at_most: Callable[[WorkloadView], int]) -> dict[UUID, int]:
    """Return how many instances each workload needs so that together they can serve `calls` concurrent calls.

    A workload is a group of identical instances, and `fleet` lists those of one function version. Every workload's
    minimum number of instances takes calls first. The remaining calls go to the workloads in their `preferred_order`.

    `at_most(workload)` says how many of a workload's instances can be relied on, for example because others cannot
    start. The result may ask for more instances than that, but the extra ones are assumed to serve nothing. Their calls
    are also assigned to the next workload.
    """

    def slots(workload: WorkloadView, count: int) -> int:
        return min(count, at_most(workload)) * workload.spec.slots_per_instance

    calls -= sum(slots(workload, workload.spec.min_instances) for workload in fleet)
    counts = {}
    for workload in preferred_first(fleet):
        calls += slots(workload, workload.spec.min_instances)
        counts[workload.id] = workload.spec.clamp(ceil(calls / workload.spec.slots_per_instance))
        calls -= slots(workload, counts[workload.id])
    return counts
