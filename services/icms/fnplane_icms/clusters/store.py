"""Clusters, and the ledger of GPUs claimed on each."""

from datetime import datetime, timedelta
from uuid import UUID

from sqlmodel import Field

from fnplane_core.errors import NotFound
from fnplane_core.store import Keyspace, Record
from fnplane_core.wire import Document
from fnplane_core.workloads import Gpu, RuntimeKind

SILENCE = timedelta(seconds=120)
_SHELF = 0  # Placement reads every cluster, and they are few, so they share one partition.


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

    def is_open_to(self, account: str) -> bool:
        return account == self.account or not {account, "*"}.isdisjoint(self.authorized_accounts)

    def is_connected(self, now: datetime) -> bool:
        return self.seen_at is not None and now - self.seen_at < SILENCE


class ClusterName(Record):
    """Claims a name before its cluster is stored. After a crash in between, the next to want the name takes over."""

    partition_key = ("account", "name")

    account: str
    name: str
    cluster_id: UUID


class Claim(Document):
    """The GPUs of one instance, and the way to its record."""

    version_id: UUID
    workload_id: UUID
    slot: int
    generation: int
    gpu: str
    gpu_count: int
    instance_type: str
    made_at: datetime


class Ledger(Record):
    """One row, so that racing controllers cannot both take the last GPU. It is also a cluster's list of instances."""

    partition_key = ("cluster_id",)

    cluster_id: UUID
    serial: int = 0
    claims: dict[str, Claim] = Field(default_factory=dict)
    """By instance id. A claim is made before its instance's record and released after the instance is gone."""

    def used(self, gpu: str) -> int:
        return sum(claim.gpu_count for claim in self.claims.values() if claim.gpu == gpu)


class NoRoom(Exception):
    pass


class ClusterStore:
    def __init__(self, keyspace: Keyspace) -> None:
        self._clusters = keyspace.table(Cluster)
        self._names = keyspace.table(ClusterName)
        self._ledgers = keyspace.table(Ledger)

    async def get(self, id: UUID) -> Cluster | None:
        return await self._clusters.get(_SHELF, id)

    async def all(self) -> list[Cluster]:
        return await self._clusters.list(_SHELF)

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

    async def remove(self, cluster: Cluster) -> None:
        await self._clusters.discard(_SHELF, cluster.id)
        await self._names.discard(cluster.account, cluster.name)
        await self._ledgers.discard(cluster.id)

    async def ledger(self, cluster_id: UUID) -> Ledger:
        return await self._ledgers.get(cluster_id) or Ledger(cluster_id=cluster_id)

    async def claim(self, cluster_id: UUID, instance_id: str, claim: Claim, *, capacity: int) -> Ledger:
        """Safe to repeat. Raises `NoRoom`."""

        def add(ledger: Ledger | None) -> Ledger:
            ledger = ledger or Ledger(cluster_id=cluster_id)
            if instance_id not in ledger.claims and ledger.used(claim.gpu) + claim.gpu_count > capacity:
                raise NoRoom
            return ledger.changed(claims=ledger.claims | {instance_id: claim}, serial=ledger.serial + 1)

        return await self._ledgers.update((cluster_id,), add)

    async def release(self, cluster_id: UUID, instance_id: str, claim: Claim) -> None:
        """Release that very claim, and not one made again since it was read."""

        def drop(ledger: Ledger | None) -> Ledger:
            ledger = ledger or Ledger(cluster_id=cluster_id)
            if ledger.claims.get(instance_id) != claim:
                return ledger
            claims = {id: other for id, other in ledger.claims.items() if id != instance_id}
            return ledger.changed(claims=claims, serial=ledger.serial + 1)

        await self._ledgers.update((cluster_id,), drop)
