"""Creates the instances that a workload (a group of identical instances) lacks, and places them on clusters.

Placing an instance takes two writes. The first, called a claim, allocates GPUs on the cluster. The second stores the
instance's record. Each write succeeds only if its row has not changed since it was read. If two `icms` replicas place
the same instance, only one can therefore store the record. The other leaves at most an unused claim, which a periodic
cleanup releases.
"""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from uuid import UUID

from fnplane_contracts.fleet import WorkloadSpec
from fnplane_core.clock import Clock
from fnplane_icms.fleet import model, placement, restarts
from fnplane_icms.fleet.capacity import Capacity
from fnplane_icms.fleet.gpu_quotas import GpuQuotaExceeded, GpuQuotas
from fnplane_icms.fleet.notifier import ChangeNotifier
from fnplane_icms.fleet.placement import Candidate, Unplaced
from fnplane_icms.fleet.store import FleetStore, InstanceRecord, Workload
from fnplane_icms.inventory.heartbeats import HeartbeatTracker
from fnplane_icms.inventory.ledger import Claim
from fnplane_icms.inventory.store import ClusterStore, InsufficientCapacity

IMMEDIATELY = 0.0
RETRY_SECONDS = 1.5
# When more versions than this are waiting, each retries less often. All of them retry at once when this replica sees
# capacity freed.
_MAX_WAITING_AT_FULL_RATE = 20


