from typing import Annotated
from uuid import UUID

from fastapi import Path

from fnplane_api.dependencies import VERSION, FunctionId, version_in_path
from fnplane_api.deployments.schemas import DeploymentReplacement, NewDeployment, OneDeployment, OneSpec, SpecPatch
from fnplane_api.deployments.service import Deployments, deployment_of
from fnplane_api.functions.schemas import FunctionView, OneFunction
from fnplane_api.store import Version
from fnplane_core.clients.api import Routes
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/deployments")
internal = router("/internal/v1")

TheDeployments = Annotated[Deployments, provided(Deployments)]
CanDeploy = Annotated[Principal, requires(Scope.DEPLOY_FUNCTION)]
ToDeploy = Annotated[Version, version_in_path(requires(Scope.DEPLOY_FUNCTION))]
DeploymentId = Annotated[UUID, Path(alias="deploymentId")]


@routes.post(VERSION)
async def deploy(body: NewDeployment, version: ToDeploy, deployments: TheDeployments) -> OneDeployment:
    return OneDeployment.of(await deployments.deploy(version, body.deployment_specifications))


@routes.get(VERSION)
async def get_deployment_of_version(version: ToDeploy) -> OneDeployment:
    deployment_of(version)
    return OneDeployment.of(version)


@routes.put(VERSION, deprecated=True)
async def replace_bounds(body: DeploymentReplacement, version: ToDeploy, deployments: TheDeployments) -> OneDeployment:
    return OneDeployment.of(await deployments.replace(version, body.deployment_specifications))


@routes.delete(VERSION)
async def undeploy(version: ToDeploy, deployments: TheDeployments, graceful: bool = False) -> OneFunction:
    """Running calls finish, within `drainTimeout`. With `graceful`, queued calls are served too."""
    return OneFunction(function=FunctionView.of(await deployments.undeploy(version, graceful=graceful)))


@routes.get("/{deploymentId}")
async def get_deployment(deployment_id: DeploymentId, caller: CanDeploy, deployments: TheDeployments) -> OneDeployment:
    return OneDeployment.of(await deployments.find(caller, deployment_id))


@routes.patch("/{deploymentId}/gpu-specifications/{gpuSpecificationId}")
async def patch_specification(
    deployment_id: DeploymentId,
    spec_id: Annotated[UUID, Path(alias="gpuSpecificationId")],
    body: SpecPatch,
    caller: CanDeploy,
    deployments: TheDeployments,
) -> OneSpec:
    version = await deployments.adjust(await deployments.find(caller, deployment_id), {spec_id: body.changes()})
    (spec,) = (spec for spec in deployment_of(version).specs if spec.gpu_specification_id == spec_id)
    return OneSpec(gpu_specification=spec)


@internal.get("/routes/{functionId}", dependencies=[requires(Scope.READ_ROUTES)])
async def list_routes(function_id: FunctionId, deployments: TheDeployments) -> Routes:
    return Routes(routes=await deployments.routes(function_id))
