"""Derives a deployed version's status and health from its workloads.

A workload is the set of instances that `icms` runs for one of the deployment's GPU specifications.
"""

from datetime import timedelta

from fnplane_contracts.api.deployments import GpuSpec, HealthInfo
from fnplane_contracts.fleet import WorkloadView
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.workloads import InstanceState

ERROR_RETENTION = timedelta(days=7)


def initial_status(specs: list[GpuSpec]) -> FunctionStatus:
    return FunctionStatus.DEPLOYING if any(spec.min_instances for spec in specs) else FunctionStatus.ACTIVE


def next_status(status: FunctionStatus, workloads: list[WorkloadView]) -> FunctionStatus:
    """Return the status that a deployed version should have now, judging by the state of its instances.

    `status` is the version's current status, and must not be ERROR. `workloads` describes the instances, and must have
    one entry for each of the deployment's GPU specifications.
    """
    if all(workload.count(InstanceState.RUNNING) >= workload.spec.min_instances for workload in workloads):
        return FunctionStatus.ACTIVE
    wanted = [workload for workload in workloads if workload.wanted]
    if status is FunctionStatus.DEPLOYING:
        return FunctionStatus.ERROR if all(workload.all_failed for workload in wanted) else status
    if not all(workload.stalled for workload in wanted):
        return FunctionStatus.DEGRADING
    # A call may still start an instance of a specification that is scaled to zero.
    return status if status.takes_calls and len(wanted) < len(workloads) else FunctionStatus.DEGRADED


def health_of(workloads: list[WorkloadView]) -> list[HealthInfo]:
    """Return a `HealthInfo` for each of a deployment's failing GPU specifications, which says why it fails.

    `workloads` holds the state that `icms` reports for each GPU specification.
    """
    return [
        HealthInfo(
            icms_request_id=workload.id,
            gpu=workload.spec.placement.gpu,
            backend=workload.spec.placement.backend or "",
            instance_type=workload.spec.placement.instance_type,
            error=str(workload.failure),
        )
        for workload in workloads
        if workload.failure
    ]


def failure_of(workloads: list[WorkloadView]) -> str | None:
    """Return why the deployment cannot run, if all of its GPU specifications have failed to start an instance.

    The text is the first specification's failure. Return None if any specification may still start an instance. A
    specification that is scaled to zero counts as able to start one, because the autoscaler will try it when a call is
    waiting.
    """
    if workloads and all(workload.stalled and workload.all_failed for workload in workloads) and workloads[0].failure:
        return workloads[0].failure.cause
    return None
