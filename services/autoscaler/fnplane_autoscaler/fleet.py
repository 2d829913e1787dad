"""Helpers that both scaling policies use to count and order a fleet.

A fleet is the list of a function version's workloads. A workload is a group of identical instances.
"""

from dataclasses import dataclass

from fnplane_contracts.fleet import WorkloadView
from fnplane_contracts.workloads import InstanceState


@dataclass(frozen=True)
class ScaleChange:
    """A decision to change the desired instance count of one workload (a group of identical instances)."""

    workload: WorkloadView
    wanted: int
    reason: str


def preferred_first(fleet: list[WorkloadView]) -> list[WorkloadView]:
    """Sort a deployment's workloads (groups of identical instances) by `preferred_order`, lowest first.

    When the deployment scales up, the first workload in the result gets new instances before the others.
    """
    return sorted(fleet, key=lambda workload: (workload.spec.preferred_order, workload.id))


def ready_count(workload: WorkloadView) -> int:
    """Return how many of a workload's instances are running and healthy, up to its desired count.

    Instances beyond the desired count are left out, because they are about to be stopped.
    """
    return min(workload.wanted, workload.count(InstanceState.RUNNING))


def viable_count(workload: WorkloadView) -> int:
    """Return how many of a workload's desired instances are running or can be expected to start.

    A workload is the group of identical instances that runs one GPU specification of a deployment.
    """
    return workload.wanted - workload.blocked


def is_cold(fleet: list[WorkloadView]) -> bool:
    """Return whether a function version has no instance that is running or can be expected to start."""
    return not any(map(viable_count, fleet))


def is_warming_up(fleet: list[WorkloadView]) -> bool:
    """Return whether a function version has instances starting, and none that is running (healthy or not).

    The autoscaler must not count this period as idle time. A model can take so long to load that all callers give up.
    If the time without calls counted, the instances would be stopped before they had served any call.
    """
    return not is_cold(fleet) and not any(
        workload.count(InstanceState.RUNNING, InstanceState.UNHEALTHY) for workload in fleet
    )


def scale_down_idle(fleet: list[WorkloadView], idle_seconds: float) -> list[ScaleChange]:
    """Return the changes that scale an idle function version down to its minimum number of instances.

    `fleet` lists the version's workloads (groups of identical instances), and `idle_seconds` is the time since its last
    call. Each workload is scaled down once that time reaches the workload's own `scaleToZeroAfter`.
    """
    return [
        ScaleChange(workload, workload.spec.min_instances, f"no call for {limit:.0f} s")
        for workload in fleet
        if idle_seconds >= (limit := workload.spec.scale_to_zero_after.total_seconds())
        and workload.wanted > workload.spec.min_instances
    ]
