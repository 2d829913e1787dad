"""Clusters, and the writes to their ledgers."""

from collections.abc import Callable, Set
from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_core.clients.agent_link import VolumeOffer, Willingness
from fnplane_core.errors import NotFound
from fnplane_core.store import Digest, Keyspace, Record
from fnplane_core.workloads import Gpu, Isolation, RuntimeKind
from fnplane_icms.clusters.ledger import Claim, Ledger

_SHELF = 0  # Placement reads every cluster, and they are few, so they share one partition.
_FEW = 8  # Up to so many rows are quicker read one by one than with all the others.


class Cluster(Record):
    partition_key = ("shelf",)
    clustering_key = ("id",)

    shelf: int = _SHELF
    id: UUID
    account: str
    name: str
    group_id: UUID
    group_name: str
    description: str | None = None
    authorized_accounts: list[str] = Field(default_factory=list)
    provider: str
    region: str
    attributes: list[str] = Field(default_factory=list)
    custom_attributes: list[str] = Field(default_factory=list)
    jwks: str
    issuer: str
    agent_version: str
    runtimes: list[RuntimeKind] = Field(default_factory=list)
    gpus: list[Gpu] = Field(default_factory=list)
    seen_at: datetime | None = None
    """None until its agent's first offer."""
    lost: bool = False
    capabilities: list[str] = Field(default_factory=list)
    source: str | None = None
    willingness: Willingness = Willingness.READY
    trouble: str | None = None
    offered_attributes: list[str] = Field(default_factory=list)
    volumes: list[VolumeOffer] = Field(default_factory=list)
    k8s_version: str | None = None

    def is_open_to(self, account: str) -> bool:
        return account == self.account or not {account, "*"}.isdisjoint(self.authorized_accounts)

    def gpu(self, name: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.name.lower() == name.lower()), None)

    def volumes_for(self, account: str) -> list[str]:
        return [volume.name for volume in self.volumes if volume.is_open_to(account)]

    @property
    def effective_attributes(self) -> set[str]:
        """Isolation is a promise that only the agent can make."""
        return ({*self.attributes, *self.custom_attributes} - set(Isolation)) | set(self.offered_attributes)

    @property
    def is_connected(self) -> bool:
        return self.seen_at is not None and not self.lost

    @property
    def is_unhealthy(self) -> bool:
        return self.lost or bool(self.trouble)

    @property
    def status(self) -> str:
        return "NOT_READY" if self.seen_at is None else "UNHEALTHY" if self.is_unhealthy else self.willingness

    @property
    def takes_instances(self) -> bool:
        return self.status == Willingness.READY


class ClusterName(Record):
    """Claims a name before its cluster is stored. After a crash in between, the next to want the name takes over."""

    partition_key = ("account", "name")

    account: str
    name: str
    cluster_id: UUID


class NoRoom(Exception):
    pass


class ClusterStore:
    def __init__(self, keyspace: Keyspace) -> None:
        self._clusters = keyspace.table(Cluster)
        self._names = keyspace.table(ClusterName)
        self._ledgers = keyspace.table(Ledger)
        self._all_clusters = Digest(self._clusters, lambda cluster: cluster)
        self._all_ledgers = Digest(self._ledgers, lambda ledger: ledger)

    async def get(self, id: UUID) -> Cluster | None:
        return await self._clusters.get(_SHELF, id)

    async def all(self) -> list[Cluster]:
        return await self._all_clusters.list([(_SHELF,)])

    async def some(self, ids: Set[UUID]) -> dict[UUID, Cluster]:
        found = [await self.get(id) for id in ids] if len(ids) <= _FEW else await self.all()
        return {cluster.id: cluster for cluster in found if cluster and cluster.id in ids}

    async def add(self, cluster: Cluster) -> Cluster | None:
        """None if the account has a cluster of that name."""
        wanted = ClusterName(account=cluster.account, name=cluster.name, cluster_id=cluster.id)
        name = await self._names.update((cluster.account, cluster.name), lambda claimed: claimed or wanted)
        return await self._clusters.insert(cluster.changed(id=name.cluster_id))

    async def change(self, id: UUID, **fields: object) -> Cluster:
        def change(cluster: Cluster | None) -> Cluster:
            if cluster is None:
                raise NotFound(f"There is no cluster {id}.")
            return cluster.changed(**fields)

        return await self._clusters.update((_SHELF, id), change)

    async def replace(self, cluster: Cluster) -> Cluster | None:
        """None if it has changed since it was read."""
        return await self._clusters.replace(cluster)

    async def remove(self, cluster: Cluster) -> None:
        await self._clusters.discard(_SHELF, cluster.id)
        await self._names.discard(cluster.account, cluster.name)
        await self._ledgers.discard(cluster.id)

    async def ledger(self, cluster_id: UUID) -> Ledger:
        return await self._ledgers.get(cluster_id) or Ledger(cluster_id=cluster_id)

    async def ledgers(self, clusters: list[Cluster]) -> dict[UUID, Ledger]:
        if len(clusters) <= _FEW:
            return {cluster.id: await self.ledger(cluster.id) for cluster in clusters}
        stored = {ledger.cluster_id: ledger for ledger in await self._all_ledgers.list([()])}
        return {cluster.id: stored.get(cluster.id) or Ledger(cluster_id=cluster.id) for cluster in clusters}

    async def assignments_changed(self, cluster_id: UUID) -> None:
        """Call after changing what an agent is to do with an instance, which its claim does not show."""
        if (await self.ledger(cluster_id)).is_long:
            await self.change_ledger(cluster_id, lambda ledger: ledger.changed(serial=ledger.serial + 1))

    async def change_ledger(self, cluster_id: UUID, change: Callable[[Ledger], Ledger]) -> Ledger:
        return await self._ledgers.update((cluster_id,), lambda ledger: change(ledger or Ledger(cluster_id=cluster_id)))

    async def claim(self, cluster_id: UUID, instance_id: str, claim: Claim, gpu: Gpu, held: int = 0) -> None:
        """Safe to repeat. Raises `NoRoom`."""

        def add(ledger: Ledger) -> Ledger:
            if (
                instance_id not in ledger.claims
                and ledger.free(gpu, claim.account, claim.made_at, held) < claim.gpu_count
            ):
                raise NoRoom
            return ledger.changed(claims=ledger.claims | {instance_id: claim}, serial=ledger.serial + 1)

        await self.change_ledger(cluster_id, add)

    async def release(self, cluster_id: UUID, instance_id: str, claim: Claim) -> None:
        """Release that very claim, and not one made again since it was read."""

        def drop(ledger: Ledger) -> Ledger:
            if ledger.claims.get(instance_id) != claim:
                return ledger
            claims = {id: other for id, other in ledger.claims.items() if id != instance_id}
            return ledger.changed(claims=claims, serial=ledger.serial + 1)

        await self.change_ledger(cluster_id, drop)
