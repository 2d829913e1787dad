"""Deploys, changes and undeploys versions.

Each operation only stores the desired state. A background loop, `DeploymentReconciler`, then has the `icms` service
start or stop instances to match.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import UUID, uuid4

from fnplane_api.deployments import admission
from fnplane_api.deployments.admission import ChartDeployAdmission
from fnplane_api.deployments.model import initial_status
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.store import DeploymentIndex, FunctionVersion, VersionStore
from fnplane_contracts.api.deployments import (
    GpuSpec,
    GpuSpecReplacement,
    NewGpuSpec,
    with_shared_autoscaling,
    with_spec_changes,
)
from fnplane_contracts.errors import DomainError, Invalid, NotFound
from fnplane_contracts.gpu_usage import GpuUsage, InstanceBounds
from fnplane_contracts.images import ImagePin, TagLookupResult
from fnplane_contracts.routing import FunctionStatus
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal
from fnplane_core.service.image_resolver import ImageResolver
from fnplane_core.store import bucket_of


def deployment_of(version: FunctionVersion) -> Deployment:
    """Return a version's deployment, or raise `NotFound` if the version is not deployed."""
    if version.deployment is None:
        raise NotFound(f"Version {version.id} is not deployed.")
    return version.deployment


class DeploymentService:
    """Validates deployment requests, and stores the desired state in the version's record."""

    def __init__(
        self,
        store: VersionStore,
        icms: IcmsClient,
        charts: ChartDeployAdmission,
        images: ImageResolver,
        secrets: FunctionSecrets,
        on_change: Callable[[FunctionVersion], None],
        clock: Clock,
    ) -> None:
        self._store = store
        self._icms = icms
        self._charts = charts
        self._images = images
        self._secrets = secrets
        self._on_change = on_change
        self._clock = clock

    async def deploy(
        self, version: FunctionVersion, requested: list[NewGpuSpec], *, keep_image: bool
    ) -> FunctionVersion:
        """Deploy a version. With `keep_image`, it runs the image of its last deployment, if that is known."""
        _require_undeployed(version)
        admission.require_runnable(version.definition)
        clusters = await self._icms.clusters_open_to(version.account)
        specs = [
            admission.admit(f"deploymentSpecifications[{index}]", spec, version.definition, clusters)
            for index, spec in enumerate(requested)
        ]
        specs = await self._charts.admit(version, with_shared_autoscaling(specs))
        pins, resolved = version.image_pins if keep_image else [], TagLookupResult()
        if not pins:
            resolved = await self._images.resolve(version.account, version.definition.container_image or "")
            pins = (
                [ImagePin(digest=resolved.digest)] if resolved.digest else []
            )  # Otherwise the first instance decides.
        await self._secrets.prepare_to_serve(version)
        now = self._clock()
        deployment = Deployment(
            id=uuid4(), specs=specs, created_at=now, updated_at=now, pins_per_cluster=resolved.is_disabled
        )
        await self._store.index_owner(version)
        await self._store.deployment_index.insert(
            DeploymentIndex(
                bucket=bucket_of(deployment.id),
                deployment_id=deployment.id,
                account=version.account,
                function_id=version.function_id,
                version_id=version.id,
                workload_ids=[spec.gpu_specification_id for spec in specs],
                created_at=now,
            )
        )

        def deploy(current: FunctionVersion) -> FunctionVersion:
            _require_undeployed(current)
            return current.changed(deployment=deployment, status=initial_status(specs), image_pins=pins)

        deployed = await self._change(version, deploy)
        with suppress(DomainError):  # This catches a secret that was set while the version was not yet deployed.
            await self._secrets.prepare_to_serve(deployed)
        return deployed

    async def find(self, caller: Principal, deployment_id: UUID) -> FunctionVersion:
        """Return the version that has this deployment, if the caller may access it."""
        entry = await self._store.deployment_entry(deployment_id)
        if entry and entry.account == caller.account:
            caller.require_covers(entry.function_id, entry.version_id)
            version = await self._store.get(entry.account, entry.function_id, entry.version_id)
            if version.deployment and version.deployment.id == deployment_id:
                return version
        raise NotFound(f"There is no deployment {deployment_id}.")

    async def list_deployed(self, caller: Principal) -> list[FunctionVersion]:
        """Return the caller's deployed versions, except those still finishing calls after a graceful undeploy."""
        versions = [
            version
            for version in await self._store.versions.list(caller.account)
            if caller.covers(version.function_id, version.id)
        ]
        return [version for version in versions if version.deployment and not version.deployment.draining]

    async def usage(self, caller: Principal) -> GpuUsage:
        bounds = [
            InstanceBounds(spec.placement, spec.min_instances, spec.max_instances)
            for version in await self.list_deployed(caller)
            for spec in deployment_of(version).specs
        ]
        return GpuUsage.of(bounds, await self._icms.clusters_open_to(caller.account))

    async def adjust(self, version: FunctionVersion, changes: Mapping[UUID, Mapping[str, Any]]) -> FunctionVersion:
        """Change fields of a deployment's GPU specifications. `changes` holds the new values by specification id."""

        def adjust(current: FunctionVersion) -> FunctionVersion:
            deployment = deployment_of(current)
            if unknown := changes.keys() - {spec.gpu_specification_id for spec in deployment.specs}:
                raise NotFound(f"The deployment has no GPU specification {unknown.pop()}.")
            if current.status in (FunctionStatus.ERROR, FunctionStatus.INACTIVE):
                raise Invalid(f"A deployment cannot be changed while its function is {current.status}.")
            specs = with_spec_changes(deployment.specs, changes)
            updated = deployment.changed(specs=specs, generation=deployment.generation + 1, updated_at=self._clock())
            return current.changed(deployment=updated)

        return await self._change(version, adjust)

    async def replace(self, version: FunctionVersion, replacements: list[GpuSpecReplacement]) -> FunctionVersion:
        """Replace the minimum and maximum instance counts and the concurrency of every GPU specification.

        `replacements` must list each of the deployment's specifications exactly once.
        """
        specs = {spec.gpu_specification_id: spec for spec in deployment_of(version).specs}
        only_id = next(iter(specs)) if len(specs) == 1 else None
        by_id = {replacement.gpu_specification_id or only_id: replacement for replacement in replacements}
        if len(replacements) != len(specs) or by_id.keys() != specs.keys():
            raise Invalid("deploymentSpecifications must list each specification once, by gpuSpecificationId.")
        return await self.adjust(version, {id: _replaced_fields(spec, by_id[id]) for id, spec in specs.items()})

    async def undeploy(self, version: FunctionVersion, *, graceful: bool) -> FunctionVersion:
        """Remove a version's deployment. If `graceful`, its instances run until no call is queued or running."""

        def undeploy(current: FunctionVersion) -> FunctionVersion:
            draining = deployment_of(current).changed(draining=True, updated_at=self._clock())
            keep = graceful and current.status is not FunctionStatus.ERROR
            return current.changed(status=FunctionStatus.INACTIVE, deployment=draining if keep else None)

        undeployed = await self._store.change(version, undeploy)
        self._on_change(version)
        return undeployed

    async def keep_warm(self, version: FunctionVersion, duration: timedelta) -> FunctionVersion:
        """Schedule the version to be undeployed after `duration`, and keep an instance running until then.

        This is allowed only for a version that gets 0% of the function's traffic split.
        """
        if await self._store.has_traffic(version):
            raise Invalid("keepWarm is for a version to which the traffic split gives no share.")

        def keep_warm(current: FunctionVersion) -> FunctionVersion:
            deployment = deployment_of(current)
            if current.status in (FunctionStatus.ERROR, FunctionStatus.INACTIVE):
                raise Invalid(f"A version cannot be kept warm while it is {current.status}.")
            return current.changed(deployment=deployment.with_warm_until(self._clock() + duration))

        return await self._change(version, keep_warm)

    async def cancel_undeploy(
        self, version: FunctionVersion, changes: Mapping[UUID, Mapping[str, Any]]
    ) -> FunctionVersion:
        """Keep a version deployed that is draining or being kept warm, and apply `changes` as `adjust` does."""

        def cancel_undeploy(current: FunctionVersion) -> FunctionVersion:
            deployment = deployment_of(current)
            specs = with_spec_changes(deployment.specs, changes)
            kept = deployment.with_warm_until(None).changed(draining=False, specs=specs, updated_at=self._clock())
            return current.changed(
                deployment=kept, status=FunctionStatus.ACTIVE if deployment.draining else current.status
            )

        return await self._change(version, cancel_undeploy)

    async def _change(
        self, version: FunctionVersion, change: Callable[[FunctionVersion], FunctionVersion]
    ) -> FunctionVersion:
        changed = await self._store.change(version, change)
        self._on_change(changed)
        return changed


def _require_undeployed(version: FunctionVersion) -> None:
    if version.deployment:
        state = "still draining" if version.deployment.draining else version.status
        raise Invalid(f"Version {version.id} already has a deployment ({state}). Delete that first.")


def _replaced_fields(spec: GpuSpec, replacement: GpuSpecReplacement) -> dict[str, Any]:
    if (replacement.backend or None, set(replacement.clusters or ())) != (spec.backend, set(spec.clusters or ())):
        raise Invalid("backend and clusters must stay as they were deployed.")
    return {
        "min_instances": replacement.min_instances,
        "max_instances": replacement.max_instances,
        "max_request_concurrency": replacement.max_request_concurrency or spec.max_request_concurrency,
    }
