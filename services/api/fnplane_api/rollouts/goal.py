"""Chooses the version that should serve after a deploy or a rollback."""

from collections.abc import Collection
from dataclasses import dataclass
from uuid import UUID

from fnplane_api.rollouts.state import (
    NEW_VERSION_ID,
    FunctionState,
    Specs,
    VersionSettings,
    VersionState,
    Weights,
    canonical_specs,
    differ_only_in_adjustable_fields,
    differing_fields,
    version_label,
)
from fnplane_api.versions.rollout_state import RolloutStage
from fnplane_contracts.api.deployments import GpuSpecFields
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.errors import Invalid

_DEFAULT_SPEC = GpuSpecFields(gpu="CPU", instance_type="NCP.CPU_1x", min_instances=0, max_instances=1)


@dataclass(frozen=True)
class RolloutGoal:
    """The intended result of a deploy or rollback.

    It names the version that should serve the function's calls, with the settings and the deployment specifications
    that this version should have.
    """

    version: VersionState
    settings: VersionSettings
    specs: Specs
    stage: RolloutStage


def immutable_part(definition: FunctionDefinition) -> FunctionDefinition:
    """Return the part of a function's definition that can be changed only by creating a new version."""
    models = [
        model.changed(
            llm_config=model.llm_config and model.llm_config.changed(routing_method=None, token_rate_limit=None)
        )
        for model in definition.models or ()
    ]
    return definition.changed(
        tags=None, rate_limit=None, llm_invocation_config=None, annotations=None, models=models or None
    )


def default_specs(function: FunctionState, version: VersionState | None = None) -> Specs:
    """Return the specifications for a deploy that gives none: the version's own, the serving version's, or a CPU's."""
    known = (other.intended_specs for other in (version, function.stable, function.undeployed) if other)
    return next(filter(None, known), canonical_specs([_DEFAULT_SPEC]))


def can_run_with(version: VersionState, specs: Specs) -> bool:
    """Return whether a version's specifications, if it has any, differ only in what can be changed in place."""
    return differ_only_in_adjustable_fields(version.specs or version.intended_specs or specs, specs)


def goal_for_deploy(
    function: FunctionState, identical: Collection[UUID], settings: VersionSettings, specs: Specs
) -> RolloutGoal:
    """Choose the version that should serve after a deploy.

    `identical` has the ids of the versions whose secrets and immutable definition are the requested ones. One of them
    is reused if it can be. Otherwise the goal is a new version.
    """
    shares = function.shares
    reusable = [it for it in reversed(function.versions.values()) if it.id in identical and can_run_with(it, specs)]
    version = max(reusable, key=lambda it: (it.id in shares, it.is_deployed), default=None)
    return RolloutGoal(version or VersionState(NEW_VERSION_ID, settings), settings, specs, RolloutStage.ARRIVING)


def changed_fields(before: FunctionDefinition, after: FunctionDefinition) -> list[str]:
    """Return the names of the fields in which two definitions differ, with `code` and `requirements` for a bundle."""
    names = differing_fields(before.changed(annotations=None), after.changed(annotations=None))
    if "bundle" not in names:
        return names
    parts = differing_fields(before.bundle, after.bundle) if before.bundle and after.bundle else ["digest"]
    names.remove("bundle")
    return [*("code" if part == "digest" else "requirements" for part in parts), *names]


def goal_for_rollback(function: FunctionState, to: UUID | None = None) -> RolloutGoal | Weights:
    """Decide what a rollback should restore. Raise `Invalid` if there is nothing to restore.

    Usually the result is a `RolloutGoal` for the version `to` or, by default, for the version that served before. If
    `to` is None and the last change only moved traffic between deployed versions, the result is instead each version's
    previous percentage of the calls.
    """
    incoming = [version for version in reversed(function.versions.values()) if version.is_incoming]
    if to:
        return _goal_to_restore(function, to)
    if returning := [version for version in incoming if version.stage is RolloutStage.RETURNING]:
        return _goal_to_restore(function, returning[0].id)
    if fallback := next((version.state.fallback for version in incoming if version.state.fallback), None):
        return _goal_to_restore(function, fallback)
    if undeployed := function.undeployed:
        return _goal_to_restore(function, undeployed.id)
    earlier = [function.get(id) for id, percent in function.previous.items() if percent]
    if earlier and all(version and version.is_deployed and not version.is_kept_warm for version in earlier):
        return function.previous
    serving = function.stable or function.get(_largest_share(function.weights))
    if serving and serving.state.replaces:
        return _goal_to_restore(function, serving.state.replaces)
    if (
        serving
        and not serving.state.specs
        and (previous_id := _largest_share(function.previous)) not in (None, serving.id)
    ):
        return _goal_to_restore(function, previous_id)
    raise Invalid("No version served before this one. Name another with --to.")


def _largest_share(weights: Weights) -> UUID | None:
    return max(weights, key=weights.__getitem__, default=None)


def _goal_to_restore(function: FunctionState, version_id: UUID | None) -> RolloutGoal:
    version, stable = function.get(version_id), function.stable
    if version is None:
        raise Invalid(f"The version to go back to, {version_id}, has been deleted. Name another with --to.")
    specs = version.intended_specs or (stable and stable.intended_specs)
    if not specs:
        raise Invalid(
            f"How {version_label(version.id)} was deployed is not known. Give its description to `fnplane deploy`."
        )
    return RolloutGoal(version, version.settings, specs, RolloutStage.RETURNING)
