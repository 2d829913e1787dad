"""HTTP routes that list what an account can deploy on, and its current GPU usage."""

from typing import Annotated

from fastapi import Query

from fnplane_core.clients.cluster_groups import ClusterGroups, TypeUse
from fnplane_core.identity import Scope
from fnplane_core.service import provided, router
from fnplane_icms.dependencies import ACCOUNT, TheClusters, account_in_path
from fnplane_icms.listings.schemas import Filters, TypeDetails, Usage
from fnplane_icms.listings.service import Listings

routes = router(f"/v1/si{ACCOUNT}")

TheListings = Annotated[Listings, provided(Listings)]
Filtered = Annotated[Filters, Query()]
Names = dict[str, list[str]]


@routes.get("/clusterGroups")
async def list_cluster_groups(
    account: Annotated[str, account_in_path(Scope.CLUSTER_LISTING)],
    clusters: TheClusters,
    use: Annotated[TypeUse, Query(alias="instanceTypeUsage")] = "DEFAULT",
) -> ClusterGroups:
    """List the cluster groups that the account can deploy to, with their GPUs and instance types."""
    return ClusterGroups.of(await clusters.open_to(account), use)


@routes.get("/instanceTypes")
async def list_instance_types(
    account: Annotated[str, account_in_path(Scope.INSTANCE_TYPES)], filters: Filtered, listings: TheListings
) -> dict[str, list[TypeDetails]]:
    """List the instance types that the account can deploy on, grouped by GPU name, with their available capacity."""
    return await listings.instance_types(account, filters)


@routes.get("/gpus")
async def list_gpus(
    account: Annotated[str, account_in_path(Scope.GPU_LISTING)], filters: Filtered, listings: TheListings
) -> Names:
    """List the names of the GPUs that the account can deploy on."""
    return {"gpus": sorted({it.gpu.name for it in await listings.openings(account, filters)})}


@routes.get("/regions")
async def list_regions(
    account: Annotated[str, account_in_path(Scope.REGIONS_LISTING)], filters: Filtered, listings: TheListings
) -> Names:
    """List the regions that the account can deploy in."""
    return {"regions": sorted({it.cluster.region for it in await listings.openings(account, filters)})}


@routes.get("/clusterNames")
async def list_cluster_names(
    account: Annotated[str, account_in_path(Scope.CLUSTERS_LISTING)], filters: Filtered, listings: TheListings
) -> Names:
    """List the names of the clusters that the account can deploy on."""
    return {"clusterNames": sorted({it.cluster.name for it in await listings.openings(account, filters)})}


@routes.get("/attributes")
async def list_attributes(
    account: Annotated[str, account_in_path(Scope.ATTRIBUTES_LISTING)], filters: Filtered, listings: TheListings
) -> Names:
    """List the attributes of the clusters that the account can deploy on."""
    openings = await listings.openings(account, filters)
    return {"attributes": sorted({name for it in openings for name in it.cluster.effective_attributes})}


@routes.get("/gpu/usage")
async def get_gpu_usage(account: Annotated[str, account_in_path(Scope.GPU_USAGE)], listings: TheListings) -> Usage:
    """Get the account's active and pending instance counts, by GPU, instance type, region and cluster."""
    return Usage(gpus=await listings.usage(account))
