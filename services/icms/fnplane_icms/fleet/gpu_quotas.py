"""Enforces the limit on how many GPUs an account may hold at once.

The GPUs that instances hold are recorded in a separate database row for each cluster. Two instances that are placed on
different clusters at the same time write to different rows, so both could take the account's last allowed GPU. To
prevent that, each placement first adds itself to a single `Quota` row for the account. The later placement finds the
earlier one there, and counts its GPUs too.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from uuid import UUID, uuid4

from fnplane_contracts.clusters import GpuLimit
from fnplane_core.store import Keyspace, Record
from fnplane_core.store.quota import Quota, QuotaUse
from fnplane_icms.inventory.ledger import NO_GPU, Claim
from fnplane_icms.inventory.store import ClusterStore


class GpuQuota(Record):
    """The most GPUs that an account may hold at once. It is a copy of `maxGpusAllowed` from the `api` service."""

    table_name = "gpu_allowance"
    partition_key = ("account",)

    account: str
    serial: int
    gpus: int | None = None


class ReleasedAccount(Record):
    """Records that a deleted account's access and reservations have been removed from all clusters.

    An account id can be reused after a deletion. The accounts that have had one id are called its generations, and are
    numbered from 0. `generation` is the latest one that has been removed from the clusters.
    """

    table_name = "released_account"
    partition_key = ("account",)

    account: str
    generation: int


class GpuQuotaExceeded(Exception):
    """Raised when placing an instance would take an account over its GPU limit."""


class GpuQuotas:
    """Stores each account's GPU limit, and checks that placing an instance would not exceed it.

    It also records which deleted accounts have already had their cluster access and GPU reservations removed.
    """

    def __init__(self, keyspace: Keyspace, clusters: ClusterStore) -> None:
        self._limits = keyspace.table(GpuQuota)
        self._released = keyspace.table(ReleasedAccount)
        self._placing = Quota(keyspace, "gpus")
        self._clusters = clusters

    async def set(self, account: str, limit: GpuLimit) -> None:
        """Store the account's GPU limit, unless the stored limit has the same or a higher serial number.

        The serial number orders updates, so a late update cannot overwrite a newer one.
        """
        record = GpuQuota(account=account, serial=limit.serial, gpus=limit.gpus)
        await self._limits.update(
            (account,), lambda stored: stored if stored and stored.serial >= record.serial else record
        )

    async def is_released(self, account: str, generation: int) -> bool:
        """Return whether a deleted account has already been removed from the clusters.

        `generation` distinguishes that account from others that have had the same id.
        """
        released = await self._released.get(account)
        return released is not None and released.generation >= generation

    async def mark_released(self, account: str, generation: int) -> None:
        record = ReleasedAccount(account=account, generation=generation)
        await self._released.update(
            (account,), lambda stored: stored if stored and stored.generation >= generation else record
        )

    @asynccontextmanager
    async def admitting(self, instance_id: str, claim: Claim) -> AsyncIterator[None]:
        """Check that an instance's GPUs fit within its account's limit, or raise `GpuQuotaExceeded`.

        `claim` is the record that allocates the GPUs to the instance. The caller must store it inside the `with` block.
        Until the block ends, concurrent checks for the same account count these GPUs as already held.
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

    async def shortage(self, account: str, gpu: str, count: int) -> str | None:
        """Return why the account's limit leaves no room for a first instance with `count` GPUs, or None if it does."""
        quota = None if gpu == NO_GPU else await self._limits.get(account)
        if quota is None or quota.gpus is None:
            return None
        return _shortage(account, gpu, count, sum((await self._gpus_held(account, None)).values()), quota.gpus)

    async def _require_room(self, instance_id: str, claim: Claim, limit: int, in_flight: Mapping[str, int]) -> None:
        holders = {**in_flight, **await self._gpus_held(claim.account, claim.workload_id)}
        held = sum(count for id, count in holders.items() if id != instance_id)
        if shortage := _shortage(claim.account, claim.gpu, claim.gpu_count, held, limit):
            raise GpuQuotaExceeded(shortage)

    async def _gpus_held(self, account: str, workload_id: UUID | None) -> dict[str, int]:
        """Return how many GPUs each instance of an account holds, by instance id, to check the account's limit.

        `workload_id` is the workload of the new instance that is being placed. The result omits the instances that the
        new one may be replacing: those of the same workload on a cluster that is lost or no longer trusted.
        Their end may never be reported, so counting them could block their replacements forever.
        """
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers(clusters)
        return {
            id: other.gpu_count
            for cluster in clusters
            for id, other in ledgers[cluster.id].claims.items()
            if other.account == account
            and other.gpu != NO_GPU
            and not ((cluster.lost or not cluster.trusts(other)) and other.workload_id == workload_id)
        }


def _shortage(account: str, gpu: str, count: int, held: int, limit: int) -> str | None:
    if held + count <= limit:
        return None
    return (
        f"An instance needs {count} {gpu}; account {account} holds {held} of the {limit} GPUs that its quota allows "
        "(maxGpusAllowed)."
    )
