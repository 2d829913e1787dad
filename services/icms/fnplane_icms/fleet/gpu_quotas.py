"""Enforces the limit on how many GPUs an account may hold at once.

The clusters' ledgers say what an account holds. Placements in progress also register in the account's single `Quota`
row, so if two race for the last GPU on different clusters, the later one sees the earlier one.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from uuid import uuid4

from fnplane_contracts.clusters import GpuLimit
from fnplane_core.store import Keyspace, Record
from fnplane_core.store.quota import Quota, QuotaUse
from fnplane_icms.inventory.ledger import NO_GPU, Claim
from fnplane_icms.inventory.store import ClusterStore


class GpuQuota(Record):
    """This service's copy of an account's `maxGpusAllowed`."""

    table_name = "gpu_allowance"
    partition_key = ("account",)

    account: str
    serial: int
    gpus: int | None = None


class ReleasedAccount(Record):
    """Records the latest deleted generation of an account id that has been removed from the clusters."""

    table_name = "released_account"
    partition_key = ("account",)

    account: str
    generation: int


class GpuQuotaExceeded(Exception):
    """Raised when a claim would take an account over its GPU limit."""


class GpuQuotas:
    """Stores accounts' GPU limits and checks claims against them. It also records which accounts are released."""

    def __init__(self, keyspace: Keyspace, clusters: ClusterStore) -> None:
        self._limits = keyspace.table(GpuQuota)
        self._released = keyspace.table(ReleasedAccount)
        self._placing = Quota(keyspace, "gpus")
        self._clusters = clusters

    async def set(self, account: str, limit: GpuLimit) -> None:
        """Store the account's GPU limit, unless a limit with the same or a newer serial is already stored."""
        record = GpuQuota(account=account, serial=limit.serial, gpus=limit.gpus)
        await self._limits.update(
            (account,), lambda stored: stored if stored and stored.serial >= record.serial else record
        )

    async def is_released(self, account: str, generation: int) -> bool:
        """Return whether this generation of a deleted account has already been removed from the clusters."""
        released = await self._released.get(account)
        return released is not None and released.generation >= generation

    async def mark_released(self, account: str, generation: int) -> None:
        record = ReleasedAccount(account=account, generation=generation)
        await self._released.update(
            (account,), lambda stored: stored if stored and stored.generation >= generation else record
        )

    @asynccontextmanager
    async def admitting(self, instance_id: str, claim: Claim) -> AsyncIterator[None]:
        """Check the account's GPU limit for a claim, which the caller must make inside the `with` block.

        Raise `GpuQuotaExceeded` if the claim would exceed the limit.
        """
        quota = None if claim.gpu == NO_GPU else await self._limits.get(claim.account)
        if quota is None or quota.gpus is None:
            yield
            return
        # Check first, so that an instance that must wait causes no write.
        await self._require_room(instance_id, claim, quota.gpus, {})
        # Two controllers may be placing the same instance, so each uses its own entry and removes only that.
        entry, use = f"{instance_id}/{uuid4()}", QuotaUse(amount=claim.gpu_count, since=claim.made_at)
        async with self._placing.tracking_creation(claim.account, entry, use) as placing:
            in_flight = {other.partition("/")[0]: other_use.amount for other, other_use in placing.items()}
            await self._require_room(instance_id, claim, quota.gpus, in_flight)
            yield

    async def _require_room(self, instance_id: str, claim: Claim, limit: int, in_flight: Mapping[str, int]) -> None:
        holders = {**in_flight, **await self._gpus_held(claim)}
        held = sum(count for id, count in holders.items() if id != instance_id)
        if held + claim.gpu_count > limit:
            raise GpuQuotaExceeded(
                f"An instance needs {claim.gpu_count} {claim.gpu}; account {claim.account} holds {held} of the "
                f"{limit} GPUs that its quota allows (maxGpusAllowed)."
            )

    async def _gpus_held(self, claim: Claim) -> dict[str, int]:
        """Return the GPUs that the claim's account holds, by instance id.

        The same workload's instances on a lost cluster, or with a revoked claim, are left out. No agent may ever report
        their end, so they must not block their own replacements.
        """
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers(clusters)
        return {
            id: other.gpu_count
            for cluster in clusters
            for id, other in ledgers[cluster.id].claims.items()
            if other.account == claim.account
            and other.gpu != NO_GPU
            and not ((cluster.lost or not cluster.trusts(other)) and other.workload_id == claim.workload_id)
        }
