"""HTTP routes that read, write and scale workloads, set GPU limits, and terminate instances."""

from typing import Annotated
from uuid import UUID

from fastapi import Query, Response

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.clusters import GpuLimit
from fnplane_contracts.errors import Invalid
from fnplane_contracts.fleet import (
    OWNER_HEADER,
    Fleet,
    ScaleRequest,
    VersionFingerprints,
    VersionIds,
    WorkloadEvents,
    WorkloadSpec,
)
from fnplane_contracts.readiness import ReadinessRequest, ReadinessResponse
from fnplane_contracts.scopes import Scope
from fnplane_core.service import provided, requires, router
from fnplane_icms.dependencies import ACCOUNT_PATH, account_in_path
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.fleet.gpu_quotas import GpuQuotas
from fnplane_icms.fleet.readiness import ReadinessReader
from fnplane_icms.fleet.schemas import TerminationResponse
from fnplane_icms.fleet.service import WorkloadService

routes = router("/internal/v1/versions")
instance_routes = router()

WorkloadServiceDep = Annotated[WorkloadService, provided(WorkloadService)]
CAN_READ = [requires(Scope.READ_WORKLOADS)]
CAN_WRITE = [requires(Scope.WRITE_WORKLOADS)]
CAN_SCALE = [requires(Scope.SCALE_WORKLOADS)]


@routes.get("/above-minimum", dependencies=CAN_READ)
async def list_versions_above_minimum(workloads: WorkloadServiceDep) -> VersionIds:
    """List the versions whose desired instance count is above their minimum, and which could therefore scale down."""
    return VersionIds(version_ids=await workloads.versions_above_minimum())


@routes.get("/marks", dependencies=CAN_READ)
async def list_marks(controller: Annotated[InstanceController, provided(InstanceController)]) -> VersionFingerprints:
    """Get a checksum of each version's state, for detecting changes whose notification was lost.

    A version's checksum changes when its workloads change, and when one of its instances is placed, ends or must move
    to another cluster. The checksums are recomputed every 30 seconds, so they can be that old.
    """
    return VersionFingerprints(marks=await controller.fingerprints.latest())


@routes.post("/readiness", dependencies=CAN_READ)
async def read_readiness(
    body: ReadinessRequest, reader: Annotated[ReadinessReader, provided(ReadinessReader)]
) -> ReadinessResponse:
    """Get the condition of several versions' instances: how many are ready, and why the others are not."""
    return ReadinessResponse(versions=await reader.read(body.version_ids))


@routes.get("/{version_id}/workloads", dependencies=CAN_READ)
async def get_fleet(version_id: UUID, workloads: WorkloadServiceDep) -> Fleet:
    """List a version's workloads, with their instances and failures.

    A workload is a set of identical instances, for one GPU specification of a deployment or for one task.
    """
    return Fleet(workloads=await workloads.fleet(version_id))


@routes.get("/{version_id}/events", dependencies=CAN_READ)
async def list_events(version_id: UUID, workloads: WorkloadServiceDep) -> WorkloadEvents:
    """List the events of a version's instances: the latest 1,000 from the last 7 days, oldest first."""
    return WorkloadEvents(events=await workloads.events(version_id))


@routes.put("/{version_id}/workloads/{workload_id}", dependencies=CAN_WRITE, status_code=204)
async def put_workload(version_id: UUID, workload_id: UUID, body: WorkloadSpec, workloads: WorkloadServiceDep) -> None:
    """Create or update a workload.

    A workload is a group of identical instances. The request is ignored if the workload has been removed. The request's
    `generation` field numbers the updates, so the request is also ignored unless that number is higher than the stored
    one.
    """
    if body.launch.id != version_id:
        raise Invalid("launch.versionId must be the version in the path.")
    await workloads.put(version_id, workload_id, body)


@routes.delete("/{version_id}/workloads/{workload_id}", dependencies=CAN_WRITE, status_code=204)
async def remove_workload(version_id: UUID, workload_id: UUID, workloads: WorkloadServiceDep) -> None:
    """Remove a workload and stop its instances. The request is idempotent."""
    await workloads.remove(version_id, workload_id)


@routes.put("/{version_id}/workloads/{workload_id}/wanted", dependencies=CAN_SCALE, status_code=204)
async def scale_workload(
    version_id: UUID, workload_id: UUID, body: ScaleRequest, workloads: WorkloadServiceDep
) -> None:
    """Set a workload's desired instance count, clamped to its bounds.

    Returns 409 if the current desired count is not `ifWanted`.
    """
    await workloads.scale(version_id, workload_id, body)


@instance_routes.put("/internal/v1/gpu-limits/{account}", dependencies=CAN_WRITE, status_code=204)
async def limit_gpus(
    account: AccountId,
    body: GpuLimit,
    gpu_quotas: Annotated[GpuQuotas, provided(GpuQuotas)],
    controller: Annotated[InstanceController, provided(InstanceController)],
) -> None:
    """Set how many GPUs an account may hold at once.

    Lowering the limit stops no instance. An update is ignored unless its sequence number, `serial`, is higher than that
    of the stored limit.
    """
    await gpu_quotas.set(account, body)
    controller.capacity_changed()


@instance_routes.delete("/internal/v1/instances", dependencies=CAN_WRITE, status_code=204)
async def terminate_for_api(
    instance_id: Annotated[str, Query(description="The instance's id.")],
    workloads: WorkloadServiceDep,
    response: Response,
    account: Annotated[str | None, Query(description="The account that must own the instance.")] = None,
) -> None:
    """Terminate an instance on behalf of the `api` service.

    A response header names the account that owns the instance. If `account` is given, the instance must belong to that
    account.
    """
    response.headers[OWNER_HEADER], _ = await workloads.terminate(instance_id, account)


@instance_routes.delete(f"/v1/si{ACCOUNT_PATH}/instances/{{instance_id}}")
async def terminate_instance(
    instance_id: str, account: Annotated[str, account_in_path(Scope.INSTANCE_REQUEST)], workloads: WorkloadServiceDep
) -> TerminationResponse:
    """Terminate an instance. It finishes its running calls and stops. A function's instance is then replaced."""
    _, instance = await workloads.terminate(instance_id, account)
    return TerminationResponse.of(instance)
