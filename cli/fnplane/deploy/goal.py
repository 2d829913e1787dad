"""Chooses the version that should serve after a deploy or a rollback."""

from dataclasses import dataclass, field
from uuid import UUID

from fnplane.client import Invalid
from fnplane.deploy import fingerprint
from fnplane.deploy.desired_state import DesiredState
from fnplane.deploy.state import (
    NEW_VERSION_ID,
    FunctionState,
    RolloutAnnotation,
    RolloutStage,
    Specs,
    VersionState,
    Weights,
    canonical_specs,
    differing_fields,
    differing_spec_fields,
)
from fnplane.deploy.steps import version_label
from fnplane_contracts.api.deployments import GpuSpecFields, GpuSpecPatch
from fnplane_contracts.api.functions import FunctionDefinition

_PATCHABLE_FIELDS = {field.alias for field in GpuSpecPatch.model_fields.values()}
_DEFAULT_SPEC = GpuSpecFields(gpu="CPU", instance_type="NCP.CPU_1x", min_instances=0, max_instances=1)


@dataclass(frozen=True)
class RolloutGoal:
    """The intended result of a deploy or rollback.

    It names the version that should serve the function's calls, with the definition and the deployment specifications
    that this version should have.
    """

    version: VersionState
    definition: FunctionDefinition
    specs: Specs
    stage: RolloutStage
    changes: list[str] = field(default_factory=list)
    """The names of the fields in which the version being deployed differs from the one that is serving now.

    The list has `code` if the uploaded folder differs, `requirements` if its Python environment does, and `secrets` if
    the secrets do. It is empty for a rollback, and if no version is serving.
    """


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


def goal_for_deploy(function: FunctionState, desired: DesiredState) -> RolloutGoal:
    """Choose the version that should serve after a deploy, and return it as a `RolloutGoal`.

    An existing version is reused if it matches what the user asked for. Otherwise the goal is a new version.
    """
    stable, shares = function.stable, function.shares
    specs = desired.specs or (stable and stable.intended_specs) or canonical_specs([_DEFAULT_SPEC])
    by_preference = sorted(
        function.versions.values(), key=lambda candidate: (candidate.id in shares, candidate.is_deployed)
    )
    version = next((candidate for candidate in reversed(by_preference) if _matches(candidate, desired, specs)), None)
    if version is None:
        version = VersionState(
            NEW_VERSION_ID,
            desired.definition,
            annotation=RolloutAnnotation(secrets=fingerprint.fingerprint(desired.secrets)),
        )
    return RolloutGoal(
        version, desired.definition, specs, RolloutStage.ARRIVING, _changed_fields(stable, version, desired, specs)
    )


def _matches(version: VersionState, desired: DesiredState, specs: Specs) -> bool:
    """Return whether a deploy can reuse an existing version, instead of creating a new one.

    It can if the version has the requested secrets, and differs from what the user asked for only in settings that can
    be updated in place.
    """
    return (
        not differing_fields(immutable_part(version.definition), immutable_part(desired.definition))
        and _PATCHABLE_FIELDS.issuperset(differing_spec_fields(version.specs or version.intended_specs or specs, specs))
        and _secrets_match(version, desired)
    )


def _secrets_match(version: VersionState, desired: DesiredState) -> bool:
    return version.secret_names == desired.secrets.keys() and fingerprint.matches(
        desired.secrets, version.annotation.secrets
    )


def _changed_fields(
    stable: VersionState | None, target: VersionState, desired: DesiredState, specs: Specs
) -> list[str]:
    if stable is None:
        return []
    names = differing_fields(stable.definition, desired.definition) + differing_spec_fields(
        stable.intended_specs, specs
    )
    if "bundle" in names:
        before, after = stable.definition.bundle, desired.definition.bundle
        parts = differing_fields(before, after) if before and after else ["digest"]
        names.remove("bundle")
        names = [*("code" if part == "digest" else "requirements" for part in parts), *names]
    return names if stable is target or _secrets_match(stable, desired) else [*names, "secrets"]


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
    if fallback := next((version.annotation.fallback for version in incoming if version.annotation.fallback), None):
        return _goal_to_restore(function, fallback)
    earlier = [function.get(id) for id, percent in function.previous.items() if percent]
    if earlier and all(version and version.is_deployed and not version.is_kept_warm for version in earlier):
        return function.previous
    serving = function.stable or function.get(_largest_share(function.weights))
    if serving and serving.annotation.replaces:
        return _goal_to_restore(function, serving.annotation.replaces)
    if (
        serving
        and not serving.annotation.specs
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
    return RolloutGoal(version, version.definition, specs, RolloutStage.RETURNING)
