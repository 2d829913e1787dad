"""Reads the live state of a function and of its instances, for the planner and for the steps that wait."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from fnplane_api.rollouts.state import FunctionState, VersionSettings, VersionState, canonical_specs
from fnplane_api.rollouts.waits import Observation
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_contracts.fleet import InstanceView
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.workloads import InstanceState, WorkloadEvent
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import Clock, age


@dataclass(frozen=True)
class FunctionObserver:
    """Builds the values that rollouts are decided from, out of the store and `icms`."""

    store: VersionStore
    icms: IcmsClient
    clock: Clock

    async def versions(self, account: str, function_id: UUID) -> list[FunctionVersion]:
        """Return a function's versions, oldest first."""
        return sorted(await self.store.versions.list(account, function_id), key=lambda version: version.created_at)

    async def function(self, versions: list[FunctionVersion], extra_ids: Collection[UUID | None] = ()) -> FunctionState:
        """Return the state of the function that has these versions, which must be sorted oldest first.

        A function may have hundreds of versions, so the state has only those that a rollout could touch, and those in
        `extra_ids`.
        """
        if not versions:
            return FunctionState()
        split = await self.store.split_of(versions[0].function_id, versions)
        states, ids = (
            {it.id: it.rollout_state for it in versions},
            {*extra_ids, *split.weights, *(split.previous or ())},
        )
        ids |= {it.id for it in versions if it.deployment or states[it.id].stage or states[it.id].was_undeployed}
        ids |= {linked for id, it in states.items() if id in ids for linked in (it.replaces, it.fallback)}
        selected = {version.id: await self._version(version) for version in versions if version.id in ids}
        return FunctionState(versions[0].function_id, selected, split.weights, split.previous or {})

    async def instances(
        self, version: FunctionVersion, since: datetime, *, of_all_deployments: bool
    ) -> tuple[Observation, list[WorkloadEvent]]:
        """Return the state of a version's instances, and their events since a time."""
        deployment, fleet = version.deployment, await self.icms.fleet(version.id)
        if not of_all_deployments:
            fleet = [workload for workload in fleet if deployment and workload.spec.deployment_id == deployment.id]
        events = await self.icms.events(version.id)
        recent = [event for event in events if event.time >= since]
        # A deployment lists capacity errors and failures together, but only a capacity error has an Unplaced event.
        capacity_errors = {event.message for event in events if event.reason == "Unplaced"}
        errors = [it.error for it in deployment.health] if deployment else []
        specs = deployment.specs if deployment else []
        observation = Observation(
            status=version.status,
            min_instances=sum(spec.min_instances for spec in specs),
            max_instances=sum(spec.max_instances for spec in specs),
            is_draining=bool(deployment and deployment.draining),
            is_drain_overdue=self._is_drain_overdue(version),
            instances=[instance for workload in fleet for instance in workload.instances],
            placed={workload.id: sum(map(_has_a_place, workload.instances)) for workload in fleet},
            capacity_error=next((error for error in errors if error in capacity_errors), None),
            failure=next((error for error in errors if error not in capacity_errors), None),
            failures=sum(event.reason == "Failed" for event in recent),
        )
        return observation, recent

    async def is_freeing_gpus(self, account: str, function_id: UUID, version_ids: Collection[UUID]) -> bool:
        """Return whether one of these versions has an instance that is stopping, or is about to be replaced."""
        for id in version_ids:
            version = await self.store.versions.get(account, function_id, id)
            is_stopping = version is None or (
                version.status is FunctionStatus.INACTIVE and not self._is_drain_overdue(version)
            )
            fleet = await self.icms.fleet(id)
            if any(workload.restarting for workload in fleet):
                return True
            for instance in (instance for workload in fleet for instance in workload.instances):
                if not instance.is_silent and (is_stopping or instance.state is InstanceState.TERMINATING):
                    return True
        return False

    async def is_on_silent_cluster(self, version_id: UUID) -> bool:
        return any(instance.is_silent for instance in await self._instances(version_id))

    async def has_outdated_instances(self, version_id: UUID) -> bool:
        return any(it.outdated and it.state is InstanceState.RUNNING for it in await self._instances(version_id))

    def _is_drain_overdue(self, version: FunctionVersion) -> bool:
        if not (deployment := version.deployment) or not deployment.draining:
            return False
        return age(deployment.updated_at, self.clock()) > max(spec.drain_timeout for spec in deployment.specs)

    async def _version(self, version: FunctionVersion) -> VersionState:
        deployment = version.deployment if version.status is not FunctionStatus.INACTIVE else None
        instances = await self._instances(version.id) if deployment else []
        return VersionState(
            id=version.id,
            settings=VersionSettings.of(version.definition),
            status=version.status,
            specs=canonical_specs(deployment.specs) if deployment else [],
            instances=sum(instance.state is not InstanceState.TERMINATING for instance in instances),
            is_kept_warm=bool(deployment and deployment.warm_until),
            is_draining=bool(version.deployment and version.deployment.draining),
            state=version.rollout_state,
        )

    async def _instances(self, version_id: UUID) -> list[InstanceView]:
        return [instance for workload in await self.icms.fleet(version_id) for instance in workload.instances]


def _has_a_place(instance: InstanceView) -> bool:
    return instance.state is not InstanceState.TERMINATING and not instance.is_silent
