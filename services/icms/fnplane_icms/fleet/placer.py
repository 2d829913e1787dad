"""Creates and places the instances that a workload is missing.

GPUs are claimed before the instance record is written, and every write is conditional on a revision. The loser of a
race therefore leaves at most a claim behind, which the controller's sweep releases.
"""

from dataclasses import replace
from uuid import UUID

from fnplane_core.clock import Clock
from fnplane_core.workloads import WorkloadSpec
from fnplane_icms.clusters.heartbeats import Heartbeats
from fnplane_icms.clusters.ledger import Claim
from fnplane_icms.clusters.store import ClusterStore, NoRoom
from fnplane_icms.fleet import model, placement
from fnplane_icms.fleet.allowance import Allowances, OverQuota
from fnplane_icms.fleet.capacity import Capacity
from fnplane_icms.fleet.news import News
from fnplane_icms.fleet.placement import Site, Unplaced
from fnplane_icms.fleet.store import FleetStore, Instance, Workload

AT_ONCE = 0.0
RETRY_SECONDS = 1.5
# When more versions than this are waiting, each retries less often. All of them retry at once when this replica sees
# capacity freed.
_RETRIES_AT_ONCE = 20


class Placer:
    def __init__(
        self,
        store: FleetStore,
        clusters: ClusterStore,
        allowances: Allowances,
        news: News,
        heartbeats: Heartbeats,
        clock: Clock,
    ) -> None:
        self.waiting_for_room: set[UUID] = set()
        self._store = store
        self._clusters = clusters
        self._allowances = allowances
        self._news = news
        self._heartbeats = heartbeats
        self._clock = clock

    async def fill(self, workload: Workload, spec: WorkloadSpec, instances: list[Instance]) -> float | None:
        """Place the workload's missing instances.

        Return the seconds until the next attempt, or None if none is needed.
        """
        now = self._clock()
        waits: list[float] = []
        capacity = unplaced = None
        for instance in model.successors(workload, instances, now):
            if instance.retry_at and model.must_wait(instance, now):
                waits.append((instance.retry_at - now).total_seconds() + 0.01)
                continue
            capacity = capacity or await self._capacity(spec.placement.gpu)
            sites = _choices(workload, spec, instances, instance, capacity)
            if isinstance(sites, Unplaced):
                sites = placement.with_closed_clusters(sites, spec, capacity.clusters)
            placed = sites if isinstance(sites, Unplaced) else await self._place(spec, instance, sites, capacity)
            if isinstance(placed, Unplaced):
                unplaced = placed
                self.waiting_for_room.add(workload.version_id)
                waits.append(RETRY_SECONDS * max(1, len(self.waiting_for_room) / _RETRIES_AT_ONCE))
                break
            if placed is None or placed.cluster_id is None:
                return AT_ONCE
            instances, id = [*instances, placed], placed.cluster_id
            capacity = replace(capacity, ledgers={**capacity.ledgers, id: await self._clusters.ledger(id)})
        await self._record_unplaced(workload, spec, unplaced)
        return min(waits, default=None)

    async def _capacity(self, gpu: str) -> Capacity:
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers([cluster for cluster in clusters if cluster.gpu(gpu)])
        return Capacity(gpu, clusters, ledgers, self._clock())

    async def _place(
        self, spec: WorkloadSpec, instance: Instance, sites: list[Site], capacity: Capacity
    ) -> Instance | Unplaced | None:
        """Place an instance on the first candidate, and return its record.

        Return `Unplaced` if the account's GPU limit prevents it, and None if a concurrent writer won a race.
        """
        site, *others = sites
        cluster, account, version_id = site.cluster, spec.launch.account, spec.launch.version_id
        reserved = capacity.unused(account, cluster, site.gpu) > 0
        claim = Claim(
            version_id=version_id,
            workload_id=instance.workload_id,
            slot=instance.slot,
            generation=instance.generation,
            gpu=site.gpu.name,
            gpu_count=site.instance_type.gpu_count,
            instance_type=site.instance_type.name,
            made_at=self._clock(),
            account=account,
            backup=not reserved and account in capacity.owed,
            key_generation=cluster.key_generation,
            clock_steps=self._heartbeats.clock_steps(cluster),
        )
        try:
            async with self._allowances.admitting(instance.id, claim):
                held = capacity.held_from(account, cluster)
                await self._clusters.claim(cluster.id, instance.id, claim, site.gpu, held)
        except OverQuota as why:
            return Unplaced(str(why))
        except NoRoom:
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
            self._news.workers_changed()
            self._news.tell_agent(cluster.id)
            self._news.announce(spec)
            how = ", on reserved GPUs" if reserved else ", as backup for a reservation" if claim.backup else ""
            message = f"Placed on cluster {cluster.name} as {claim.instance_type}{how}."
            await self._news.note(version_id, instance.id, "Scheduled", message)
        return placed

    async def _record_unplaced(self, workload: Workload, spec: WorkloadSpec, unplaced: Unplaced | None) -> None:
        updated = workload.changed(
            unplaced=unplaced.reason if unplaced else None, hopeless=bool(unplaced and unplaced.hopeless)
        )
        if updated != workload and await self._store.workloads.replace(updated):
            if unplaced:
                await self._news.note(workload.version_id, None, "Unplaced", unplaced.reason)
            self._news.announce(spec)


def _choices(
    workload: Workload, spec: WorkloadSpec, instances: list[Instance], instance: Instance, capacity: Capacity
) -> list[Site] | Unplaced:
    sites, account = placement.sites(spec, capacity.clusters), spec.launch.account
    if isinstance(sites, Unplaced):
        return sites
    tied_down = placement.tied_down(sites, capacity, account, workload.wanted, instances)
    return tied_down or placement.ranked(sites, capacity, account, instance, instances)
