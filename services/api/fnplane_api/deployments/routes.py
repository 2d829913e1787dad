"""HTTP routes that create, read, change and delete deployments."""

from typing import Annotated
from uuid import UUID

from fastapi import Path, Query

from fnplane_api.deployments.schemas import DeploymentResponse
from fnplane_api.deployments.service import DeploymentService, deployment_of
from fnplane_api.functions.dependencies import VERSION_PATH, version_in_path
from fnplane_api.functions.schemas import FunctionResponse, FunctionView
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.deployments import (
    DeploymentList,
    DeploymentReplacement,
    GpuSpecPatch,
    GpuSpecResponse,
    NewDeployment,
)
from fnplane_contracts.gpu_usage import GpuUsage
from fnplane_contracts.scopes import Scope
from fnplane_contracts.workloads import Timeout
from fnplane_core.identity import Principal
from fnplane_core.pacing import paced
from fnplane_core.service import provided, requires, router
from fnplane_core.service.routing import listing

routes = router("/v2/nvcf")

DEPLOYMENTS_PATH = "/deployments"

DeploymentServiceDep = Annotated[DeploymentService, provided(DeploymentService)]
CanDeploy = Annotated[Principal, requires(Scope.DEPLOY_FUNCTION)]
VersionToDeploy = Annotated[FunctionVersion, version_in_path(requires(Scope.DEPLOY_FUNCTION))]
DeploymentId = Annotated[UUID, Path(alias="deploymentId")]


@routes.post(DEPLOYMENTS_PATH + VERSION_PATH)
async def deploy(
    body: NewDeployment,
    version: VersionToDeploy,
    deployments: DeploymentServiceDep,
    keep_image: Annotated[
        bool,
        Query(
            alias="keepImage", description="Whether to run the image of the version's last deployment, to roll back."
        ),
    ] = False,
) -> DeploymentResponse:
    """Deploy a function version on one or more GPU specifications.

    The response does not wait for instances to start. Poll the deployment until `functionStatus` is `ACTIVE`. A version
    can have only one deployment.

    If `containerImage` has no digest, the deployment is pinned to the image that its tag names now. If the control
    plane cannot ask the registry, it is pinned to the image that its first instance gets.
    """
    return DeploymentResponse.of(
        await deployments.deploy(version, body.deployment_specifications, keep_image=keep_image)
    )


@routes.get(DEPLOYMENTS_PATH + VERSION_PATH)
async def get_deployment_of_version(version: VersionToDeploy) -> DeploymentResponse:
    """Get a version's deployment. Returns 404 if the version is not deployed."""
    deployment_of(version)
    return DeploymentResponse.of(version)


@routes.put(DEPLOYMENTS_PATH + VERSION_PATH, deprecated=True)
async def replace_bounds(
    body: DeploymentReplacement, version: VersionToDeploy, deployments: DeploymentServiceDep
) -> DeploymentResponse:
    """Replace every GPU specification's minimum and maximum instance counts and its concurrency.

    This route is deprecated. Use `PATCH` on a single GPU specification instead.
    """
    return DeploymentResponse.of(await deployments.replace(version, body.deployment_specifications))


@routes.delete(DEPLOYMENTS_PATH + VERSION_PATH)
async def undeploy(
    version: VersionToDeploy,
    deployments: DeploymentServiceDep,
    graceful: Annotated[bool, Query(description="Whether to serve the queued calls first.")] = False,
    keep_warm: Annotated[
        Timeout | None, Query(alias="keepWarm", description="How long to keep an instance, as an ISO 8601 duration.")
    ] = None,
) -> FunctionResponse:
    """Delete a version's deployment.

    Running calls may finish within `drainTimeout`. With `graceful`, queued calls are served too.

    `keepWarm`, an ISO 8601 duration, delays the deletion. It is allowed only for a version that gets 0% of the
    function's traffic split. The version keeps an instance for that long, and is then undeployed gracefully. If the
    split gives the version traffic again in the meantime, the version stays deployed.
    """
    if keep_warm:
        return FunctionResponse(function=FunctionView.of(await deployments.keep_warm(version, keep_warm)))
    return FunctionResponse(function=FunctionView.of(await deployments.undeploy(version, graceful=graceful)))


@routes.get(DEPLOYMENTS_PATH + "/{deploymentId}")
async def get_deployment(
    deployment_id: DeploymentId, caller: CanDeploy, deployments: DeploymentServiceDep
) -> DeploymentResponse:
    """Get a deployment by its id."""
    return DeploymentResponse.of(await deployments.find(caller, deployment_id))


@routes.patch(DEPLOYMENTS_PATH + "/{deploymentId}/gpu-specifications/{gpuSpecificationId}")
async def patch_specification(
    deployment_id: DeploymentId,
    spec_id: Annotated[UUID, Path(alias="gpuSpecificationId")],
    body: GpuSpecPatch,
    caller: CanDeploy,
    deployments: DeploymentServiceDep,
) -> GpuSpecResponse:
    """Change one GPU specification's minimum and maximum instance counts, timeouts or autoscaling.

    A change to `autoscalingConfiguration` or `autoscalingConfigurationPolicy` applies to the whole deployment.
    """
    version = await deployments.adjust(await deployments.find(caller, deployment_id), {spec_id: body.changes()})
    (spec,) = (spec for spec in deployment_of(version).specs if spec.gpu_specification_id == spec_id)
    return GpuSpecResponse(gpu_specification=spec)


@routes.get(DEPLOYMENTS_PATH)
@listing
async def list_deployments(caller: CanDeploy, deployments: DeploymentServiceDep) -> DeploymentList:
    """List the account's deployments, except those being deleted gracefully."""
    versions = paced(await deployments.list_deployed(caller))
    return DeploymentList(deployments=[DeploymentResponse.of(version).deployment async for version in versions])


@routes.get("/usage/gpus")
@listing
async def get_gpu_usage(caller: CanDeploy, deployments: DeploymentServiceDep) -> GpuUsage:
    """Get the total minimum and maximum instance counts of the account's deployments, by GPU and instance type."""
    return await deployments.usage(caller)
