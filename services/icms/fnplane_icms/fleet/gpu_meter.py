"""Measures how long each instance holds its GPUs.

When GPUs are allocated to an instance, the record of that allocation (the claim) stores the start time. The usage of a
running instance is computed from its claim. A separate usage record is written only once, when the instance ends.
"""

from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from fnplane_contracts.launches import FunctionLaunch, TaskLaunch
from fnplane_contracts.usage import USAGE_RETENTION, UsageLine, UsagePeriod, UsageTotals, start_of_hour
from fnplane_core.clock import Clock, as_stored
from fnplane_core.pacing import paced
from fnplane_icms.fleet.gpu_holds import GpuHold, months
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.inventory.heartbeats import HeartbeatTracker
from fnplane_icms.inventory.ledger import NO_GPU, Claim
from fnplane_icms.inventory.store import Cluster, ClusterStore


class _Holder(NamedTuple):
    account: str
    function_id: UUID
    is_task: bool


class GpuMeter:
    """Stores the GPU time of each instance that ends, and reports the GPU time of ended and running instances.

    On a lost cluster, an instance's time is counted only up to the cluster's last heartbeat.
    """

    def __init__(self, fleet: FleetStore, clusters: ClusterStore, heartbeats: HeartbeatTracker, clock: Clock) -> None:
        self._fleet = fleet
        self._clusters = clusters
        self._heartbeats = heartbeats
        self._clock = clock
        self._holders: dict[UUID, _Holder] = {}
        """Caches whom to charge for the GPU time of each workload (a group of identical instances), by workload id.

        An entry has the account, the function, and whether the workload is a task. Usage records need all three, but
        the record of an instance's GPU allocation does not have them all. Each usage query evicts the workloads that no
        longer hold any GPUs.
        """

    async def record_end(self, cluster: Cluster, instance_id: str, claim: Claim) -> None:
        """Store the GPU time of an instance that has ended.

        `claim` is the record that allocates GPUs to the instance, and is the only place that holds the start time. Call
        this method before deleting that record. Only the first call for an instance has an effect.
        """
        if hold := await self._hold_until_now(cluster, instance_id, claim):
            for month in months(max(hold.began_at, hold.ended_at - USAGE_RETENTION), hold.ended_at):
                await self._fleet.holds.insert(hold.changed(month=month, keep_until=hold.ended_at + USAGE_RETENTION))

    async def lines(self, account: str, period: UsagePeriod) -> list[UsageLine]:
        """Return the account's GPU time in the period, for both ended and running instances."""
        # Read the open claims before the stored holds, so that an instance that ends in between is not missed.
        holds = await self._open_holds(account)
        for month in months(start_of_hour(period.first), start_of_hour(period.end) - datetime.resolution):
            holds |= {hold.instance_id: hold for hold in await self._fleet.holds.list(account, month)}
        totals = UsageTotals()
        async for hold in paced(holds.values()):
            if period.is_in_lifetime(hold.began_at):
                totals.add(hold.lines(period))
        return list(totals.values())

    async def _open_holds(self, account: str) -> dict[str, GpuHold]:
        holds, workloads = {}, set()
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers(clusters)
        for cluster in clusters:
            for id, claim in ledgers[cluster.id].claims.items():
                workloads.add(claim.workload_id)
                # A claim from the previous release names no account.
                if claim.account in (account, "") and (hold := await self._hold_until_now(cluster, id, claim)):
                    self._holders[claim.workload_id] = _Holder(hold.account, hold.function_id, hold.is_task)
                    if hold.account == account:
                        holds[id] = hold
        self._holders = {id: holder for id, holder in self._holders.items() if id in workloads}
        return holds

    async def _hold_until_now(self, cluster: Cluster, instance_id: str, claim: Claim) -> GpuHold | None:
        if claim.gpu == NO_GPU or not (holder := self._holders.get(claim.workload_id) or await self._holder(claim)):
            return None
        if cluster.lost and cluster.seen_at:  # Nothing shows that instances ran after the last heartbeat.
            ended_at, steps = cluster.seen_at, cluster.clock_steps
        else:
            ended_at, steps = self._clock(), self._heartbeats.clock_steps(cluster)
        # Shift the start by the clock steps since the claim was made, so that the duration stays correct.
        began_at = as_stored(claim.made_at + timedelta(seconds=steps - claim.clock_steps))
        return GpuHold(
            account=holder.account,
            month=0,
            instance_id=instance_id,
            function_id=holder.function_id,
            version_id=claim.version_id,
            is_task=holder.is_task,
            gpus=claim.gpu_count,
            began_at=min(began_at, ended_at),
            ended_at=ended_at,
        )

    async def _holder(self, claim: Claim) -> _Holder | None:
        spec = await self._fleet.spec_of(claim.version_id, claim.workload_id)
        match spec and spec.launch:
            case FunctionLaunch(account=account, function_id=function_id):
                return _Holder(account, function_id, is_task=False)
            case TaskLaunch(account=account, id=task_id):
                return _Holder(account, task_id, is_task=True)
        return None
