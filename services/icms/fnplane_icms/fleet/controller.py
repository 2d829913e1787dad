"""The loop that makes each version's instance records match what is wanted.

Any number of replicas may run it. GPUs are claimed before a record is written, and every write is guarded by a
revision, so the loser of a race leaves at worst a claim, which `sweep_claims` frees.
"""

from datetime import timedelta
from uuid import UUID

from fnplane_core import notices
from fnplane_core.bus import Bus
from fnplane_core.clock import Clock
from fnplane_core.loops import Loop
from fnplane_core.workloads import Event, InstanceState, WorkloadSpec
from fnplane_icms.clusters.store import Claim, ClusterStore, NoRoom
from fnplane_icms.fleet import model, placement
from fnplane_icms.fleet.placement import Site, Unplaced
from fnplane_icms.fleet.store import FleetStore, Instance, Workload
from fnplane_relay.load import LoadBoard

SWEEP_SECONDS = 30
_AT_ONCE = 0.0
_UNPLACED_RETRY_SECONDS = 2.0
_CLAIM_GRACE = timedelta(seconds=60)
_TOMBSTONE = timedelta(days=1)


class Controller:
    def __init__(self, store: FleetStore, clusters: ClusterStore, bus: Bus, board: LoadBoard, clock: Clock) -> None:
        self.loop = Loop("Placing instances", self.reconcile, self._versions, every=SWEEP_SECONDS)
        self._store = store
        self._clusters = clusters
        self._bus = bus
        self._board = board
        self._clock = clock
        self._waiting_for_room: set[UUID] = set()

    async def reconcile(self, version_id: UUID) -> float | None:
        self._waiting_for_room.discard(version_id)
        delays = [await self._reconcile(workload) for workload in await self._store.workloads_of(version_id)]
        return min((delay for delay in delays if delay is not None), default=None)

    def room_changed(self) -> None:
        for version_id in self._waiting_for_room:
            self.loop.wake(version_id)

    def announce(self, spec: WorkloadSpec) -> None:
        notices.FLEET_CHANGED.send(self._bus, spec.launch.version_id)
        notices.DEPLOYMENT_CHANGED.send(self._bus, spec.deployment_id)

    def tell_agent(self, instance: Instance) -> None:
        if instance.cluster_id:
            notices.ASSIGNMENTS_CHANGED.send(self._bus, instance.cluster_id)

    async def note(self, version_id: UUID, instance_id: str | None, reason: str, message: str) -> None:
        event = Event(time=self._clock(), instance_id=instance_id, reason=reason, message=message)
        await self._store.note(version_id, event)

    async def sweep_claims(self) -> None:
        """Free the claims that a crash or a lost race left behind."""
        for cluster in await self._clusters.all():
            for id, claim in (await self._clusters.ledger(cluster.id)).claims.items():
                record = await self._store.instances.get(claim.workload_id, claim.slot)
                if record is None or record.generation < claim.generation:
                    orphaned = self._clock() - claim.made_at > _CLAIM_GRACE  # Else its record may be on its way.
                else:
                    orphaned = record.id != id or record.cluster_id != cluster.id or record.state is InstanceState.ENDED
                if orphaned:
                    await self._clusters.release(cluster.id, id, claim)
                    self.room_changed()

    async def _versions(self) -> set[UUID]:
        return {workload.version_id for workload in await self._store.all_workloads()}

    async def _reconcile(self, workload: Workload) -> float | None:
        instances = await self._store.instances.list(workload.id)
        if workload.spec and not await self._stop_surplus(workload, workload.spec, instances):
            return _AT_ONCE
        if await self._end_unclaimed(instances):
            return _AT_ONCE
        if workload.removed or workload.spec is None:
            await self._bury(workload, instances)
            return None
        return await self._start_missing(workload, workload.spec, instances)

    async def _stop_surplus(self, workload: Workload, spec: WorkloadSpec, instances: list[Instance]) -> bool:
        """False if a record changed under us."""
        if not model.surplus(workload, instances, frozenset()):
            return True
        load = await self._board.fresh_load(workload.version_id) if workload.wanted else None
        for instance in model.surplus(workload, instances, load.busy if load else frozenset()):
            stopping = instance.changed(state=InstanceState.TERMINATING, updated_at=self._clock())
            if not await self._store.instances.replace(stopping):
                return False
            self.tell_agent(instance)
            self.announce(spec)
            why = "its deployment has ended" if workload.removed else f"the wanted count is {workload.wanted}"
            await self.note(workload.version_id, instance.id, "Terminating", f"Draining and stopping, as {why}.")
        return True

    async def _end_unclaimed(self, instances: list[Instance]) -> bool:
        """A controller that stalled may write a record after its claim was swept. No agent would ever hear of it."""
        now = self._clock()
        for instance in instances:
            unheard_of = instance.state in (InstanceState.PENDING, InstanceState.TERMINATING)
            if unheard_of and instance.cluster_id and now - instance.created_at > _CLAIM_GRACE:
                claims = (await self._clusters.ledger(instance.cluster_id)).claims
                if instance.id not in claims:
                    await self._store.instances.replace(instance.changed(state=InstanceState.ENDED, updated_at=now))
                    return True
        return False

    async def _bury(self, workload: Workload, instances: list[Instance]) -> None:
        if all(instance.state is InstanceState.ENDED for instance in instances):
            for instance in instances:
                await self._store.instances.delete(instance)
            if workload.keep_until is None:
                await self._store.workloads.replace(workload.changed(keep_until=self._clock() + _TOMBSTONE))

    async def _start_missing(self, workload: Workload, spec: WorkloadSpec, instances: list[Instance]) -> float | None:
        now = self._clock()
        waits: list[float] = []
        sites = unplaced = None
        for instance in model.successors(workload, instances, now):
            if instance.retry_at and model.must_wait(instance, now):
                waits.append((instance.retry_at - now).total_seconds() + 0.01)
                continue
            if sites is None:
                sites = placement.sites(spec, await self._clusters.all())
                ids = [] if isinstance(sites, Unplaced) else [site.cluster.id for site in sites]
                ledgers = {id: await self._clusters.ledger(id) for id in ids}
            site = (
                sites
                if isinstance(sites, Unplaced)
                else placement.choose(sites, ledgers, workload.id, instance.id, now)
            )
            if isinstance(site, Unplaced):
                unplaced = site
                self._waiting_for_room.add(workload.version_id)
                waits.append(_UNPLACED_RETRY_SECONDS)
                break
            if not await self._place(spec, instance, site):
                return _AT_ONCE
            ledgers[site.cluster.id] = await self._clusters.ledger(site.cluster.id)
        await self._record_unplaced(workload, spec, unplaced)
        return min(waits, default=None)

    async def _place(self, spec: WorkloadSpec, instance: Instance, site: Site) -> bool:
        cluster, version_id = site.cluster, spec.launch.version_id
        claim = Claim(
            version_id=version_id,
            workload_id=instance.workload_id,
            slot=instance.slot,
            generation=instance.generation,
            gpu=site.gpu.name,
            gpu_count=site.instance_type.gpu_count,
            instance_type=site.instance_type.name,
            made_at=self._clock(),
        )
        try:
            await self._clusters.claim(cluster.id, instance.id, claim, capacity=site.gpu.capacity)
        except NoRoom:
            return False
        placed = instance.changed(cluster_id=cluster.id, backend=cluster.group_name, location=cluster.name)
        if not await self._store.instances.save(placed):
            return False
        self.tell_agent(placed)
        self.announce(spec)
        await self.note(
            version_id, instance.id, "Scheduled", f"Placed on cluster {cluster.name} as {claim.instance_type}."
        )
        return True

    async def _record_unplaced(self, workload: Workload, spec: WorkloadSpec, unplaced: Unplaced | None) -> None:
        updated = workload.changed(
            unplaced=unplaced.reason if unplaced else None, hopeless=bool(unplaced and unplaced.hopeless)
        )
        if updated != workload and await self._store.workloads.replace(updated):
            if unplaced:
                await self.note(workload.version_id, None, "Unplaced", unplaced.reason)
            self.announce(spec)
