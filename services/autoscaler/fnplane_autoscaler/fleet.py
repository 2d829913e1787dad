"""Helpers that both scaling policies apply to a fleet, which is the list of a function version's workloads."""

from dataclasses import dataclass

from fnplane_contracts.fleet import WorkloadView
from fnplane_contracts.workloads import InstanceState


@dataclass(frozen=True)
class ScaleChange:
    """A decision to change one workload's wanted number of instances."""

    workload: WorkloadView
    wanted: int
    reason: str


def preferred_first(fleet: list[WorkloadView]) -> list[WorkloadView]:
    """Return the workloads in the order in which they should be filled."""
    return sorted(fleet, key=lambda workload: (workload.spec.preferred_order, workload.id))


def ready_count(workload: WorkloadView) -> int:
    """Return how many of a workload's instances are running and not about to be stopped."""
    return min(workload.wanted, workload.count(InstanceState.RUNNING))


def viable_count(workload: WorkloadView) -> int:
    """Return how many of a workload's wanted instances are running or can be expected to start."""
    return workload.wanted - workload.blocked


def is_cold(fleet: list[WorkloadView]) -> bool:
    """Return whether no instance is running or can be expected to start."""
    return not any(map(viable_count, fleet))


def is_warming_up(fleet: list[WorkloadView]) -> bool:
    """Return whether instances are starting and none has become ready yet.

    A model can take longer to load than its first callers wait, so this period must not count as idle time.
    """
    return not is_cold(fleet) and not any(
        workload.count(InstanceState.RUNNING, InstanceState.UNHEALTHY) for workload in fleet
    )


def scale_down_idle(fleet: list[WorkloadView], idle_seconds: float) -> list[ScaleChange]:
    """Return the changes that take each workload to its minimum if it has been idle for its `scaleToZeroAfter`."""
    return [
        ScaleChange(workload, workload.spec.min_instances, f"no call for {limit:.0f} s")
        for workload in fleet
        if idle_seconds >= (limit := workload.spec.scale_to_zero_after.total_seconds())
        and workload.wanted > workload.spec.min_instances
    ]
