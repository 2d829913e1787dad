from dataclasses import dataclass
from typing import Annotated
from uuid import UUID

from fastapi import Depends, Query, Response
from pydantic import JsonValue

from fnplane_core.clients.icms import (
    AccountRelease,
    ClusterIds,
    ClusterKeys,
    ClusterList,
    ClusterNames,
    ClusterOffer,
    ClusterOffers,
    ClusterUpdate,
    ClusterView,
    KnownWorkers,
    Opening,
    Registration,
    TrustedWorkers,
)
from fnplane_core.errors import Conflict, Forbidden
from fnplane_core.identity import DEFAULT_ACCOUNT, AccountId, Principal, Scope
from fnplane_core.service import provided, requires, router
from fnplane_icms.agents.guards import AgentOrManagerGuard
from fnplane_icms.agents.service import Agents
from fnplane_icms.clusters.sharing import Sharing
from fnplane_icms.clusters.store import Cluster
from fnplane_icms.clusters.workers import Workers
from fnplane_icms.dependencies import ACCOUNT, ByAdmin, Manager, TheClusters
from fnplane_icms.fleet.allowance import Allowances

routes = router()
of_account = router(ACCOUNT)

TheSharing = Annotated[Sharing, provided(Sharing)]


@dataclass(frozen=True)
class ClusterVersions:
    configured: dict[str, JsonValue]


@of_account.post("/clusters")
async def register_cluster(
    body: Registration, account: Manager, by_admin: ByAdmin, clusters: TheClusters
) -> ClusterIds:
    cluster = await clusters.register(account, body, by_admin=by_admin)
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
async def update_cluster(
    cluster_id: UUID, body: ClusterUpdate, account: Manager, by_admin: ByAdmin, clusters: TheClusters
) -> None:
    """Replaces all but its name, owner and keys. Instances that it already has stay."""
    await clusters.update(await clusters.get(account, cluster_id), body, by_admin=by_admin)


@of_account.patch("/clusters/{cluster_id}", response_class=Response)
async def open_cluster(
    cluster_id: UUID, body: Opening, account: Manager, by_admin: ByAdmin, clusters: TheClusters
) -> None:
    """Replaces only the list of the other accounts that it is offered to. Unless an admin asks, each must accept."""
    await clusters.open(await clusters.get(account, cluster_id), body.authorized_nca_ids, by_admin=by_admin)


@of_account.delete("/clusters/{cluster_id}", response_class=Response)
async def delete_cluster(
    cluster_id: UUID, account: Manager, clusters: TheClusters, agents: Annotated[Agents, provided(Agents)]
) -> None:
    """409 while it has instances, unless it is lost or no agent has used its new key."""
    cluster = await clusters.get(None, cluster_id)
    if cluster.account != account:
        raise Conflict(f"Cluster {cluster_id} belongs to another account.")
    await agents.write_off(cluster)
    await clusters.remove(cluster)


@of_account.get("/clusterOffers")
async def list_cluster_offers(account: Manager, sharing: TheSharing) -> ClusterOffers:
    """Lists the clusters that other accounts offer to this one."""
    return ClusterOffers(offers=await sharing.offers(account))


@of_account.put("/clusterOffers/{cluster_id}/consent")
async def accept_cluster(cluster_id: UUID, account: Manager, sharing: TheSharing) -> ClusterOffer:
    """Lets the account's instances, and so its secrets and calls, go to another account's cluster."""
    return await sharing.accept(account, cluster_id)


@of_account.delete("/clusterOffers/{cluster_id}/consent")
async def withdraw_from_cluster(cluster_id: UUID, account: Manager, sharing: TheSharing) -> ClusterOffer:
    """Stops the account's instances on that cluster, and ends its reservations there."""
    return await sharing.withdraw(account, cluster_id)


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
    by_agent = isinstance(caller, Cluster)
    if isinstance(caller, Principal):
        cluster = await clusters.get(None if caller.is_admin else caller.account, cluster_id)
        # Otherwise a member of the admins' account could move other accounts' instances to a host of its own.
        if cluster.account == DEFAULT_ACCOUNT and cluster.approved_accounts and not caller.is_admin:
            raise Forbidden(f"An admin has opened cluster {cluster.name} to others, so only an admin can set its keys.")
        caller = cluster
    await clusters.replace_keys(caller, body, by_agent=by_agent)


@routes.get("/internal/v1/clusters", dependencies=[requires(Scope.READ_WORKLOADS)])
async def list_clusters_open_to(account: AccountId, clusters: TheClusters) -> ClusterList:
    return ClusterList(clusters=await clusters.open_to(account))


@routes.get("/internal/v1/accounts/{account}/clusters", dependencies=[requires(Scope.WRITE_WORKLOADS)])
async def list_clusters_owned_by(account: AccountId, clusters: TheClusters) -> ClusterNames:
    return ClusterNames(names=await clusters.names_owned_by(account))


@routes.put("/internal/v1/accounts/{account}/release", dependencies=[requires(Scope.WRITE_WORKLOADS)], status_code=204)
async def release_account(
    account: AccountId,
    body: AccountRelease,
    sharing: TheSharing,
    allowances: Annotated[Allowances, provided(Allowances)],
) -> None:
    if not await allowances.is_released(account, body.generation):
        await sharing.forget(account)
        await allowances.mark_released(account, body.generation)


@routes.post("/internal/v1/workers", dependencies=[requires(Scope.READ_ROUTES)])
async def list_trusted_workers(body: KnownWorkers, workers: Annotated[Workers, provided(Workers)]) -> TrustedWorkers:
    return TrustedWorkers(clusters=await workers.trusted(body))


routes.include_router(of_account, prefix="/v1")
routes.include_router(of_account, prefix="/v1/si")
