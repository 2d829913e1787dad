"""Stores clusters and their GPU ledgers, which record who is using or has reserved each cluster's GPUs."""

from collections.abc import Callable, Collection, Set
from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_contracts.agents import MaintenanceMode, VolumeOffer
from fnplane_contracts.clusters import ClusterConsent
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.errors import NotFound, Unauthenticated
from fnplane_contracts.workloads import Gpu, Isolation
from fnplane_core.store import CachedProjection, Keyspace, Record
from fnplane_icms.inventory.ledger import Claim, Ledger
from fnplane_icms.inventory.ledger_table import LedgerTable

_PARTITION = 0  # Placement reads every cluster, and there are few, so they share one partition.
_MAX_SINGLE_READS = 8  # Up to this many rows are faster to read one by one than by listing the whole table.
_KEY_REPLACED = "Its key was replaced, and no agent has used the new one yet."


def includes_account(accounts: list[str], account: str) -> bool:
    """Return whether the list contains the account or the wildcard `*`."""
    return account in accounts or "*" in accounts


class Cluster(Record):
    """A registered cluster: its owner's settings, its keys, and what its agent last reported."""

    table_name = "cluster"
    partition_key = ("shelf",)
    clustering_key = ("id",)

    shelf: int = _PARTITION
    id: UUID
    account: str
    name: str
    group_id: UUID
    group_name: str
    description: str | None = None
    authorized_accounts: list[str] = Field(default_factory=list)
    """The accounts that the owner offers the cluster to, or `*` for all."""
    approved_accounts: list[str] = Field(default_factory=list)
    """The accounts that may use the cluster without accepting its owner's offer, because an admin approved them.

    `*` stands for all accounts.
    """
    consents: dict[str, bool] = Field(default_factory=dict)
    """Each account's response to the owner's offer to share this cluster.

    The value is True if the account has accepted the offer, and False if it has withdrawn from the cluster.
    """
    provider: str
    region: str
    attributes: list[str] = Field(default_factory=list)
    custom_attributes: list[str] = Field(default_factory=list)
    jwks: str
    issuer: str
    key_generation: int = 0
    """How many times the cluster's authentication keys have been revoked.

    An access token or an instance that dates from a lower count is no longer trusted. The count does not increase when
    the agent rotates its own keys.
    """
    awaits_agent: bool = False
    """Whether the cluster's keys were revoked, and no agent has called with the new keys yet."""
    agent_version: str
    runtimes: list[RuntimeKind] = Field(default_factory=list)
    gpus: list[Gpu] = Field(default_factory=list)
    seen_at: datetime | None = None
    """The time of the last stored heartbeat. None until the agent first reports the cluster's capacity."""
    clock_steps: float = 0
    """The net seconds by which the control plane's wall clock has jumped, for example by being corrected.

    Only the jumps between the cluster's first and latest heartbeats are counted.
    """
    lost: bool = False
    capabilities: list[str] = Field(default_factory=list)
    source: str | None = None
    willingness: MaintenanceMode = MaintenanceMode.READY
    """Whether the cluster accepts instances, is cordoned, or is being drained, as its agent reports."""
    trouble: str | None = None
    """The error that keeps the agent from starting instances, if any."""
    offered_attributes: list[str] = Field(default_factory=list)
    volumes: list[VolumeOffer] = Field(default_factory=list)
    k8s_version: str | None = None
    bundle_python: str | None = None
    """The agent's Python version. None if the agent is too old to run bundles."""
    sets_secret_variables: bool = False
    firewall_trouble: str | None = None
    """The agent's error, if any, with the firewall rules that isolate this cluster's containers.

    While there is such an error, the agent runs containers only for the account that owns the cluster.
    """

    def is_offered_to(self, account: str) -> bool:
        return account == self.account or includes_account(self.authorized_accounts, account)

    def consent_of(self, account: str) -> ClusterConsent:
        if account in self.consents:
            return ClusterConsent.ACCEPTED if self.consents[account] else ClusterConsent.WITHDRAWN
        return ClusterConsent.APPROVED if includes_account(self.approved_accounts, account) else ClusterConsent.PENDING

    def is_open_to(self, account: str) -> bool:
        """Return whether the account may use the cluster.

        The cluster's owner always may. Another account may only if the owner has offered to share the cluster with it.
        In addition, the account must have accepted, or an admin must have approved the sharing. An account that has
        since opted out may not use the cluster, even with an admin's approval.
        """
        return account == self.account or (
            self.is_offered_to(account)
            and self.consent_of(account) in (ClusterConsent.APPROVED, ClusterConsent.ACCEPTED)
        )

    def admits(self, account: str, runtimes: Set[RuntimeKind] = frozenset(RuntimeKind)) -> bool:
        """Return whether the account may use the cluster for an instance that needs one of `runtimes`.

        The cluster's owner always may. Another account may only if the cluster is shared with it. Even then, it may not
        run an instance on Docker while the agent's firewall, which isolates containers, has an error.
        """
        only_docker = runtimes & set(self.runtimes) == {RuntimeKind.DOCKER}
        return account == self.account or (self.is_open_to(account) and not (self.firewall_trouble and only_docker))

    def is_refused_by(self, account: str) -> bool:
        """Return whether `account` has withdrawn from this shared cluster, that is, has chosen not to use it."""
        return self.consents.get(account) is False

    def trusts(self, claim: Claim) -> bool:
        """Return whether an instance on this cluster may receive calls.

        `claim` is the record that was made when the instance was placed on the cluster. Return False if the cluster's
        keys have been revoked since then, or if the instance's account has withdrawn from the cluster.
        """
        return claim.key_generation >= self.key_generation and not self.is_refused_by(claim.account)

    def gpu(self, name: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.name.lower() == name.lower()), None)

    def volumes_for(self, account: str) -> list[str]:
        return [volume.name for volume in self.volumes if volume.is_open_to(account)]

    @property
    def effective_attributes(self) -> set[str]:
        """The cluster's attributes: labels that a deployment can require of the cluster that runs it.

        An attribute that promises isolation is included only if the agent reports it. Registering the cluster with that
        attribute is not enough, because only the agent can enforce isolation.
        """
        return ({*self.attributes, *self.custom_attributes} - set(Isolation)) | set(self.offered_attributes)

    @property
    def is_connected(self) -> bool:
        return self.seen_at is not None and not self.lost

    @property
    def error(self) -> str | None:
        """The error that keeps the cluster from starting instances, or None.

        Missing heartbeats from the cluster's agent are not reported here.
        """
        return _KEY_REPLACED if self.awaits_agent else self.trouble

    @property
    def is_unhealthy(self) -> bool:
        return self.lost or bool(self.error)

    @property
    def status(self) -> str:
        return "NOT_READY" if self.seen_at is None else "UNHEALTHY" if self.is_unhealthy else self.willingness

    @property
    def takes_instances(self) -> bool:
        return self.status == MaintenanceMode.READY


