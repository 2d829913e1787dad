"""Deploys, changes and undeploys versions.

Each operation only writes the desired state. `DeploymentReconciler` then applies it to `icms`.
"""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any
from uuid import UUID, uuid4

from fnplane_api.deployments import admission
from fnplane_api.deployments.charts import Charts
from fnplane_api.deployments.model import Deployment, GpuSpec, adjusted, first_status, with_one_policy
from fnplane_api.deployments.schemas import NewSpec, SpecReplacement
from fnplane_api.store import Rollout, Version, VersionStore
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.clients.gpu_usage import Bounds, GpuUsage
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import Clock
from fnplane_core.errors import Invalid, NotFound
from fnplane_core.identity import Principal
from fnplane_core.store import bucket_of


def deployment_of(version: Version) -> Deployment:
    if version.deployment is None:
        raise NotFound(f"Version {version.id} is not deployed.")
    return version.deployment


class Deployments:
    def __init__(
        self, store: VersionStore, icms: IcmsClient, charts: Charts, on_change: Callable[[Version], None], clock: Clock
    ) -> None:
        self._store = store
        self._icms = icms
        self._charts = charts
        self._on_change = on_change
        self._clock = clock

    async def deploy(self, version: Version, asked: list[NewSpec]) -> Version:
        _require_undeployed(version)
        admission.require_runnable(version.definition)
        clusters = await self._icms.clusters_open_to(version.account)
        specs = [
            admission.admit(f"deploymentSpecifications[{n}]", spec, version.definition, clusters)
            for n, spec in enumerate(asked)
        ]
        specs = await self._charts.admit(version, with_one_policy(specs))
        now = self._clock()
        deployment = Deployment(id=uuid4(), specs=specs, created_at=now, updated_at=now)
        await self._store.index(version)
        await self._store.rollouts.insert(
            Rollout(
                bucket=bucket_of(deployment.id),
                deployment_id=deployment.id,
                account=version.account,
                function_id=version.function_id,
                version_id=version.id,
                workload_ids=[spec.gpu_specification_id for spec in specs],
                created_at=now,
            )
        )

        def deploy(current: Version) -> Version:
            _require_undeployed(current)
            return current.changed(deployment=deployment, status=first_status(specs))

        return await self._change(version, deploy)

    async def find(self, caller: Principal, deployment_id: UUID) -> Version:
        """Return the version that has this deployment, if the caller may access it."""
        rollout = await self._store.rollout(deployment_id)
        if rollout and rollout.account == caller.account:
            caller.require_cover(rollout.function_id, rollout.version_id)
            version = await self._store.get(rollout.account, rollout.function_id, rollout.version_id)
            if version.deployment and version.deployment.id == deployment_id:
                return version
        raise NotFound(f"There is no deployment {deployment_id}.")

    async def deployed(self, caller: Principal) -> list[Version]:
        """Return the caller's deployed versions, except those that are draining."""
        versions = [
            it for it in await self._store.versions.list(caller.account) if caller.covers(it.function_id, it.id)
        ]
        return [version for version in versions if version.deployment and not version.deployment.draining]

    async def usage(self, caller: Principal) -> GpuUsage:
        bounds = [
            Bounds(spec.placement, spec.min_instances, spec.max_instances)
            for version in await self.deployed(caller)
            for spec in deployment_of(version).specs
        ]
        return GpuUsage.of(bounds, await self._icms.clusters_open_to(caller.account))

    async def adjust(self, version: Version, changes: Mapping[UUID, Mapping[str, Any]]) -> Version:
        """Change fields of a deployment's GPU specifications. `changes` holds the new values by specification id."""

        def adjust(current: Version) -> Version:
            deployment = deployment_of(current)
            if unknown := changes.keys() - {spec.gpu_specification_id for spec in deployment.specs}:
                raise NotFound(f"The deployment has no GPU specification {unknown.pop()}.")
            if current.status in (FunctionStatus.ERROR, FunctionStatus.INACTIVE):
                raise Invalid(f"A deployment cannot be changed while its function is {current.status}.")
            specs = adjusted(deployment.specs, changes)
            updated = deployment.changed(specs=specs, generation=deployment.generation + 1, updated_at=self._clock())
            return current.changed(deployment=updated)

        return await self._change(version, adjust)

    async def replace(self, version: Version, given: list[SpecReplacement]) -> Version:
        specs = {spec.gpu_specification_id: spec for spec in deployment_of(version).specs}
        only = next(iter(specs)) if len(specs) == 1 else None
        by_id = {replacement.gpu_specification_id or only: replacement for replacement in given}
        if len(given) != len(specs) or by_id.keys() != specs.keys():
            raise Invalid("deploymentSpecifications must list each specification once, by gpuSpecificationId.")
        return await self.adjust(version, {id: _replaced_fields(spec, by_id[id]) for id, spec in specs.items()})

    async def undeploy(self, version: Version, *, graceful: bool) -> Version:
        """Remove a version's deployment. If `graceful`, its instances run until no call is queued or running."""

        def undeploy(current: Version) -> Version:
            draining = deployment_of(current).changed(draining=True, updated_at=self._clock())
            keep = graceful and current.status is not FunctionStatus.ERROR
            return current.changed(status=FunctionStatus.INACTIVE, deployment=draining if keep else None)

        undeployed = await self._store.change(version, undeploy)
        self._on_change(version)
        return undeployed

    async def keep_warm(self, version: Version, duration: timedelta) -> Version:
        """Keep an instance of a version that has no traffic share for `duration`, and then undeploy the version."""
        if await self._store.has_traffic(version):
            raise Invalid("keepWarm is for a version to which the traffic split gives no share.")

        def keep_warm(current: Version) -> Version:
            deployment = deployment_of(current)
            if current.status in (FunctionStatus.ERROR, FunctionStatus.INACTIVE):
                raise Invalid(f"A version cannot be kept warm while it is {current.status}.")
            return current.changed(deployment=deployment.kept_warm(self._clock() + duration))

        return await self._change(version, keep_warm)

    async def _change(self, version: Version, change: Callable[[Version], Version]) -> Version:
        changed = await self._store.change(version, change)
        self._on_change(changed)
        return changed


def _require_undeployed(version: Version) -> None:
    if version.deployment:
        state = "still draining" if version.deployment.draining else version.status
        raise Invalid(f"Version {version.id} already has a deployment ({state}). Delete that first.")


def _replaced_fields(spec: GpuSpec, given: SpecReplacement) -> dict[str, Any]:
    if (given.backend or None, set(given.clusters or ())) != (spec.backend, set(spec.clusters or ())):
        raise Invalid("backend and clusters must stay as they were deployed.")
    return {
        "min_instances": given.min_instances,
        "max_instances": given.max_instances,
        "max_request_concurrency": given.max_request_concurrency or spec.max_request_concurrency,
    }
