"""Registering clusters and describing them."""

from uuid import UUID, uuid4, uuid5

from fnplane_core.clients.icms import ClusterView, Registration
from fnplane_core.clock import Clock
from fnplane_core.errors import Conflict, Invalid, NotFound
from fnplane_core.identity.tokens import parse_key_set
from fnplane_icms.clusters.store import Cluster, ClusterStore

_GROUPS = UUID("5f1d3a52-6c0b-4a57-9d53-0c6a3f1f7e21")


class Clusters:
    def __init__(self, store: ClusterStore, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def register(self, account: str, given: Registration) -> Cluster:
        if given.nca_id != account:
            raise Invalid("ncaId must be the account in the path.")
        # nvcf-cli looks for the words "already exists".
        taken = Invalid(f"clusterName: a cluster named {given.cluster_name} already exists.")
        clusters = await self._store.all()
        if any((other.account, other.name) == (account, given.cluster_name) for other in clusters):
            raise taken
        _require_own_keys(given.jwks, clusters)
        cluster = await self._store.add(
            Cluster(
                id=uuid4(),
                account=account,
                name=given.cluster_name,
                group_id=uuid5(_GROUPS, f"{account}/{given.cluster_group_name}"),
                group_name=given.cluster_group_name,
                description=given.cluster_description,
                authorized_accounts=given.authorized_nca_ids,
                provider=given.cloud_provider,
                region=given.region,
                attributes=given.attributes,
                custom_attributes=given.custom_attributes,
                jwks=given.jwks,
                issuer=given.oidc_issuer,
                agent_version=given.nvca_version,
            )
        )
        if cluster is None:
            raise taken
        return cluster

    async def get(self, account: str | None, id: UUID) -> Cluster:
        """With an account, only its own."""
        cluster = await self._store.get(id)
        if cluster is None or account not in (None, cluster.account):
            raise NotFound(f"There is no cluster {id}.")
        return cluster

    async def replace_keys(self, cluster: Cluster, jwks: str, issuer: str | None) -> None:
        _require_own_keys(jwks, [other for other in await self._store.all() if other.id != cluster.id])
        await self._store.change(cluster.id, jwks=jwks, issuer=issuer or cluster.issuer)

    async def remove(self, cluster: Cluster) -> None:
        if claims := (await self._store.ledger(cluster.id)).claims:
            raise Conflict(f"Cluster {cluster.name} still has {len(claims)} instances.")
        await self._store.remove(cluster)

    async def open_to(self, account: str) -> list[ClusterView]:
        return [await self.view(cluster) for cluster in await self._store.all() if cluster.is_open_to(account)]

    async def view(self, cluster: Cluster) -> ClusterView:
        ledger = await self._store.ledger(cluster.id)
        health = "READY" if cluster.is_connected(self._clock()) else "UNHEALTHY"
        usage = {
            gpu.name: {"capacity": gpu.capacity, "allocated": used, "available": max(0, gpu.capacity - used)}
            for gpu in cluster.gpus
            for used in [ledger.used(gpu.name)]
        }
        return ClusterView(
            cluster_id=cluster.id,
            cluster_name=cluster.name,
            cluster_group_id=cluster.group_id,
            cluster_group_name=cluster.group_name,
            cluster_description=cluster.description,
            nca_id=cluster.account,
            authorized_nca_ids=cluster.authorized_accounts,
            cloud_provider=cluster.provider,
            region=cluster.region,
            nvca_version=cluster.agent_version,
            attributes=cluster.attributes,
            custom_attributes=cluster.custom_attributes,
            status=health if cluster.seen_at else "NOT_READY",
            nvca_last_connected=cluster.seen_at,
            gpus=cluster.gpus,
            gpu_usage=usage,
            runtimes=cluster.runtimes,
        )


def _require_own_keys(jwks: str, others: list[Cluster]) -> None:
    """Two clusters that share a key could each speak for the other."""
    ours = _thumbprints(jwks)
    if any(not ours.isdisjoint(_thumbprints(other.jwks)) for other in others):
        raise Conflict("jwks: these keys belong to another cluster.")


def _thumbprints(jwks: str) -> set[str]:
    return {key.thumbprint() for key in parse_key_set(jwks)}
