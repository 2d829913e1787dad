"""HTTP routes that manage clusters and their keys, and share clusters with other accounts."""

from dataclasses import dataclass
from typing import Annotated
from uuid import UUID

from fastapi import Depends, Query, Response
from pydantic import JsonValue

from fnplane_contracts.accounts import DEFAULT_ACCOUNT, AccountId
from fnplane_contracts.clusters import (
    AccountRelease,
    ClusterAccessUpdate,
    ClusterIds,
    ClusterList,
    ClusterNames,
    ClusterOffer,
    ClusterOffers,
    ClusterUpdate,
    ClusterView,
)
from fnplane_contracts.errors import Conflict, Forbidden
from fnplane_contracts.fleet import KnownWorkers, TrustedWorkersResponse
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.clusters import ClusterKeys, ClusterRegistration
from fnplane_core.service import include, provided, requires, router
from fnplane_icms.agents.guards import AgentOrManagerGuard
from fnplane_icms.agents.service import AgentService
from fnplane_icms.clusters.dependencies import ClusterServiceDep
from fnplane_icms.clusters.sharing import ClusterSharing
from fnplane_icms.clusters.worker_allowlist import WorkerAllowlist
from fnplane_icms.dependencies import ACCOUNT_PATH, CallerIsAdmin, ManagedAccount
from fnplane_icms.fleet.gpu_quotas import GpuQuotas
from fnplane_icms.inventory.store import Cluster

routes = router()
account_routes = router(ACCOUNT_PATH)

ClusterSharingDep = Annotated[ClusterSharing, provided(ClusterSharing)]


@dataclass(frozen=True)
class ClusterVersions:
    """Holds the value of `FNPLANE_CLUSTER_VERSIONS`, a JSON object that the `clusterVersions` route returns as is."""

    configured: dict[str, JsonValue]


@account_routes.post("/clusters")
async def register_cluster(
    body: ClusterRegistration, account: ManagedAccount, by_admin: CallerIsAdmin, clusters: ClusterServiceDep
) -> ClusterIds:
    """Register a cluster, with the public keys that verify its agent's tokens.

    The name must be unique in the account, and the keys must not belong to another cluster.
    """
    cluster = await clusters.register(account, body, by_admin=by_admin)
    return ClusterIds(cluster_id=cluster.id, cluster_group_id=cluster.group_id)


@account_routes.get("/clusters")
async def list_clusters(
    account: ManagedAccount,
    clusters: ClusterServiceDep,
    shared: Annotated[
        bool, Query(alias="includeAuthorizedClusters", description="Whether to include other accounts' clusters.")
    ] = False,
) -> list[ClusterView]:
    """List the account's clusters.

    With `includeAuthorizedClusters`, also list other accounts' clusters that it may use. NVCF's parameters for
    including NVIDIA's own clusters are accepted and have no effect.
    """
    return [cluster for cluster in await clusters.open_to(account) if shared or cluster.nca_id == account]


@account_routes.get("/clusters/{cluster_id}")
async def get_cluster(cluster_id: UUID, account: ManagedAccount, clusters: ClusterServiceDep) -> ClusterView:
    """Get one of the account's clusters, with its status and GPU usage."""
    return await clusters.view(await clusters.get(account, cluster_id), account)


@account_routes.put("/clusters/{cluster_id}", response_class=Response)
async def update_cluster(
    cluster_id: UUID, body: ClusterUpdate, account: ManagedAccount, by_admin: CallerIsAdmin, clusters: ClusterServiceDep
) -> None:
    """Replace a cluster's settings, except its name, owner and keys. Its existing instances keep running.

    Returns 409 if the request would stop offering the cluster to an account that has instances or reservations on it.
    """
    await clusters.update(await clusters.get(account, cluster_id), body, by_admin=by_admin)


@account_routes.patch("/clusters/{cluster_id}", response_class=Response)
async def open_cluster(
    cluster_id: UUID,
    body: ClusterAccessUpdate,
    account: ManagedAccount,
    by_admin: CallerIsAdmin,
    clusters: ClusterServiceDep,
) -> None:
    """Replace the list of other accounts that a cluster is offered to.

    Each account must accept the offer, unless an admin makes this request. Returns 409 if an account that would be
    removed has instances or reservations on the cluster.
    """
    await clusters.offer_to(await clusters.get(account, cluster_id), body.authorized_nca_ids, by_admin=by_admin)


