from dataclasses import dataclass
from typing import Annotated
from uuid import UUID

from fastapi import Depends, Query, Response
from pydantic import JsonValue

from fnplane_core.clients.icms import (
    ClusterIds,
    ClusterKeys,
    ClusterList,
    ClusterUpdate,
    ClusterView,
    Opening,
    Registration,
)
from fnplane_core.errors import Conflict
from fnplane_core.identity import AccountId, Principal, Scope
from fnplane_core.service import provided, requires, router
from fnplane_icms.agents.guards import AgentOrManagerGuard
from fnplane_icms.agents.service import Agents
from fnplane_icms.clusters.store import Cluster
from fnplane_icms.dependencies import ACCOUNT, Manager, TheClusters

routes = router()
of_account = router(ACCOUNT)


@dataclass(frozen=True)
class ClusterVersions:
    configured: dict[str, JsonValue]


@of_account.post("/clusters")
async def register_cluster(body: Registration, account: Manager, clusters: TheClusters) -> ClusterIds:
    cluster = await clusters.register(account, body)
    return ClusterIds(cluster_id=cluster.id, cluster_group_id=cluster.group_id)


@of_account.get("/clusters")
async def list_clusters(
    account: Manager, clusters: TheClusters, shared: Annotated[bool, Query(alias="includeAuthorizedClusters")] = False
) -> list[ClusterView]:
    """NVCF's flags for NVIDIA's own clusters may be sent, but there are none to add."""
    return [cluster for cluster in await clusters.open_to(account) if shared or cluster.nca_id == account]


@of_account.get("/clusters/{cluster_id}")
async def get_cluster(cluster_id: UUID, account: Manager, clusters: TheClusters) -> ClusterView:
    return await clusters.view(await clusters.get(account, cluster_id), account)


@of_account.put("/clusters/{cluster_id}", response_class=Response)
async def update_cluster(cluster_id: UUID, body: ClusterUpdate, account: Manager, clusters: TheClusters) -> None:
    """Replaces all but its name, owner and keys. Instances that it already has stay."""
    await clusters.update(await clusters.get(account, cluster_id), body)


@of_account.patch("/clusters/{cluster_id}", response_class=Response)
async def open_cluster(cluster_id: UUID, body: Opening, account: Manager, clusters: TheClusters) -> None:
    """Replaces only the list of the other accounts that may use it."""
    await clusters.open(await clusters.get(account, cluster_id), body.authorized_nca_ids)


@of_account.delete("/clusters/{cluster_id}", response_class=Response)
async def delete_cluster(
    cluster_id: UUID, account: Manager, clusters: TheClusters, agents: Annotated[Agents, provided(Agents)]
) -> None:
    """409 while it has instances, unless it is lost."""
    cluster = await clusters.get(None, cluster_id)
    if cluster.account != account:
        raise Conflict(f"Cluster {cluster_id} belongs to another account.")
    await agents.write_off(cluster)
    await clusters.remove(cluster)


@of_account.get("/clusterVersions")
async def get_cluster_versions(
    account: Manager, versions: Annotated[ClusterVersions, provided(ClusterVersions)]
) -> dict[str, JsonValue]:
    return versions.configured


@routes.put("/v1/nvca/clusters/{cluster_id}/jwks", response_class=Response)
async def replace_cluster_keys(
    cluster_id: UUID,
    body: ClusterKeys,
    caller: Annotated[Cluster | Principal, Depends(AgentOrManagerGuard())],
    clusters: TheClusters,
) -> None:
    """The cluster's own agent may, with a token that the present keys verify."""
    if isinstance(caller, Principal):
        caller = await clusters.get(None if caller.is_admin else caller.account, cluster_id)
    await clusters.replace_keys(caller, body.jwks, body.oidc_issuer)


@routes.get("/internal/v1/clusters", dependencies=[requires(Scope.READ_WORKLOADS)])
async def list_clusters_open_to(account: AccountId, clusters: TheClusters) -> ClusterList:
    return ClusterList(clusters=await clusters.open_to(account))


routes.include_router(of_account, prefix="/v1")
routes.include_router(of_account, prefix="/v1/si")
