"""Reports whether the instances of many function versions are ready, and why not."""

from datetime import datetime
from itertools import islice
from uuid import UUID

from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.readiness import Unschedulable, WorkloadReadiness
from fnplane_contracts.workloads import InstanceState
from fnplane_core.clock import Clock
from fnplane_icms.fleet import model, placement
from fnplane_icms.fleet.capacity import Capacity
from fnplane_icms.fleet.gpu_quotas import GpuQuotas
from fnplane_icms.fleet.placement import Candidate, Unplaced
from fnplane_icms.fleet.placer import ranked_candidates, read_capacity
from fnplane_icms.fleet.store import FleetStore, InstanceRecord, Workload
from fnplane_icms.inventory.heartbeats import HeartbeatTracker
from fnplane_icms.inventory.store import ClusterStore


class ReadinessReader:
    """Reads the condition of versions' workloads (groups of identical instances)."""

    def __init__(
        self,
        store: FleetStore,
        clusters: ClusterStore,
        heartbeats: HeartbeatTracker,
        gpu_quotas: GpuQuotas,
        clock: Clock,
    ) -> None:
        self._heartbeats = heartbeats
        self._store = store
        self._clusters = clusters
        self._gpu_quotas = gpu_quotas
        self._clock = clock

    async def read(self, version_ids: list[UUID]) -> dict[UUID, list[WorkloadReadiness]]:
        result: dict[UUID, list[WorkloadReadiness]] = {id: [] for id in version_ids}
        now = self._clock()
        silent_ids = {cluster.id for cluster in await self._clusters.all() if self._heartbeats.is_silent(cluster)}
        forecast = _PlacementForecast(self._clusters, self._gpu_quotas, silent_ids, now)
        for version_id, workloads in result.items():
            for workload in await self._store.workloads_of(version_id):
                if workload.spec and not workload.removed:
                    instances = await self._store.instances.list(workload.id)
                    unschedulable = await forecast.unschedulable(workload, workload.spec, instances)
                    workloads.append(_readiness(workload, workload.spec, instances, silent_ids, unschedulable, now))
        return result


class _PlacementForecast:
    """Tells why workloads' instances cannot be placed. It reads each GPU type's capacity, and each limit, only once."""

    def __init__(self, clusters: ClusterStore, gpu_quotas: GpuQuotas, silent_ids: set[UUID], now: datetime) -> None:
        self._silent_ids = silent_ids
        self._clusters = clusters
        self._gpu_quotas = gpu_quotas
        self._now = now
        self._capacities: dict[str, Capacity] = {}
        self._shortages: dict[tuple[str, str, int], str | None] = {}

    async def unschedulable(
        self, workload: Workload, spec: WorkloadSpec, instances: list[InstanceRecord]
    ) -> Unschedulable | None:
        """Return why the workload's missing instance is not placed or, at zero, why its first one would not be."""
        unplaced = None
        if workload.wanted and workload.unplaced:
            unplaced = Unplaced(workload.unplaced, workload.hopeless)
        # The GPUs of an instance that is still stopping would be free for the next one.
        elif not workload.wanted and all(instance.state is InstanceState.ENDED for instance in instances):
            unplaced = await self._try_first_instance(workload.changed(wanted=1), spec)
        if unplaced is None:
            return None
        candidates = placement.find_candidates(spec, (await self._capacity(spec)).clusters)
        are_silent = not isinstance(candidates, Unplaced) and self._are_silent(candidates)
        return Unschedulable(reason=unplaced.reason, hopeless=unplaced.hopeless, clusters_silent=are_silent)

    async def _try_first_instance(self, workload: Workload, spec: WorkloadSpec) -> Unplaced | None:
        capacity = await self._capacity(spec)
        ranked = ranked_candidates(workload, spec, [], next(model.next_instances(workload, [], self._now)), capacity)
        if isinstance(ranked, Unplaced):
            return placement.explain_closed_clusters(ranked, spec, capacity.clusters)
        if self._are_silent(ranked):
            return Unplaced(f"Cluster {ranked[0].cluster.name} has gone silent.")
        need = (spec.launch.account, ranked[0].gpu.name, ranked[0].instance_type.gpu_count)
        if need not in self._shortages:
            self._shortages[need] = await self._gpu_quotas.shortage(*need)
        return Unplaced(shortage) if (shortage := self._shortages[need]) else None

    def _are_silent(self, candidates: list[Candidate]) -> bool:
        return all(candidate.cluster.id in self._silent_ids for candidate in candidates)

    async def _capacity(self, spec: WorkloadSpec) -> Capacity:
        if (gpu := spec.placement.gpu) not in self._capacities:
            self._capacities[gpu] = await read_capacity(self._clusters, gpu, self._now)
        return self._capacities[gpu]


def _readiness(
    workload: Workload,
    spec: WorkloadSpec,
    instances: list[InstanceRecord],
    silent_ids: set[UUID],
    unschedulable: Unschedulable | None,
    now: datetime,
) -> WorkloadReadiness:
    up = [instance for instance in instances if instance.is_up]
    silent = [instance for instance in up if instance.cluster_id in silent_ids]
    heard = [instance for instance in up if instance.cluster_id not in silent_ids]
    starting = [it for it in heard if it.state in (InstanceState.PENDING, InstanceState.STARTING)]
    unhealthy = [it for it in heard if it.state is InstanceState.UNHEALTHY]
    ready = len(heard) - len(starting) - len(unhealthy)
    # A position that is no longer desired keeps its last failure, however old.
    desired = [*up, *islice(model.next_instances(workload, instances, now), len(instances))]
    failures = [instance.failure.cause for instance in desired if instance.failure]
    starts = [instance.last_start for instance in instances if instance.last_start]
    return WorkloadReadiness(
        deployment_id=spec.deployment_id,
        wanted=workload.wanted,
        ready=ready,
        starting=len(starting),
        unhealthy=len(unhealthy),
        unreachable=sum(instance.state is InstanceState.RUNNING for instance in silent),
        silent_clusters=sorted({instance.location for instance in silent}),
        detail=next(filter(None, map(model.detail_of, unhealthy or starting)), None),
        failure=failures[0] if failures and ready < workload.wanted else None,
        last_start=max(starts, key=lambda start: start.time, default=None),
        unschedulable=unschedulable,
    )
