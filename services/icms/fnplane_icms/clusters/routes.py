"""HTTP routes that manage clusters, their keys, and their offers to other accounts."""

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
    """The JSON object from the settings that the `clusterVersions` route returns."""

    configured: dict[str, JsonValue]


@of_account.post("/clusters")
async def register_cluster(
    body: Registration, account: Manager, by_admin: ByAdmin, clusters: TheClusters
) -> ClusterIds:
    """Register a cluster, with the public keys that verify its agent's tokens.

    The name must be unique in the account, and the keys must not belong to another cluster.
    """
    cluster = await clusters.register(account, body, by_admin=by_admin)
    return ClusterIds(cluster_id=cluster.id, cluster_group_id=cluster.group_id)


@of_account.get("/clusters")
async def list_clusters(
    account: Manager, clusters: TheClusters, shared: Annotated[bool, Query(alias="includeAuthorizedClusters")] = False
) -> list[ClusterView]:
    """List the account's clusters.

    With `includeAuthorizedClusters`, also list other accounts' clusters that it may use. NVCF's parameters for
    including NVIDIA's own clusters are accepted and have no effect.
    """
    return [cluster for cluster in await clusters.open_to(account) if shared or cluster.nca_id == account]


@of_account.get("/clusters/{cluster_id}")
async def get_cluster(cluster_id: UUID, account: Manager, clusters: TheClusters) -> ClusterView:
    """Get one of the account's clusters, with its status and GPU usage."""
    return await clusters.view(await clusters.get(account, cluster_id), account)


@of_account.put("/clusters/{cluster_id}", response_class=Response)
async def update_cluster(
    cluster_id: UUID, body: ClusterUpdate, account: Manager, by_admin: ByAdmin, clusters: TheClusters
) -> None:
    """Replace a cluster's settings, except its name, owner and keys. Its existing instances keep running."""
    await clusters.update(await clusters.get(account, cluster_id), body, by_admin=by_admin)


@of_account.patch("/clusters/{cluster_id}", response_class=Response)
async def open_cluster(
    cluster_id: UUID, body: Opening, account: Manager, by_admin: ByAdmin, clusters: TheClusters
) -> None:
    """Replace the list of other accounts that a cluster is offered to.

    Each account must accept the offer, unless an admin makes this request. Returns 409 if an account that would be
    removed has instances or reservations on the cluster.
    """
    await clusters.open(await clusters.get(account, cluster_id), body.authorized_nca_ids, by_admin=by_admin)


@of_account.delete("/clusters/{cluster_id}", response_class=Response)
async def delete_cluster(
    cluster_id: UUID, account: Manager, clusters: TheClusters, agents: Annotated[Agents, provided(Agents)]
) -> None:
    """Delete a cluster.

    Returns 409 while the cluster has instances, unless the cluster is lost or no agent has used its new key yet.
    """
    cluster = await clusters.get(None, cluster_id)
    if cluster.account != account:
        raise Conflict(f"Cluster {cluster_id} belongs to another account.")
    await agents.write_off(cluster)
    await clusters.remove(cluster)


@of_account.get("/clusterOffers")
async def list_cluster_offers(account: Manager, sharing: TheSharing) -> ClusterOffers:
    """List the clusters that other accounts offer to this account."""
    return ClusterOffers(offers=await sharing.offers(account))


@of_account.put("/clusterOffers/{cluster_id}/consent")
async def accept_cluster(cluster_id: UUID, account: Manager, sharing: TheSharing) -> ClusterOffer:
    """Accept another account's offer of a cluster.

    The account's instances may then run on that cluster, which then receives their secrets and calls.
    """
    return await sharing.accept(account, cluster_id)


@of_account.delete("/clusterOffers/{cluster_id}/consent")
async def withdraw_from_cluster(cluster_id: UUID, account: Manager, sharing: TheSharing) -> ClusterOffer:
    """Withdraw from another account's cluster. This stops the account's instances and ends its reservations there."""
    return await sharing.withdraw(account, cluster_id)


@of_account.get("/clusterVersions")
async def get_cluster_versions(
    account: Manager, versions: Annotated[ClusterVersions, provided(ClusterVersions)]
) -> dict[str, JsonValue]:
    """Get the cluster version information that the operator has set in `FNPLANE_CLUSTER_VERSIONS`."""
    return versions.configured


@routes.put("/v1/nvca/clusters/{cluster_id}/jwks", response_class=Response)
async def replace_cluster_keys(
    cluster_id: UUID,
    body: ClusterKeys,
    caller: Annotated[Cluster | Principal, Depends(AgentOrManagerGuard())],
    clusters: TheClusters,
) -> None:
    """Replace the public keys that verify a cluster's tokens.

    The cluster's agent may rotate them, using a token that the current keys verify. If a cluster manager removes a key,
    everything that was obtained with the old keys is revoked and the cluster's function instances are replaced, unless
    `keepInstances` is set.
    """
    by_agent = isinstance(caller, Cluster)
    if isinstance(caller, Principal):
        cluster = await clusters.get(None if caller.is_admin else caller.account, cluster_id)
        # Otherwise a non-admin in the default account could move other accounts' instances to a host that it controls.
        if cluster.account == DEFAULT_ACCOUNT and cluster.approved_accounts and not caller.is_admin:
            raise Forbidden(f"An admin has opened cluster {cluster.name} to others, so only an admin can set its keys.")
        caller = cluster
    await clusters.replace_keys(caller, body, by_agent=by_agent)


@routes.get("/internal/v1/clusters", dependencies=[requires(Scope.READ_WORKLOADS)])
async def list_clusters_open_to(account: AccountId, clusters: TheClusters) -> ClusterList:
    """List the clusters that an account may use: its own, and those that are shared with it."""
    return ClusterList(clusters=await clusters.open_to(account))


@routes.get("/internal/v1/accounts/{account}/clusters", dependencies=[requires(Scope.WRITE_WORKLOADS)])
async def list_clusters_owned_by(account: AccountId, clusters: TheClusters) -> ClusterNames:
    """List the names of the clusters that an account owns."""
    return ClusterNames(names=await clusters.names_owned_by(account))


@routes.put("/internal/v1/accounts/{account}/release", dependencies=[requires(Scope.WRITE_WORKLOADS)], status_code=204)
async def release_account(
    account: AccountId,
    body: AccountRelease,
    sharing: TheSharing,
    allowances: Annotated[Allowances, provided(Allowances)],
) -> None:
    """Remove a deleted account from every cluster's offers, consents and reservations.

    This is done once for each generation, so a repeated request does not affect a new account with the same id.
    """
    if not await allowances.is_released(account, body.generation):
        await sharing.forget(account)
        await allowances.mark_released(account, body.generation)


@routes.post("/internal/v1/workers", dependencies=[requires(Scope.READ_ROUTES)])
async def list_trusted_workers(body: KnownWorkers, workers: Annotated[Workers, provided(Workers)]) -> TrustedWorkers:
    """List the instances whose workers may receive calls, by cluster.

    A cluster's instance ids are omitted if the caller already has its current revision.
    """
    return TrustedWorkers(clusters=await workers.trusted(body))


routes.include_router(of_account, prefix="/v1")
routes.include_router(of_account, prefix="/v1/si")
