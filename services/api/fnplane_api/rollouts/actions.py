"""Takes the steps of a rollout that change something.

Every `api` replica may take the same step, and a slow one may try long after the rollout has moved on. Two rules make
that safe. A step that is already in effect writes nothing. And a step reads the row that it changes, then checks that
the rollout is still at this step, and then writes only if the row is unchanged.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from fnplane_api.deployments.service import DeploymentService, deployment_of
from fnplane_api.functions.service import FunctionService
from fnplane_api.rollouts import steps
from fnplane_api.rollouts.model import Rollout
from fnplane_api.rollouts.observer import FunctionObserver
from fnplane_api.rollouts.state import (
    NEW_VERSION_ID,
    Specs,
    canonical_specs,
    differ_only_in_adjustable_fields,
    differing_spec_fields,
)
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.traffic.service import with_weights
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_contracts.api.deployments import AdjustableSpecFields, GpuSpec, NewGpuSpec
from fnplane_contracts.api.rollouts import RolloutAction
from fnplane_contracts.errors import Invalid, NotFound

Fence = Callable[[], Awaitable[None]]
"""Raises `StaleRead` unless the rollout is still at the step that is being taken."""


class StaleRead(Exception):
    """A row has changed since it was read, so the decision must be made again."""


class FencedVersionStore(VersionStore):
    """A version store whose changes fail, instead of being retried, if the version has changed since it was read."""

    async def change(
        self, version: FunctionVersion, change: Callable[[FunctionVersion], FunctionVersion]
    ) -> FunctionVersion:
        changed = change(version)
        if stored := version if changed == version else await self.versions.replace(changed):
            return stored
        raise StaleRead


@dataclass(frozen=True)
class StepActions:
    """Applies a rollout's steps to the function's versions and traffic split. `deployments` must use `store`."""

    store: FencedVersionStore
    observer: FunctionObserver
    functions: FunctionService
    deployments: DeploymentService
    secrets: FunctionSecrets
    on_change: Callable[[FunctionVersion], None]

    async def take(self, step: steps.Action, account: str, rollout: Rollout, fence: Fence) -> None:
        """Take one step. Raise a `DomainError` if it is refused, or `StaleRead` if it must be tried again."""
        if isinstance(step, steps.SetTraffic):
            await self._set_traffic(step, account, rollout, fence)
            return
        id = NEW_VERSION_ID if isinstance(step, steps.RegisterVersion) else step.version
        if isinstance(step, steps.Deploy | steps.KeepWarm):
            await self.update_secrets(account, rollout, id)
        version = await self.version(account, rollout, id)
        await fence()
        match step:
            case steps.RegisterVersion() | steps.SaveState():
                await self.store.change(version, lambda current: current.with_rollout_state(step.state))
            case steps.Commit():
                await self.secrets.commit(version)
            case steps.UpdateSettings():
                definition = step.settings.applied_to(version.definition)
                self.on_change(await self.store.change(version, lambda current: current.changed(definition=definition)))
                siblings = await self.store.versions.list(account, rollout.function_id)
                await self.functions.apply_llm_settings(step.settings.shared, siblings)
            case steps.Deploy():
                is_going_back = rollout.action is RolloutAction.ROLLBACK or version.id != rollout.version_id
                await self._deploy(version, step, keep_image=is_going_back)
            case steps.Resize():
                await self._resize(version, step)
            case steps.Undeploy() if version.deployment and not (step.graceful and version.deployment.draining):
                await self.deployments.undeploy(version, graceful=step.graceful)
            case steps.KeepWarm():
                await self.deployments.keep_warm(version, step.duration)
            case steps.CancelKeepWarm() if version.deployment and version.deployment.warm_until:
                await self.deployments.cancel_undeploy(version, {})

    async def version(self, account: str, rollout: Rollout, id: UUID) -> FunctionVersion:
        if version := await self.store.versions.get(account, rollout.function_id, rollout.resolve(id)):
            return version
        raise NotFound(f"Version {rollout.resolve(id)} has been deleted.")

    async def update_secrets(self, account: str, rollout: Rollout, id: UUID) -> None:
        """Give a version that is about to serve the current value of each secret that has been replaced."""
        await self.secrets.bring_up_to_date(await self.version(account, rollout, id))

    async def _set_traffic(self, step: steps.SetTraffic, account: str, rollout: Rollout, fence: Fence) -> None:
        weights = {rollout.resolve(id): percent for id, percent in step.weights.items()}
        for id in weights:
            await self.update_secrets(account, rollout, id)
        versions = await self.store.versions.list(account, rollout.function_id)
        split = await self.store.split_of(rollout.function_id, versions)
        await fence()
        if not versions:
            raise NotFound("The function has been deleted.")
        if (changed := with_weights(split, weights, versions)) != split and not await self.store.splits.save(changed):
            raise StaleRead
        for version in versions:
            if version.deployment:
                self.on_change(version)

    async def _deploy(self, version: FunctionVersion, step: steps.Deploy, *, keep_image: bool) -> None:
        if version.deployment and version.deployment.draining:
            live = version.deployment.specs
            fits = differ_only_in_adjustable_fields(canonical_specs(live), step.specs)
            if fits and not await self.observer.is_on_silent_cluster(version.id):
                await self.deployments.cancel_undeploy(version, _changes(live, step.specs))
                return
            version = await self.deployments.undeploy(version, graceful=False)
        if version.deployment is None:
            await self.deployments.deploy(
                version, list(map(NewGpuSpec.from_request, step.specs)), keep_image=keep_image
            )

    async def _resize(self, version: FunctionVersion, step: steps.Resize) -> None:
        live = deployment_of(version).specs
        if len(live) != len(step.specs):
            raise Invalid("Somebody else has deployed it with other specifications.")
        if differing_spec_fields(canonical_specs(live), step.specs):
            await self.deployments.adjust(version, _changes(live, step.specs))


def _changes(live: list[GpuSpec], wanted: Specs) -> dict[UUID, dict[str, Any]]:
    return {
        spec.gpu_specification_id: new.fields_of(AdjustableSpecFields) for spec, new in zip(live, wanted, strict=True)
    }
