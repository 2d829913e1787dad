"""Two `api` routes that delegate to the `icms` service: listing cluster groups and terminating an instance."""

from typing import Annotated

from fastapi import Path, Request, Response

from fnplane_api.functions.dependencies import IcmsDep
from fnplane_contracts.cluster_groups import ClusterGroups
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import requires, router
from fnplane_core.service.auditing import ACTED_FOR

routes = router("/v2/nvcf")


@routes.get("/clusterGroups")
async def list_cluster_groups(
    caller: Annotated[Principal, requires(Scope.LIST_CLUSTER_GROUPS)], icms: IcmsDep
) -> ClusterGroups:
    """List the cluster groups that the account can deploy to, with their GPUs and instance types."""
    return ClusterGroups.of(await icms.clusters_open_to(caller.account))


@routes.delete("/instances/{instanceId}", response_class=Response)
async def terminate_instance(
    instance_id: Annotated[str, Path(alias="instanceId")],
    caller: Annotated[Principal, requires(Scope.TERMINATE_INSTANCES)],
    icms: IcmsDep,
    request: Request,
) -> None:
    """Terminate an instance. A function's instance finishes its running calls, stops, and is replaced.

    A task's instance is not replaced.
    """
    request.scope[ACTED_FOR] = await icms.terminate(instance_id, None if caller.is_admin else caller.account)
