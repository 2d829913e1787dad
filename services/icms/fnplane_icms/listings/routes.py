"""HTTP routes that list what an account can deploy on, and its current GPU usage."""

from typing import Annotated

from fastapi import Query

from fnplane_contracts.cluster_groups import ClusterGroups, InstanceTypeUsage
from fnplane_contracts.scopes import Scope
from fnplane_core.service import provided, router
from fnplane_icms.clusters.dependencies import ClusterServiceDep
from fnplane_icms.dependencies import ACCOUNT_PATH, account_in_path
from fnplane_icms.listings.schemas import InstanceTypeDetails, InstanceUsageResponse, ListingFilters
from fnplane_icms.listings.service import ListingService

routes = router(f"/v1/si{ACCOUNT_PATH}")

ListingServiceDep = Annotated[ListingService, provided(ListingService)]
FiltersQuery = Annotated[ListingFilters, Query()]
NameLists = dict[str, list[str]]


@routes.get("/clusterGroups")
async def list_cluster_groups(
    account: Annotated[str, account_in_path(Scope.CLUSTER_LISTING)],
    clusters: ClusterServiceDep,
    use: Annotated[
        InstanceTypeUsage,
        Query(alias="instanceTypeUsage", description="`CONTAINER` leaves out multi-node instance types."),
    ] = "DEFAULT",
) -> ClusterGroups:
    """List the cluster groups that the account can deploy to, with their GPUs and instance types."""
    return ClusterGroups.of(await clusters.open_to(account), use)


@routes.get("/instanceTypes")
async def list_instance_types(
    account: Annotated[str, account_in_path(Scope.INSTANCE_TYPES)], filters: FiltersQuery, listings: ListingServiceDep
) -> dict[str, list[InstanceTypeDetails]]:
    """List the instance types that the account can deploy on, grouped by GPU name, with their available capacity.

    Only the clusters that are healthy and accept instances now are included.
    """
    return await listings.instance_types(account, filters)


@routes.get("/gpus")
async def list_gpus(
    account: Annotated[str, account_in_path(Scope.GPU_LISTING)], filters: FiltersQuery, listings: ListingServiceDep
) -> NameLists:
    """List the names of the GPUs that the account can deploy on.

    Only the clusters that are healthy and accept instances now are included.
    """
    return {"gpus": sorted({entry.gpu.name for entry in await listings.available_capacity(account, filters)})}


@routes.get("/regions")
async def list_regions(
    account: Annotated[str, account_in_path(Scope.REGIONS_LISTING)], filters: FiltersQuery, listings: ListingServiceDep
) -> NameLists:
    """List the regions that the account can deploy in.

    Only the clusters that are healthy and accept instances now are included.
    """
    return {"regions": sorted({entry.cluster.region for entry in await listings.available_capacity(account, filters)})}


@routes.get("/clusterNames")
async def list_cluster_names(
    account: Annotated[str, account_in_path(Scope.CLUSTERS_LISTING)], filters: FiltersQuery, listings: ListingServiceDep
) -> NameLists:
    """List the names of the clusters that the account can deploy on.

    Only the clusters that are healthy and accept instances now are included.
    """
    return {
        "clusterNames": sorted({entry.cluster.name for entry in await listings.available_capacity(account, filters)})
    }


@routes.get("/attributes")
async def list_attributes(
    account: Annotated[str, account_in_path(Scope.ATTRIBUTES_LISTING)],
    filters: FiltersQuery,
    listings: ListingServiceDep,
) -> NameLists:
    """List the attributes of the clusters that the account can deploy on.

    Only the clusters that are healthy and accept instances now are included.
    """
    available = await listings.available_capacity(account, filters)
    return {"attributes": sorted({name for entry in available for name in entry.cluster.effective_attributes})}


@routes.get("/gpu/usage")
async def get_gpu_usage(
    account: Annotated[str, account_in_path(Scope.GPU_USAGE)], listings: ListingServiceDep
) -> InstanceUsageResponse:
    """Get the account's active and pending instance counts, by GPU, instance type, region and cluster."""
    return InstanceUsageResponse(gpus=await listings.usage(account))
