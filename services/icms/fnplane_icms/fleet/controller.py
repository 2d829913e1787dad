"""The controller that creates and stops instances until each function version or task has the desired number.

Any number of `icms` replicas may run the controller at once.
"""

import time
from collections.abc import Callable
from datetime import datetime, timedelta
from uuid import UUID

from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.bus import Bus
from fnplane_core.clock import Clock
from fnplane_core.loops import Reconciler, ResyncTracker
from fnplane_icms.fleet import model, restarts
from fnplane_icms.fleet.fingerprints import Fingerprints
from fnplane_icms.fleet.gpu_meter import GpuMeter
from fnplane_icms.fleet.gpu_quotas import GpuQuotas
from fnplane_icms.fleet.notifier import ChangeNotifier
from fnplane_icms.fleet.placer import IMMEDIATELY, RETRY_SECONDS, Placer
from fnplane_icms.fleet.store import Displacement, FleetStore, InstanceRecord, Workload
from fnplane_icms.inventory.heartbeats import HeartbeatTracker
from fnplane_icms.inventory.store import Cluster, ClusterStore
from fnplane_relay.protocol.load import LoadAggregator

SWEEP_SECONDS = 30
_CLAIM_GRACE = timedelta(seconds=60)
_UNCHANGED_CLAIMS_PER_SWEEP = 100
_TOMBSTONE_RETENTION = timedelta(days=1)
_DISPLACEMENT_EVENTS = {
    Displacement.LOST: ("ClusterLost", "Cluster {} has gone silent, so it is to be replaced on another."),
    Displacement.DRAINED: ("ClusterDraining", "Cluster {} is being drained, so it is to be replaced on another."),
    None: ("Kept", "Cluster {} is back in use, so it stays."),
}


