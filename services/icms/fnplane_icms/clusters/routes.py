from typing import Annotated
from uuid import UUID

from fastapi import Depends, Query, Response

from fnplane_core.clients.icms import ClusterIds, ClusterKeys, ClusterList, ClusterView, Registration
from fnplane_core.errors import Forbidden
from fnplane_core.identity import AccountId, Principal, Scope
from fnplane_core.service import provided, requires, router
from fnplane_icms.agents.service import Agents
from fnplane_icms.clusters.service import Clusters

routes = router()
of_account = router("/accounts/{nca_id}/clusters")

TheClusters = Annotated[Clusters, provided(Clusters)]
CanManage = Annotated[Principal, requires(Scope.CLUSTER_MANAGEMENT)]


async def _account(nca_id: AccountId, caller: CanManage) -> str:
    if nca_id != caller.account and not caller.is_admin:
        raise Forbidden("Only an admin can manage the clusters of another account.")
    return nca_id


Account = Annotated[str, Depends(_account)]


@of_account.post("")
async def register_cluster(body: Registration, account: Account, clusters: TheClusters) -> ClusterIds:
    cluster = await clusters.register(account, body)
    return ClusterIds(cluster_id=cluster.id, cluster_group_id=cluster.group_id)


@of_account.get("")
async def list_clusters(
    account: Account, clusters: TheClusters, shared: Annotated[bool, Query(alias="includeAuthorizedClusters")] = False
) -> list[ClusterView]:
    return [cluster for cluster in await clusters.open_to(account) if shared or cluster.nca_id == account]


@of_account.get("/{cluster_id}")
async def get_cluster(cluster_id: UUID, account: Account, clusters: TheClusters) -> ClusterView:
    return await clusters.view(await clusters.get(account, cluster_id))


@of_account.delete("/{cluster_id}", response_class=Response)
async def delete_cluster(
    cluster_id: UUID, account: Account, clusters: TheClusters, agents: Annotated[Agents, provided(Agents)]
) -> None:
    """409 while it has instances, unless it has been silent for two minutes."""
    cluster = await clusters.get(account, cluster_id)
    await agents.write_off(cluster)
    await clusters.remove(cluster)


@routes.put("/v1/nvca/clusters/{cluster_id}/jwks", response_class=Response)
async def replace_cluster_keys(cluster_id: UUID, body: ClusterKeys, caller: CanManage, clusters: TheClusters) -> None:
    cluster = await clusters.get(None if caller.is_admin else caller.account, cluster_id)
    await clusters.replace_keys(cluster, body.jwks, body.oidc_issuer)


@routes.get("/internal/v1/clusters", dependencies=[requires(Scope.READ_WORKLOADS)])
async def list_clusters_open_to(account: AccountId, clusters: TheClusters) -> ClusterList:
    return ClusterList(clusters=await clusters.open_to(account))


routes.include_router(of_account, prefix="/v1")
routes.include_router(of_account, prefix="/v1/si")
