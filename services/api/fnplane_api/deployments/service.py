"""Deploying, changing and undeploying. Each writes what is wanted; the rollout loop makes it so."""

from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID, uuid4

from fnplane_api.deployments import admission, model
from fnplane_api.deployments.model import Deployment, GpuSpec
from fnplane_api.deployments.schemas import NewSpec, SpecReplacement
from fnplane_api.functions.model import as_path
from fnplane_api.store import Rollout, Version, VersionStore
from fnplane_core.clients.api import FunctionStatus, Route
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
        self, store: VersionStore, icms: IcmsClient, on_change: Callable[[Version], None], clock: Clock
    ) -> None:
        self._store = store
        self._icms = icms
        self._on_change = on_change
        self._clock = clock

    async def deploy(self, version: Version, asked: list[NewSpec]) -> Version:
        _require_undeployed(version)
        admission.require_runnable(version.definition)
        clusters = await self._icms.clusters_open_to(version.account)
        specs = [admission.admit(f"deploymentSpecifications[{n}]", spec, clusters) for n, spec in enumerate(asked)]
        specs = model.with_one_policy(specs)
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
            return current.changed(deployment=deployment, status=model.first_status(specs))

        return await self._change(version, deploy)

    async def find(self, caller: Principal, deployment_id: UUID) -> Version:
        rollout = await self._store.rollout(deployment_id)
        if rollout and rollout.account == caller.account:
            caller.require_cover(rollout.function_id, rollout.version_id)
            version = await self._store.get(rollout.account, rollout.function_id, rollout.version_id)
            if version.deployment and version.deployment.id == deployment_id:
                return version
        raise NotFound(f"There is no deployment {deployment_id}.")

    async def adjust(self, version: Version, changes: Mapping[UUID, Mapping[str, Any]]) -> Version:
        """Change fields of the GPU specifications with these ids."""

        def adjust(current: Version) -> Version:
            deployment = deployment_of(current)
            if unknown := changes.keys() - {spec.gpu_specification_id for spec in deployment.specs}:
                raise NotFound(f"The deployment has no GPU specification {unknown.pop()}.")
            if current.status in (FunctionStatus.ERROR, FunctionStatus.INACTIVE):
                raise Invalid(f"A deployment cannot be changed while its function is {current.status}.")
            specs = model.adjusted(deployment.specs, changes)
            adjusted = deployment.changed(specs=specs, generation=deployment.generation + 1, updated_at=self._clock())
            return current.changed(deployment=adjusted)

        return await self._change(version, adjust)

    async def replace(self, version: Version, given: list[SpecReplacement]) -> Version:
        specs = {spec.gpu_specification_id: spec for spec in deployment_of(version).specs}
        only = next(iter(specs)) if len(specs) == 1 else None
        by_id = {replacement.gpu_specification_id or only: replacement for replacement in given}
        if len(given) != len(specs) or by_id.keys() != specs.keys():
            raise Invalid("deploymentSpecifications must give each of the deployment's once, by gpuSpecificationId.")
        return await self.adjust(version, {id: _replaced_fields(spec, by_id[id]) for id, spec in specs.items()})

    async def undeploy(self, version: Version, *, graceful: bool) -> Version:
        """A graceful one keeps its instances until no call is queued or running."""

        def undeploy(current: Version) -> Version:
            draining = deployment_of(current).changed(draining=True, updated_at=self._clock())
            keep = graceful and current.status is not FunctionStatus.ERROR
            return current.changed(status=FunctionStatus.INACTIVE, deployment=draining if keep else None)

        undeployed = await self._store.change(version, undeploy)
        self._on_change(version)
        return undeployed

    async def routes(self, function_id: UUID) -> list[Route]:
        return [
            Route(
                function_id=function_id,
                version_id=version.id,
                account=version.account,
                status=version.status,
                inference_url=as_path(version.definition.inference_url),
                rate_limit=version.definition.rate_limit,
                keeps_instances=version.status is FunctionStatus.ACTIVE
                and any(spec.min_instances for spec in version.deployment.specs),
                draining=version.deployment.draining,
                failure=version.deployment.failure,
            )
            for version in await self._store.of_function(function_id)
            if version.deployment
        ]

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
