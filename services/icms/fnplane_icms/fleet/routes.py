from typing import Annotated
from uuid import UUID

from fastapi import Response

from fnplane_core.clients.icms import OWNER_HEADER, Events, Fleet, GpuLimit, Scale, VersionIds, VersionMarks
from fnplane_core.errors import Invalid
from fnplane_core.identity import AccountId, Scope
from fnplane_core.service import provided, requires, router
from fnplane_core.workloads import WorkloadSpec
from fnplane_icms.dependencies import ACCOUNT, account_in_path
from fnplane_icms.fleet.allowance import Allowances
from fnplane_icms.fleet.controller import Controller
from fnplane_icms.fleet.schemas import Terminations
from fnplane_icms.fleet.service import Workloads

routes = router("/internal/v1/versions")
instances = router()

TheWorkloads = Annotated[Workloads, provided(Workloads)]
CAN_READ = [requires(Scope.READ_WORKLOADS)]
CAN_WRITE = [requires(Scope.WRITE_WORKLOADS)]
CAN_SCALE = [requires(Scope.SCALE_WORKLOADS)]


@routes.get("/above-minimum", dependencies=CAN_READ)
async def list_versions_above_minimum(workloads: TheWorkloads) -> VersionIds:
    """Those that could scale down."""
    return VersionIds(version_ids=await workloads.versions_above_minimum())


@routes.get("/marks", dependencies=CAN_READ)
async def list_marks(controller: Annotated[Controller, provided(Controller)]) -> VersionMarks:
    """A version's mark changes, within a sweep, when its workloads do or an instance comes, goes or must move."""
    return VersionMarks(marks=await controller.marks.latest())


@routes.get("/{version_id}/workloads", dependencies=CAN_READ)
async def get_fleet(version_id: UUID, workloads: TheWorkloads) -> Fleet:
    return Fleet(workloads=await workloads.fleet(version_id))


@routes.get("/{version_id}/events", dependencies=CAN_READ)
async def list_events(version_id: UUID, workloads: TheWorkloads) -> Events:
    return Events(events=await workloads.events(version_id))


@routes.put("/{version_id}/workloads/{workload_id}", dependencies=CAN_WRITE, status_code=204)
async def put_workload(version_id: UUID, workload_id: UUID, body: WorkloadSpec, workloads: TheWorkloads) -> None:
    if body.launch.version_id != version_id:
        raise Invalid("launch.versionId must be the version in the path.")
    await workloads.put(version_id, workload_id, body)


@routes.delete("/{version_id}/workloads/{workload_id}", dependencies=CAN_WRITE, status_code=204)
async def remove_workload(version_id: UUID, workload_id: UUID, workloads: TheWorkloads) -> None:
    await workloads.remove(version_id, workload_id)


@routes.put("/{version_id}/workloads/{workload_id}/wanted", dependencies=CAN_SCALE, status_code=204)
async def scale_workload(version_id: UUID, workload_id: UUID, body: Scale, workloads: TheWorkloads) -> None:
    await workloads.scale(version_id, workload_id, body)


@instances.put("/internal/v1/gpu-limits/{account}", dependencies=CAN_WRITE, status_code=204)
async def limit_gpus(
    account: AccountId,
    body: GpuLimit,
    allowances: Annotated[Allowances, provided(Allowances)],
    controller: Annotated[Controller, provided(Controller)],
) -> None:
    await allowances.set(account, body)
    controller.room_changed()


@instances.delete("/internal/v1/instances", dependencies=CAN_WRITE, status_code=204)
async def terminate_for_api(
    instance_id: str, workloads: TheWorkloads, response: Response, account: str | None = None
) -> None:
    response.headers[OWNER_HEADER], _ = await workloads.terminate(instance_id, account)


@instances.delete(f"/v1/si{ACCOUNT}/instances/{{instance_id}}")
async def terminate_instance(
    instance_id: str, account: Annotated[str, account_in_path(Scope.INSTANCE_REQUEST)], workloads: TheWorkloads
) -> Terminations:
    """It finishes its calls and stops, and another takes its place."""
    _, instance = await workloads.terminate(instance_id, account)
    return Terminations.of(instance)
