"""Creates, scales, removes and describes workloads (groups of identical instances).

The `api` service, the `tasks` service and the autoscaler request these operations.
"""

from uuid import UUID

from fnplane_contracts.errors import Conflict, NotFound
from fnplane_contracts.fleet import ScaleRequest, WorkloadSpec, WorkloadView
from fnplane_contracts.workloads import InstanceState, WorkloadEvent
from fnplane_core.clock import Clock, age
from fnplane_core.store import bucket_of
from fnplane_icms.fleet import model
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.fleet.store import FleetStore, InstanceRecord, Workload
from fnplane_icms.inventory.store import ClusterStore


class WorkloadService:
    """Stores the desired state of workloads (groups of identical instances), and reports their status and events.

    After a change, it wakes the controller that starts and stops the instances.
    """

    def __init__(self, store: FleetStore, clusters: ClusterStore, controller: InstanceController, clock: Clock) -> None:
        self._store = store
        self._clusters = clusters
        self._controller = controller
        self._clock = clock

    async def put(self, version_id: UUID, id: UUID, spec: WorkloadSpec) -> None:
        """Create or update a workload, which is a group of identical instances.

        A new workload's desired count is its minimum. An update keeps the desired count, clamped to the new bounds.

        Nothing changes if the workload has been removed. `spec.generation` numbers the updates, so a `spec` whose
        number is not higher than the stored one is outdated, and is ignored too.
        """
        before = blank = _empty_workload(version_id, id)

        def change(workload: Workload | None) -> Workload:
            nonlocal before
            before = workload = workload or blank
            if workload.removed or (workload.spec and workload.spec.generation >= spec.generation):
                return workload
            return self._with_wanted(workload.changed(spec=spec), spec.clamp(workload.wanted))

        after = await self._store.workloads.update(_key(version_id, id), change)
        self._controller.loop.wake(version_id)
        self._controller.notifier.workload_changed(spec)
        await self._controller.assignments_changed(await self._store.instances.list(id))
        if before.spec and after.wanted != before.wanted:
            bounds = f"the bounds are now {spec.min_instances} to {spec.max_instances}"
            await self._record_scaling_event(spec, before.wanted, after.wanted, bounds)

    async def remove(self, version_id: UUID, id: UUID) -> None:
        await self._store.workloads.update(
            _key(version_id, id),
            lambda workload: (workload or _empty_workload(version_id, id)).changed(removed=True, wanted=0),
        )
        self._controller.loop.wake(version_id)

    async def scale(self, version_id: UUID, id: UUID, scale: ScaleRequest) -> None:
        def change(workload: Workload | None) -> Workload:
            if workload is None or workload.spec is None or workload.removed:
                raise NotFound(f"There is no workload {id}.")
            if workload.wanted != scale.if_wanted:
                raise Conflict(f"The wanted count is now {workload.wanted}.")
            return self._with_wanted(workload, workload.spec.clamp(scale.wanted))

        after = await self._store.workloads.update(_key(version_id, id), change)
        if after.spec and after.wanted != scale.if_wanted:
            self._controller.loop.wake(version_id)
            self._controller.notifier.workload_changed(after.spec)
            await self._record_scaling_event(after.spec, scale.if_wanted, after.wanted, scale.reason)

    async def terminate(self, instance_id: str, account: str | None) -> tuple[str, InstanceRecord]:
        """Stop an instance. Return the id of its account, and the instance's record as it was before the stop.

        The desired number of instances does not change, so a function's instance is replaced. A task is not started
        again.
        """
        while (instance := await self._store.instance(instance_id)) and instance.cluster_id:
            claim = (await self._clusters.ledger(instance.cluster_id)).claims.get(instance_id)
            spec = await self._store.spec_of(claim.version_id, claim.workload_id) if claim else None
            if spec is None or account not in (None, spec.launch.account) or instance.state is InstanceState.ENDED:
                break
            if not instance.is_up or await self._controller.stop(spec, instance, "an administrator asked for it"):
                self._controller.loop.wake(spec.launch.id)
                return spec.launch.account, instance
        raise NotFound("There is no such instance.")

    async def fleet(self, version_id: UUID) -> list[WorkloadView]:
        """Return the status of each of a version's workloads (groups of identical instances).

        A workload that has been removed is left out once all of its instances have ended.
        """
        views = [
            await self._view(workload, workload.spec)
            for workload in await self._store.workloads_of(version_id)
            if workload.spec and workload.keep_until is None
        ]
        return [view for view in views if view.instances or not view.removed]

    async def versions_above_minimum(self) -> list[UUID]:
        return list({summary.version_id for summary in await self._store.summaries() if summary.is_above_minimum})

    async def events(self, version_id: UUID) -> list[WorkloadEvent]:
        return await self._store.events(version_id, self._clock())

    async def _view(self, workload: Workload, spec: WorkloadSpec) -> WorkloadView:
        records = await self._store.instances.list(workload.id)
        view, cluster_ids = model.view(workload, records, self._clock()), {it.id: it.cluster_id for it in records}
        clusters = await self._clusters.get_many({id for it in view.instances if (id := cluster_ids[it.id])})
        silent = {id for id, cluster in clusters.items() if self._controller.heartbeats.is_silent(cluster)}
        return view.changed(
            instances=[it.changed(is_silent=cluster_ids[it.id] in silent) for it in view.instances],
            steady_seconds=self._steady_seconds(workload),
            image_pins=await self._store.pins_of(spec) if spec.launch.needs_image_pin else [],
        )

    def _with_wanted(self, workload: Workload, wanted: int) -> Workload:
        return workload if wanted == workload.wanted else workload.changed(wanted=wanted, scaled_at=self._clock())

    def _steady_seconds(self, workload: Workload) -> float | None:
        """Return the seconds since a workload (a group of identical instances) was last scaled, or None if never."""
        return age(workload.scaled_at, self._clock()).total_seconds() if workload.scaled_at else None

    async def _record_scaling_event(self, spec: WorkloadSpec, before: int, after: int, cause: str) -> None:
        reason = "ScaledUp" if after > before else "ScaledDown"
        message = f"From {before} to {after} of {spec.placement.instance_type}: {cause}."
        await self._controller.notifier.record_event(spec.launch.id, None, reason, message)


def _key(version_id: UUID, id: UUID) -> tuple[int, UUID, UUID]:
    return bucket_of(version_id), version_id, id


def _empty_workload(version_id: UUID, id: UUID) -> Workload:
    return Workload(bucket=bucket_of(version_id), version_id=version_id, id=id)
