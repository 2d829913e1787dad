"""The GPUs that an account may hold at once.

What it holds is what the clusters' ledgers say. Placements under way join the account's one row of `Quota`, so that of
two that race for the last GPU on different clusters, the later sees the earlier.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from uuid import uuid4

from fnplane_core.clients.icms import GpuLimit
from fnplane_core.quota import Quota, Use
from fnplane_core.store import Keyspace, Record
from fnplane_icms.clusters.ledger import Claim
from fnplane_icms.clusters.store import ClusterStore

_NO_GPU = "CPU"


class GpuAllowance(Record):
    """A copy of the account's `maxGpusAllowed`."""

    partition_key = ("account",)

    account: str
    serial: int
    gpus: int | None = None


class ReleasedAccount(Record):
    """The latest deleted account with this id that has been removed from the clusters."""

    partition_key = ("account",)

    account: str
    generation: int


class OverQuota(Exception):
    pass


class Allowances:
    def __init__(self, keyspace: Keyspace, clusters: ClusterStore) -> None:
        self._allowances = keyspace.table(GpuAllowance)
        self._released = keyspace.table(ReleasedAccount)
        self._placing = Quota(keyspace, "gpus")
        self._clusters = clusters

    async def set(self, account: str, limit: GpuLimit) -> None:
        given = GpuAllowance(account=account, serial=limit.serial, gpus=limit.gpus)
        await self._allowances.update((account,), lambda it: it if it and it.serial >= given.serial else given)

    async def is_released(self, account: str, generation: int) -> bool:
        released = await self._released.get(account)
        return released is not None and released.generation >= generation

    async def mark_released(self, account: str, generation: int) -> None:
        given = ReleasedAccount(account=account, generation=generation)
        await self._released.update((account,), lambda it: it if it and it.generation >= generation else given)

    @asynccontextmanager
    async def admitting(self, instance_id: str, claim: Claim) -> AsyncIterator[None]:
        """Make the claim on its cluster within the block. Raises `OverQuota`."""
        allowance = None if claim.gpu == _NO_GPU else await self._allowances.get(claim.account)
        if allowance is None or allowance.gpus is None:
            yield
            return
        await self._require_room(instance_id, claim, allowance.gpus, {})  # An instance that must wait writes nothing.
        # Two controllers may be placing the same instance, and each leaves only its own entry.
        entry, use = f"{instance_id}/{uuid4()}", Use(amount=claim.gpu_count, since=claim.made_at)
        async with self._placing.joining(claim.account, entry, use) as placing:
            coming = {other.partition("/")[0]: it.amount for other, it in placing.items()}
            await self._require_room(instance_id, claim, allowance.gpus, coming)
            yield

    async def _require_room(self, instance_id: str, claim: Claim, limit: int, coming: Mapping[str, int]) -> None:
        holders = {**coming, **await self._held_beside(claim)}
        held = sum(count for id, count in holders.items() if id != instance_id)
        if held + claim.gpu_count > limit:
            raise OverQuota(
                f"An instance needs {claim.gpu_count} {claim.gpu}; account {claim.account} holds {held} of the "
                f"{limit} GPUs that its quota allows (maxGpusAllowed)."
            )

    async def _held_beside(self, claim: Claim) -> dict[str, int]:
        """By instance. Those that no agent may ever report do not count against their own replacements."""
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers(clusters)
        return {
            id: other.gpu_count
            for cluster in clusters
            for id, other in ledgers[cluster.id].claims.items()
            if other.account == claim.account
            and other.gpu != _NO_GPU
            and not ((cluster.lost or not cluster.trusts(other)) and other.workload_id == claim.workload_id)
        }