class Placer:
    """Chooses a cluster for each missing instance, claims its GPUs, and writes its record."""

    def __init__(
        self,
        store: FleetStore,
        clusters: ClusterStore,
        gpu_quotas: GpuQuotas,
        notifier: ChangeNotifier,
        heartbeats: HeartbeatTracker,
        stop: Callable[[WorkloadSpec, InstanceRecord, str], Awaitable[bool]],
        clock: Clock,
    ) -> None:
        self.waiting_for_capacity: set[UUID] = set()
        self._store = store
        self._clusters = clusters
        self._gpu_quotas = gpu_quotas
        self._notifier = notifier
        self._heartbeats = heartbeats
        self._stop = stop
        self._clock = clock

    async def fill(self, workload: Workload, spec: WorkloadSpec, instances: list[InstanceRecord]) -> float | None:
        """Assign to clusters the instances that a workload (a group of identical instances) still lacks.

        Return the seconds to wait before trying again, or None if there is no need to.
        """
        now = self._clock()
        waits: list[float] = []
        capacity = unplaced = None
        for instance in model.next_instances(workload, instances, now):
            if instance.retry_at and model.is_backing_off(instance, now):
                waits.append((instance.retry_at - now).total_seconds() + 0.01)
                continue
            capacity = capacity or await read_capacity(self._clusters, spec.placement.gpu, now)
            candidates = ranked_candidates(workload, spec, instances, instance, capacity)
            if isinstance(candidates, Unplaced):
                candidates = placement.explain_closed_clusters(candidates, spec, capacity.clusters)
            placed = (
                candidates
                if isinstance(candidates, Unplaced)
                else await self._place(spec, instance, candidates, capacity)
            )
            if isinstance(placed, Unplaced):
                unplaced = placed
                self.waiting_for_capacity.add(workload.version_id)
                waits.append(RETRY_SECONDS * max(1, len(self.waiting_for_capacity) / _MAX_WAITING_AT_FULL_RATE))
                break
            if placed is None or placed.cluster_id is None:
                return IMMEDIATELY
            instances, id = [*instances, placed], placed.cluster_id
            capacity = replace(capacity, ledgers={**capacity.ledgers, id: await self._clusters.ledger(id)})
        if unplaced and capacity and await self._make_room(workload, spec, instances, capacity):
            unplaced = None  # Otherwise the version could count as stalled, and refuse the calls that should wait.
        await self._record_unplaced(workload, spec, unplaced)
        return min(waits, default=None)

    async def release(self, cluster_id: UUID, ended: InstanceRecord, claim: Claim) -> None:
        """Free the GPUs of an instance that has ended or, if it was stopped for its replacement, claim them for that.

        One write does both, so that no other function that waits for GPUs can take them in between.
        """
        successor, now = {}, self._clock()
        if ended.hands_over and (workload := await self._store.workload(claim.version_id, claim.workload_id)):
            upcoming = next(model.next_instances(workload, await self._store.instances.list(workload.id), now), None)
            if upcoming and upcoming.slot == ended.slot:
                successor = {upcoming.id: claim.changed(generation=upcoming.generation, made_at=now)}
        await self._clusters.release(cluster_id, ended.id, claim, successor)

    async def _make_room(
        self, workload: Workload, spec: WorkloadSpec, instances: list[InstanceRecord], capacity: Capacity
    ) -> bool:
        """Stop an outdated instance whose replacement needs its GPUs. Return whether such GPUs are being freed."""
        if restarts.awaits_gpus(workload, instances, capacity.now):
            return True
        candidates = placement.find_candidates(spec, capacity.clusters)
        if isinstance(candidates, Unplaced):
            return False
        clusters = {candidate.cluster.id for candidate in candidates if candidate.cluster.takes_instances}
        if (outdated := restarts.to_stop_for_room(workload, instances, clusters)) is None:
            return False
        await self._record_unplaced(workload, spec, None)
        await self._stop(
            spec, outdated.changed(hands_over=True), "a secret has changed, and no GPU is free to replace it first"
        )
        return True

    async def _place(
        self, spec: WorkloadSpec, instance: InstanceRecord, candidates: list[Candidate], capacity: Capacity
    ) -> InstanceRecord | Unplaced | None:
        """Place an instance on the first candidate cluster, and return the instance's stored record.

        Return `Unplaced` if the account's GPU limit prevents the placement. Return None if a concurrent placement took
        the GPUs or stored the instance first.
        """
        candidate, *others = candidates
        cluster, account, version_id = candidate.cluster, spec.launch.account, spec.launch.id
        reserved = capacity.unused_reserved(account, cluster, candidate.gpu) > 0
        claim = Claim(
            version_id=version_id,
            workload_id=instance.workload_id,
            slot=instance.slot,
            generation=instance.generation,
            gpu=candidate.gpu.name,
            gpu_count=candidate.instance_type.gpu_count,
            instance_type=candidate.instance_type.name,
            made_at=self._clock(),
            account=account,
            backup=not reserved and account in capacity.backup_owed,
            key_generation=cluster.key_generation,
            clock_steps=self._heartbeats.clock_steps(cluster),
        )
        is_claimed = instance.id in capacity.ledgers[cluster.id].claims  # Then the account holds the GPUs already.
        try:
            async with nullcontext() if is_claimed else self._gpu_quotas.admitting(instance.id, claim):
                held = capacity.held_for_others(account, cluster)
                await self._clusters.claim(cluster.id, instance.id, claim, candidate.gpu, held)
        except GpuQuotaExceeded as error:
            return Unplaced(str(error))
        except InsufficientCapacity:
            return None
        placed = await self._store.instances.save(
            instance.changed(
                cluster_id=cluster.id,
                backend=cluster.group_name,
                location=cluster.name,
                has_fallback=any(other.cluster.id not in instance.failed_on for other in others),
            )
        )
        if placed:
            self._notifier.workers_changed()
            self._notifier.notify_agent(cluster.id)
            self._notifier.workload_changed(spec)
            how = ", on reserved GPUs" if reserved else ", as backup for a reservation" if claim.backup else ""
            message = f"Placed on cluster {cluster.name} as {claim.instance_type}{how}."
            await self._notifier.record_event(version_id, instance.id, "Scheduled", message)
        return placed

    async def _record_unplaced(self, workload: Workload, spec: WorkloadSpec, unplaced: Unplaced | None) -> None:
        updated = workload.changed(
            unplaced=unplaced.reason if unplaced else None, hopeless=bool(unplaced and unplaced.hopeless)
        )
        if updated != workload and await self._store.workloads.replace(updated):
            if unplaced:
                await self._notifier.record_event(workload.version_id, None, "Unplaced", unplaced.reason)
            self._notifier.workload_changed(spec)


async def read_capacity(store: ClusterStore, gpu: str, now: datetime) -> Capacity:
    clusters = await store.all()
    return Capacity(gpu, clusters, await store.ledgers([cluster for cluster in clusters if cluster.gpu(gpu)]), now)


def ranked_candidates(
    workload: Workload,
    spec: WorkloadSpec,
    instances: list[InstanceRecord],
    instance: InstanceRecord,
    capacity: Capacity,
) -> list[Candidate] | Unplaced:
    candidates, account = placement.find_candidates(spec, capacity.clusters), spec.launch.account
    if isinstance(candidates, Unplaced):
        return candidates
    waiting = placement.waiting_for_reservation(candidates, capacity, account, workload.wanted, instances)
    return waiting or placement.rank_candidates(candidates, capacity, account, instance, instances)