class ClusterName(Record):
    """Reserves a cluster's name within an account, so that no two clusters have the same name.

    This record is written before the cluster's own. If a crash comes between the two writes, the name is not lost: the
    next registration with that name takes the record over.
    """

    table_name = "cluster_name"
    partition_key = ("account", "name")

    account: str
    name: str
    cluster_id: UUID


class InsufficientCapacity(Exception):
    """Raised when a cluster does not have enough free GPUs for a new instance."""


class ClusterStore:
    """The tables of clusters, their names and their GPU ledgers."""

    def __init__(self, keyspace: Keyspace) -> None:
        self._clusters = keyspace.table(Cluster)
        self._names = keyspace.table(ClusterName)
        self._ledgers = LedgerTable(keyspace.table(Ledger))
        self._all_clusters = CachedProjection(self._clusters, lambda cluster: cluster)
        self._all_ledgers = CachedProjection(keyspace.table(Ledger), lambda ledger: ledger)

    async def get(self, id: UUID) -> Cluster | None:
        return await self._clusters.get(_PARTITION, id)

    async def all(self) -> list[Cluster]:
        return await self._all_clusters.list([(_PARTITION,)])

    async def get_many(self, ids: Set[UUID]) -> dict[UUID, Cluster]:
        clusters = [await self.get(id) for id in ids] if len(ids) <= _MAX_SINGLE_READS else await self.all()
        return {cluster.id: cluster for cluster in clusters if cluster and cluster.id in ids}

    async def add(self, cluster: Cluster) -> Cluster | None:
        """Store a new cluster. Return None if the account already has a cluster with that name."""
        wanted = ClusterName(account=cluster.account, name=cluster.name, cluster_id=cluster.id)
        name = await self._names.update((cluster.account, cluster.name), lambda claimed: claimed or wanted)
        return await self._clusters.insert(cluster.changed(id=name.cluster_id))

    async def change(self, id: UUID, **fields: object) -> Cluster:
        return await self.update(id, lambda cluster: cluster.changed(**fields))

    async def update(self, id: UUID, change: Callable[[Cluster], Cluster]) -> Cluster:
        def if_present(cluster: Cluster | None) -> Cluster:
            if cluster is None:
                raise NotFound(f"There is no cluster {id}.")
            return change(cluster)

        return await self._clusters.update((_PARTITION, id), if_present)

    async def update_as_agent(self, verified: Cluster, change: Callable[[Cluster], Cluster]) -> Cluster:
        """Apply a change that the cluster's agent asked for, and return the updated cluster.

        `verified` is the cluster record against which the agent's token was checked. Raise `Unauthenticated` if the
        cluster's keys have been revoked since then.
        """

        def if_unrevoked(cluster: Cluster) -> Cluster:
            if cluster.key_generation != verified.key_generation:
                raise Unauthenticated("The cluster's keys have just been replaced.")
            return change(cluster)

        return await self.update(verified.id, if_unrevoked)

    async def replace(self, cluster: Cluster) -> Cluster | None:
        """Write the cluster. Return None if its record has changed since it was read."""
        return await self._clusters.replace(cluster)

    async def remove(self, cluster: Cluster) -> None:
        # Delete the name first. A leftover name would give the next cluster this id, and so make this cluster's
        # assertions valid again.
        await self._names.discard(cluster.account, cluster.name)
        await self._clusters.discard(_PARTITION, cluster.id)
        await self._ledgers.discard(cluster.id)

    async def ledger(self, cluster_id: UUID) -> Ledger:
        return await self._ledgers.get(cluster_id)

    async def ledgers(self, clusters: list[Cluster]) -> dict[UUID, Ledger]:
        if len(clusters) <= _MAX_SINGLE_READS:
            return {cluster.id: await self.ledger(cluster.id) for cluster in clusters}
        stored = {ledger.cluster_id: ledger for ledger in await self._all_ledgers.list([()])}
        return {cluster.id: stored.get(cluster.id) or Ledger(cluster_id=cluster.id) for cluster in clusters}

    async def assignments_changed(self, cluster_id: UUID, instance_ids: Collection[str]) -> None:
        """Record that some of a cluster's instances have changed, so that its agent fetches their assignments again.

        This increases the list's serial number. It does so only for a cluster with many instances, because only such a
        cluster's agent caches the list. Call this method after changing an instance's state or specification. It is not
        needed after allocating or freeing GPUs, because those writes increase the number themselves.
        """
        if (await self.ledger(cluster_id)).is_long:
            await self.change_ledger(cluster_id, lambda ledger: ledger.with_next_serial(ledger.claims, instance_ids))

    async def change_ledger(self, cluster_id: UUID, change: Callable[[Ledger], Ledger]) -> Ledger:
        return await self._ledgers.change(cluster_id, change)

    async def drop_reservations(self, cluster_id: UUID, account: str) -> None:
        def drop(ledger: Ledger) -> Ledger:
            return ledger.changed(
                reservations=[reservation for reservation in ledger.reservations if reservation.account != account]
            )

        if any(reservation.account == account for reservation in (await self.ledger(cluster_id)).reservations):
            await self.change_ledger(cluster_id, drop)

    async def claim(self, cluster_id: UUID, instance_id: str, claim: Claim, gpu: Gpu, held: int = 0) -> None:
        """Claim GPUs for an instance, or raise `InsufficientCapacity`. The call is idempotent."""

        def add(ledger: Ledger) -> Ledger:
            if (
                instance_id not in ledger.claims
                and ledger.free(gpu, claim.account, claim.made_at, held) < claim.gpu_count
            ):
                raise InsufficientCapacity
            # Keep the earlier claim's key generation. A worker may have logged in under that claim, so a repeat must
            # not undo a revocation.
            stored_claim = claim.changed(key_generation=ledger.claims.get(instance_id, claim).key_generation)
            repeated = [instance_id] if instance_id in ledger.claims else []
            return ledger.with_next_serial(ledger.claims | {instance_id: stored_claim}, repeated)

        await self.change_ledger(cluster_id, add)

    async def release(
        self, cluster_id: UUID, instance_id: str, claim: Claim, successor: dict[str, Claim] | None = None
    ) -> None:
        """Free the GPUs that are allocated to an instance on a cluster.

        `claim` is the record of that allocation, as the caller read it. Nothing is freed if the stored record has
        changed since. `successor` is a claim, by instance id, that takes its place.
        """

        def drop(ledger: Ledger) -> Ledger:
            if ledger.claims.get(instance_id) != claim:
                return ledger
            claims = {id: other for id, other in ledger.claims.items() if id != instance_id}
            return ledger.with_next_serial((successor or {}) | claims)

        await self.change_ledger(cluster_id, drop)
