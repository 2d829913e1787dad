from typing import Annotated
from uuid import UUID

from fastapi import Path, Query

from fnplane_api.dependencies import VERSION, version_in_path
from fnplane_api.deployments.model import Timeout
from fnplane_api.deployments.schemas import (
    DeploymentList,
    DeploymentReplacement,
    NewDeployment,
    OneDeployment,
    OneSpec,
    SpecPatch,
)
from fnplane_api.deployments.service import Deployments, deployment_of
from fnplane_api.functions.schemas import FunctionView, OneFunction
from fnplane_api.store import Version
from fnplane_core.clients.gpu_usage import GpuUsage
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf")

ALL = "/deployments"

TheDeployments = Annotated[Deployments, provided(Deployments)]
CanDeploy = Annotated[Principal, requires(Scope.DEPLOY_FUNCTION)]
ToDeploy = Annotated[Version, version_in_path(requires(Scope.DEPLOY_FUNCTION))]
DeploymentId = Annotated[UUID, Path(alias="deploymentId")]


@routes.post(ALL + VERSION)
async def deploy(body: NewDeployment, version: ToDeploy, deployments: TheDeployments) -> OneDeployment:
    return OneDeployment.of(await deployments.deploy(version, body.deployment_specifications))


@routes.get(ALL + VERSION)
async def get_deployment_of_version(version: ToDeploy) -> OneDeployment:
    deployment_of(version)
    return OneDeployment.of(version)


@routes.put(ALL + VERSION, deprecated=True)
async def replace_bounds(body: DeploymentReplacement, version: ToDeploy, deployments: TheDeployments) -> OneDeployment:
    return OneDeployment.of(await deployments.replace(version, body.deployment_specifications))


@routes.delete(ALL + VERSION)
async def undeploy(
    version: ToDeploy,
    deployments: TheDeployments,
    graceful: bool = False,
    keep_warm: Annotated[Timeout | None, Query(alias="keepWarm")] = None,
) -> OneFunction:
    """Running calls finish, within `drainTimeout`. With `graceful`, queued calls are served too.

    With `keepWarm`, a version that has no share of the traffic keeps an instance for that long, and then goes
    gracefully. If it is given a share meanwhile, it stays.
    """
    if keep_warm:
        return OneFunction(function=FunctionView.of(await deployments.keep_warm(version, keep_warm)))
    return OneFunction(function=FunctionView.of(await deployments.undeploy(version, graceful=graceful)))


@routes.get(ALL + "/{deploymentId}")
async def get_deployment(deployment_id: DeploymentId, caller: CanDeploy, deployments: TheDeployments) -> OneDeployment:
    return OneDeployment.of(await deployments.find(caller, deployment_id))


@routes.patch(ALL + "/{deploymentId}/gpu-specifications/{gpuSpecificationId}")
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


@routes.get(ALL)
async def list_deployments(caller: CanDeploy, deployments: TheDeployments) -> DeploymentList:
    return DeploymentList(deployments=[OneDeployment.of(it).deployment for it in await deployments.deployed(caller)])


@routes.get("/usage/gpus")
async def get_gpu_usage(caller: CanDeploy, deployments: TheDeployments) -> GpuUsage:
    """The sums of the deployments' bounds, in instances."""
    return await deployments.usage(caller)