@account_routes.delete("/clusters/{cluster_id}", response_class=Response)
async def delete_cluster(
    cluster_id: UUID,
    account: ManagedAccount,
    clusters: ClusterServiceDep,
    agents: Annotated[AgentService, provided(AgentService)],
) -> None:
    """Delete a cluster.

    Returns 409 if the cluster still has instances and its agent is connected. If the agent has gone silent, or has not
    connected since the cluster's keys were revoked, the instances are marked as ended and the cluster is deleted.
    """
    cluster = await clusters.get(None, cluster_id)
    if cluster.account != account:
        raise Conflict(f"Cluster {cluster_id} belongs to another account.")
    await agents.end_abandoned_instances(cluster)
    await clusters.remove(cluster)


@account_routes.get("/clusterOffers")
async def list_cluster_offers(account: ManagedAccount, sharing: ClusterSharingDep) -> ClusterOffers:
    """List the clusters that other accounts offer to this account."""
    return ClusterOffers(offers=await sharing.offers(account))


@account_routes.put("/clusterOffers/{cluster_id}/consent")
async def accept_cluster(cluster_id: UUID, account: ManagedAccount, sharing: ClusterSharingDep) -> ClusterOffer:
    """Accept another account's offer of a cluster.

    The account's instances may then run on that cluster, which then receives their secrets and calls.
    """
    return await sharing.accept(account, cluster_id)


@account_routes.delete("/clusterOffers/{cluster_id}/consent")
async def withdraw_from_cluster(cluster_id: UUID, account: ManagedAccount, sharing: ClusterSharingDep) -> ClusterOffer:
    """Withdraw from another account's cluster.

    On that cluster, the withdrawing account's instances are stopped and its reservations are deleted.
    """
    return await sharing.withdraw(account, cluster_id)


@account_routes.get("/clusterVersions")
async def get_cluster_versions(
    account: ManagedAccount, versions: Annotated[ClusterVersions, provided(ClusterVersions)]
) -> dict[str, JsonValue]:
    """Get the cluster version information that is configured in `FNPLANE_CLUSTER_VERSIONS`."""
    return versions.configured


@routes.put("/v1/nvca/clusters/{cluster_id}/jwks", response_class=Response)
async def replace_cluster_keys(
    cluster_id: UUID,
    body: ClusterKeys,
    caller: Annotated[Cluster | Principal, Depends(AgentOrManagerGuard())],
    clusters: ClusterServiceDep,
) -> None:
    """Replace the public keys that verify a cluster's tokens.

    The cluster's agent may rotate the keys, using a token that the current keys verify. A user with the cluster
    management scope may also replace them. If that user removes a key, the cluster's existing instances lose their
    access to secrets and calls, and its function instances are replaced. With `keepInstances`, the instances keep their
    access and are not replaced.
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
async def list_clusters_open_to(
    account: Annotated[AccountId, Query(description="The account's id.")], clusters: ClusterServiceDep
) -> ClusterList:
    """List the clusters that an account may use: its own, and those that are shared with it."""
    return ClusterList(clusters=await clusters.open_to(account))


@routes.get("/internal/v1/accounts/{account}/clusters", dependencies=[requires(Scope.WRITE_WORKLOADS)])
async def list_clusters_owned_by(account: AccountId, clusters: ClusterServiceDep) -> ClusterNames:
    """List the names of the clusters that an account owns."""
    return ClusterNames(names=await clusters.names_owned_by(account))


@routes.put("/internal/v1/accounts/{account}/release", dependencies=[requires(Scope.WRITE_WORKLOADS)], status_code=204)
async def release_account(
    account: AccountId,
    body: AccountRelease,
    sharing: ClusterSharingDep,
    gpu_quotas: Annotated[GpuQuotas, provided(GpuQuotas)],
) -> None:
    """Remove a deleted account's access and reservations from every cluster.

    An account id can be reused, and `generation` distinguishes the accounts that have had it. Each generation is
    removed only once, so a repeated request does not affect a new account with the same id.
    """
    if not await gpu_quotas.is_released(account, body.generation):
        await sharing.remove_account(account)
        await gpu_quotas.mark_released(account, body.generation)


@routes.post("/internal/v1/workers", dependencies=[requires(Scope.READ_ROUTES)])
async def list_trusted_workers(
    body: KnownWorkers, workers: Annotated[WorkerAllowlist, provided(WorkerAllowlist)]
) -> TrustedWorkersResponse:
    """List the instances whose workers may receive calls, by cluster.

    Each cluster's list has a revision. If the request gives a cluster's current revision, the response omits that
    cluster's instance ids.
    """
    return TrustedWorkersResponse(clusters=await workers.trusted(body))


include(routes, account_routes, prefix="/v1")
include(routes, account_routes, prefix="/v1/si")
