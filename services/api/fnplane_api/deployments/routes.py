"""HTTP routes that create, read, change and delete deployments."""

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
    """Deploy a function version on one or more GPU specifications.

    The response does not wait for instances to start. Poll the deployment until `functionStatus` is `ACTIVE`. A version
    can have only one deployment.
    """
    return OneDeployment.of(await deployments.deploy(version, body.deployment_specifications))


@routes.get(ALL + VERSION)
async def get_deployment_of_version(version: ToDeploy) -> OneDeployment:
    """Get a version's deployment. Returns 404 if the version is not deployed."""
    deployment_of(version)
    return OneDeployment.of(version)


@routes.put(ALL + VERSION, deprecated=True)
async def replace_bounds(body: DeploymentReplacement, version: ToDeploy, deployments: TheDeployments) -> OneDeployment:
    """Replace the instance bounds and the concurrency of all of a deployment's GPU specifications.

    This route is deprecated. Use `PATCH` on a single GPU specification instead.
    """
    return OneDeployment.of(await deployments.replace(version, body.deployment_specifications))


@routes.delete(ALL + VERSION)
async def undeploy(
    version: ToDeploy,
    deployments: TheDeployments,
    graceful: bool = False,
    keep_warm: Annotated[Timeout | None, Query(alias="keepWarm")] = None,
) -> OneFunction:
    """Delete a version's deployment.

    Running calls may finish within `drainTimeout`. With `graceful`, queued calls are served too.

    With `keepWarm`, an ISO 8601 duration, a version that has no share of the traffic keeps an instance for that long,
    and is then undeployed gracefully. It stays deployed if it gets a share of the traffic in the meantime.
    """
    if keep_warm:
        return OneFunction(function=FunctionView.of(await deployments.keep_warm(version, keep_warm)))
    return OneFunction(function=FunctionView.of(await deployments.undeploy(version, graceful=graceful)))


@routes.get(ALL + "/{deploymentId}")
async def get_deployment(deployment_id: DeploymentId, caller: CanDeploy, deployments: TheDeployments) -> OneDeployment:
    """Get a deployment by its id."""
    return OneDeployment.of(await deployments.find(caller, deployment_id))


@routes.patch(ALL + "/{deploymentId}/gpu-specifications/{gpuSpecificationId}")
async def patch_specification(
    deployment_id: DeploymentId,
    spec_id: Annotated[UUID, Path(alias="gpuSpecificationId")],
    body: SpecPatch,
    caller: CanDeploy,
    deployments: TheDeployments,
) -> OneSpec:
    """Change the instance bounds, timeouts or autoscaling configuration of one GPU specification.

    An autoscaling change applies to the whole deployment.
    """
    version = await deployments.adjust(await deployments.find(caller, deployment_id), {spec_id: body.changes()})
    (spec,) = (spec for spec in deployment_of(version).specs if spec.gpu_specification_id == spec_id)
    return OneSpec(gpu_specification=spec)


@routes.get(ALL)
async def list_deployments(caller: CanDeploy, deployments: TheDeployments) -> DeploymentList:
    """List the account's deployments, except those that are draining."""
    return DeploymentList(deployments=[OneDeployment.of(it).deployment for it in await deployments.deployed(caller)])


@routes.get("/usage/gpus")
async def get_gpu_usage(caller: CanDeploy, deployments: TheDeployments) -> GpuUsage:
    """Get the total minimum and maximum instance counts of the account's deployments, by GPU and instance type."""
    return await deployments.usage(caller)
