"""What both policies know of a version's workloads."""

from dataclasses import dataclass

from fnplane_core.clients.icms import WorkloadView
from fnplane_core.workloads import InstanceState


@dataclass(frozen=True)
class Change:
    workload: WorkloadView
    wanted: int
    reason: str


def preferred_first(fleet: list[WorkloadView]) -> list[WorkloadView]:
    return sorted(fleet, key=lambda workload: (workload.spec.preferred_order, workload.id))


def ready(workload: WorkloadView) -> int:
    """Those that serve and are not about to be stopped."""
    return min(workload.wanted, workload.count(InstanceState.RUNNING))


def viable(workload: WorkloadView) -> int:
    """Those that serve or can be expected to."""
    return workload.wanted - workload.blocked


def is_cold(fleet: list[WorkloadView]) -> bool:
    return not any(map(viable, fleet))


def is_warming_up(fleet: list[WorkloadView]) -> bool:
    """Instances are on their way and none is ready. A model may load for longer than its first callers wait."""
    return not is_cold(fleet) and not any(it.count(InstanceState.RUNNING, InstanceState.UNHEALTHY) for it in fleet)


def retire_idle(fleet: list[WorkloadView], idle_seconds: float) -> list[Change]:
    return [
        Change(workload, workload.spec.min_instances, f"no call for {limit:.0f} s")
        for workload in fleet
        if idle_seconds >= (limit := workload.spec.scale_to_zero_after.total_seconds())
        and workload.wanted > workload.spec.min_instances
    ]