class InstanceController:
    """Creates, moves and stops instances until each workload has its desired number of them.

    A workload is a group of identical instances, for one GPU specification of a deployment or for one task. The
    controller also frees GPUs that are still allocated to an instance that no longer exists.
    """

    def __init__(
        self,
        store: FleetStore,
        clusters: ClusterStore,
        gpu_quotas: GpuQuotas,
        bus: Bus,
        load_aggregator: LoadAggregator,
        clock: Clock,
        is_shutting_down: Callable[[], bool] = lambda: False,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.monotonic = monotonic
        self.heartbeats = HeartbeatTracker(clock, monotonic)
        self.fingerprints = Fingerprints(store, clusters)
        self.loop = Reconciler("Placing instances", self.reconcile, self.fingerprints.compute, every=SWEEP_SECONDS)
        self.claim_resync: ResyncTracker[tuple[UUID, str]] = ResyncTracker(_UNCHANGED_CLAIMS_PER_SWEEP)
        """Chooses which GPU claims the periodic cleanup, `sweep_claims`, checks in each run.

        A claim is the record that an instance holds GPUs on a cluster. Each claim is identified by (cluster id,
        instance id).
        """
        self.notifier = ChangeNotifier(store, bus, clock)
        self.meter = GpuMeter(store, clusters, self.heartbeats, clock)
        self.placer = Placer(store, clusters, gpu_quotas, self.notifier, self.heartbeats, self.stop, clock)
        self._store = store
        self._clusters = clusters
        self._load_aggregator = load_aggregator
        self._clock = clock
        self._is_shutting_down = is_shutting_down
        self._unrecorded_since: dict[tuple[UUID, str, datetime], float] = {}
        """When this replica first saw each GPU claim whose instance has no record, on the monotonic clock.

        A claim allocates a cluster's GPUs to an instance, and is written just before the instance's record. If the
        record is still missing after a grace period, the claim is released.
        """

    async def reconcile(self, version_id: UUID) -> float | None:
        """Create and stop instances until each workload of a function version or task has its desired number.

        Return the seconds after which to call this again, or None if that is needed only after a change.
        """
        self.placer.waiting_for_capacity.discard(version_id)
        delays = [await self._reconcile_workload(workload) for workload in await self._store.workloads_of(version_id)]
        return min((delay for delay in delays if delay is not None), default=None)

    def capacity_changed(self) -> None:
        """Schedule another placement attempt for every function version or task that is waiting for GPUs."""
        for version_id in self.placer.waiting_for_capacity:
            self.loop.wake(version_id)

    async def cluster_changed(self, cluster_id: UUID) -> None:
        """Schedule a reconciliation of every function version or task that has an instance on the cluster.

        The versions and tasks that are waiting for GPUs are scheduled too. Call this after the cluster's state has
        changed.
        """
        for claim in (await self._clusters.ledger(cluster_id)).claims.values():
            self.loop.wake(claim.version_id)
        self.capacity_changed()

    async def stop(self, spec: WorkloadSpec, instance: InstanceRecord, reason: str) -> bool:
        """Mark an instance as terminating, and notify its agent.

        Return False if its record has changed since it was read.
        """
        stopping = instance.changed(state=InstanceState.TERMINATING, updated_at=self._clock())
        if spec.is_task:
            stopping = stopping.changed(failure=Failure(cause=f"The task was stopped, as {reason}."))
        if not await self._store.instances.replace(stopping):
            return False
        await self.assignments_changed([instance])
        self.notifier.workload_changed(spec)
        await self.notifier.record_event(
            spec.launch.id, instance.id, "Terminating", f"Draining and stopping, as {reason}."
        )
        return True

    async def assignments_changed(self, instances: list[InstanceRecord]) -> None:
        """Make the agents that run these instances fetch their assignments again.

        Call this after changing the state or the specification of instances that are already on a cluster.
        """
        for cluster_id in {instance.cluster_id for instance in instances if instance.cluster_id}:
            ids = [instance.id for instance in instances if instance.cluster_id == cluster_id]
            await self._clusters.assignments_changed(cluster_id, ids)
            self.notifier.notify_agent(cluster_id)

    async def sweep_claims(self) -> None:
        """Free the GPUs that are still allocated (claimed) on a cluster for an instance that does not run there.

        The instance may have ended, may never have been stored, or may run on another cluster. Such an allocation is
        left behind if an `icms` replica crashes, or if two replicas place the same instance on different clusters.
        """
        clusters = {cluster.id: cluster for cluster in await self._clusters.all()}
        ledgers = await self._clusters.ledgers(list(clusters.values()))
        claims = {
            (cluster_id, id): claim for cluster_id, ledger in ledgers.items() for id, claim in ledger.claims.items()
        }
        unrecorded_since = {}
        for cluster_id, id in self.claim_resync.due(claims):
            claim = claims[cluster_id, id]
            record = await self._store.instances.get(claim.workload_id, claim.slot)
            if record is None or record.generation < claim.generation:
                key, now = (cluster_id, id, claim.made_at), self.monotonic()
                since = unrecorded_since[key] = self._unrecorded_since.get(key, now)
                orphaned = now - since >= _CLAIM_GRACE.total_seconds()  # Until then, the record may still be written.
            else:
                orphaned = record.id != id or record.cluster_id != cluster_id or record.state is InstanceState.ENDED
                if not orphaned:
                    self.claim_resync.mark_visited((cluster_id, id), claim)
                elif record.id != id or record.cluster_id == cluster_id:
                    # A claim that lost a placement race to another cluster is not metered.
                    await self.meter.record_end(clusters[cluster_id], id, claim)
            if orphaned:
                await self._clusters.release(cluster_id, id, claim)
                self.capacity_changed()
                self.notifier.workers_changed()
        self._unrecorded_since = unrecorded_since

    async def _reconcile_workload(self, workload: Workload) -> float | None:
        spec, instances = workload.spec, await self._store.instances.list(workload.id)
        if spec and not (
            await self._sync_with_clusters(spec, instances)
            and await self._stop_outdated(workload, spec, instances)
            and await self._stop_surplus(workload, spec, instances)
        ):
            return IMMEDIATELY
        if workload.removed or spec is None:
            await self._finalize_removed(workload, instances)
            delay = None
        elif self._is_shutting_down():
            # Nothing would start a new instance, and its claim would be billed until the control plane is back.
            return None
        else:
            delay = await self.placer.fill(workload, spec, instances)
        if spec and delay != IMMEDIATELY and any(instance.is_displaced for instance in instances):
            return min(delay or RETRY_SECONDS, await self._stop_displaced(workload, spec))
        return delay

    async def _sync_with_clusters(self, spec: WorkloadSpec, instances: list[InstanceRecord]) -> bool:
        """Update the records of a workload's instances to reflect the state of their clusters.

        An instance is marked as ended if its cluster has been deleted. A pending or terminating instance is also marked
        as ended if it is over a minute old and has no GPUs allocated.

        An instance is stopped if its cluster is no longer trusted to run it, for example after the cluster's key was
        revoked. An instance is marked to be moved if its cluster is being drained, or if the cluster's agent has gone
        silent.

        Return False if any record needed a change, so that the caller reads the records again.
        """
        live = [instance for instance in instances if instance.state is not InstanceState.ENDED]
        clusters = await self._clusters.get_many({instance.cluster_id for instance in live if instance.cluster_id})
        unchanged = True
        for instance in live:
            cluster = clusters.get(instance.cluster_id) if instance.cluster_id else None
            if cluster is None or await self._is_unclaimed(instance, cluster):
                await self._store.instances.replace(
                    instance.changed(state=InstanceState.ENDED, updated_at=self._clock())
                )
                unchanged = False
            elif instance.is_up and (cause := await self._revocation_reason(spec, instance, cluster)):
                await self.stop(spec, instance, cause)
                unchanged = False
            elif instance.is_up and (displaced := model.displacement(cluster)) is not instance.displaced:
                if await self._store.instances.replace(instance.changed(displaced=displaced)):
                    reason, message = _DISPLACEMENT_EVENTS[displaced]
                    await self.notifier.record_event(spec.launch.id, instance.id, reason, message.format(cluster.name))
                    self.notifier.workload_changed(spec)
                unchanged = False
        return unchanged

    async def _revocation_reason(self, spec: WorkloadSpec, instance: InstanceRecord, cluster: Cluster) -> str | None:
        """Return why an instance's cluster is no longer trusted to run it, or None if it is still trusted.

        There are two possible reasons. One is that the instance's account has withdrawn its consent to run on the
        cluster. The other is that the cluster's key was revoked. Whoever had that key may still be logged in to the bus
        under this instance's id, so the instance must be replaced by one with a new id. The second reason does not
        apply to a task, because a task does not log in to the bus.
        """
        if cluster.is_refused_by(spec.launch.account):
            return f"its account has withdrawn from cluster {cluster.name}"
        if cluster.key_generation and not spec.is_task:
            claim = (await self._clusters.ledger(cluster.id)).claims.get(instance.id)
            if claim and not cluster.trusts(claim):
                return f"the key of cluster {cluster.name} was replaced"
        return None

    async def _is_unclaimed(self, instance: InstanceRecord, cluster: Cluster) -> bool:
        """Return whether a pending or terminating instance is over a minute old and has no GPUs allocated to it.

        The caller must mark such an instance as ended. Agents are told only about instances that have an allocation (a
        claim), so no agent would ever run it or report its end.

        This can happen because a controller first allocates the GPUs, and then stores the instance. If it stalls
        between the two steps, the periodic cleanup may release the allocation as abandoned.
        """
        return (
            instance.state in (InstanceState.PENDING, InstanceState.TERMINATING)
            and abs(self._clock() - instance.created_at) > _CLAIM_GRACE
            and instance.id not in (await self._clusters.ledger(cluster.id)).claims
        )

    async def _stop_outdated(self, workload: Workload, spec: WorkloadSpec, instances: list[InstanceRecord]) -> bool:
        """Stop the outdated instances that are not needed. Return False if there were any, as the records changed."""
        outdated = restarts.outdated_to_stop(workload, instances) if workload.wanted else []
        for instance in outdated:
            await self.stop(spec, instance, "a secret has changed")
        return not outdated

    async def _stop_surplus(self, workload: Workload, spec: WorkloadSpec, instances: list[InstanceRecord]) -> bool:
        """Stop the instances that exceed the desired count of a workload (a group of identical instances).

        Return False if one of them could not be stopped because its record had changed since it was read, and otherwise
        True.
        """
        if not model.surplus(workload, instances, frozenset()):
            return True
        load = await self._load_aggregator.fresh_load(workload.version_id) if workload.wanted else None
        reason = "its deployment has ended" if workload.removed else f"the wanted count is {workload.wanted}"
        for instance in model.surplus(workload, instances, load.busy if load else frozenset()):
            if not await self.stop(spec, instance, reason):
                return False
        return True

    async def _stop_displaced(self, workload: Workload, spec: WorkloadSpec) -> float:
        """Stop the instances that must leave a lost or draining cluster, unless they are still needed to serve calls.

        Return the seconds after which to check again. Call this only after trying to place the instances' replacements,
        because an instance may be kept until its replacement is ready.
        """
        for instance in model.displaced_to_stop(workload, await self._store.instances.list(workload.id)):
            reason = "is being drained" if instance.displaced is Displacement.DRAINED else "went silent"
            if not await self.stop(spec, instance, f"cluster {instance.location} {reason}"):
                return IMMEDIATELY
        return RETRY_SECONDS

    async def _finalize_removed(self, workload: Workload, instances: list[InstanceRecord]) -> None:
        """Finish removing a workload (a group of identical instances), if all of its instances have ended.

        The instances' records and the image pins are deleted, and the workload's own record is given an expiry time.
        """
        if all(instance.state is InstanceState.ENDED for instance in instances):
            for instance in instances:
                await self._store.instances.delete(instance)
            if workload.keep_until is None:
                if workload.spec:
                    await self._store.image_pins.discard(workload.spec.deployment_id)
                await self._store.workloads.replace(workload.changed(keep_until=self._clock() + _TOMBSTONE_RETENTION))
