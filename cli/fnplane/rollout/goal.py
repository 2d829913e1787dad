"""Chooses the version that should serve after a deploy or a rollback."""

from dataclasses import dataclass, field
from uuid import UUID

from fnplane.client import Invalid
from fnplane.rollout import fingerprint
from fnplane.rollout.state import (
    NEW,
    Function,
    Memo,
    Specs,
    Stage,
    Version,
    Weights,
    canonical,
    differences,
    spec_differences,
)
from fnplane.rollout.steps import short
from fnplane.rollout.wish import Wish
from fnplane_api.deployments.model import SpecFields
from fnplane_api.deployments.schemas import SpecPatch
from fnplane_api.functions.model import Definition
from fnplane_core.workloads import PROCESS_SCHEME

_PATCHED = {field.alias for field in SpecPatch.model_fields.values()}
_DEFAULT = SpecFields(gpu="CPU", instance_type="NCP.CPU_1x", min_instances=0, max_instances=1)


@dataclass(frozen=True)
class Goal:
    """The version that a rollout should end with, and the definition and specifications that it should have."""

    version: Version
    definition: Definition
    specs: Specs
    stage: Stage
    changes: list[str] = field(default_factory=list)
    """The names of the fields that differ from the version that is serving now."""


def fixed(definition: Definition) -> Definition:
    """Return a definition without the fields that can be changed on an existing version."""
    models = [
        it.changed(llm_config=it.llm_config and it.llm_config.changed(routing_method=None, token_rate_limit=None))
        for it in definition.models or ()
    ]
    return definition.changed(
        tags=None, rate_limit=None, llm_invocation_config=None, annotations=None, models=models or None
    )


def of_wish(function: Function, wish: Wish) -> Goal:
    """Return the goal for a deploy: an existing version that matches the desired state, or else a new version."""
    stable, shares = function.stable, function.shares
    specs = wish.specs or (stable and stable.own_specs) or canonical([_DEFAULT])
    by_likelihood = sorted(function.versions.values(), key=lambda it: (it.id in shares, it.is_deployed))
    version = next((it for it in reversed(by_likelihood) if _is_meant(it, wish, specs)), None)
    if version is None:
        version = Version(NEW, wish.definition, memo=Memo(secrets=fingerprint.fingerprint(wish.secrets)))
    return Goal(version, wish.definition, specs, Stage.ARRIVING, _changes(stable, version, wish, specs))


def _is_meant(version: Version, wish: Wish, specs: Specs) -> bool:
    """Return whether a version has the desired state, or can be updated to it in place."""
    return (
        not differences(fixed(version.definition), fixed(wish.definition))
        and _PATCHED.issuperset(spec_differences(version.specs or version.own_specs or specs, specs))
        and _has_its_secrets(version, wish)
    )


def _has_its_secrets(version: Version, wish: Wish) -> bool:
    return version.secret_names == wish.secrets.keys() and fingerprint.matches(wish.secrets, version.memo.secrets)


def _changes(stable: Version | None, meant: Version, wish: Wish, specs: Specs) -> list[str]:
    if stable is None:
        return []
    names = differences(stable.definition, wish.definition) + spec_differences(stable.own_specs, specs)
    if wish.code and (stable.definition.container_image or "").startswith(PROCESS_SCHEME):
        names = ["code" if name == "containerImage" else name for name in names]
    return names if stable is meant or _has_its_secrets(stable, wish) else [*names, "secrets"]


def of_rollback(function: Function, to: UUID | None = None) -> Goal | Weights:
    """Return the goal for a rollback, or just the previous weights if the last change was only to the split."""
    coming = [it for it in reversed(function.versions.values()) if it.is_coming]
    if to:
        return _returning(function, to)
    if returning := [it for it in coming if it.stage is Stage.RETURNING]:
        return _returning(function, returning[0].id)
    if fallback := next((it.memo.fallback for it in coming if it.memo.fallback), None):
        return _returning(function, fallback)
    earlier = [function.get(id) for id, percent in function.previous.items() if percent]
    if earlier and all(it and it.is_deployed and not it.is_kept_warm for it in earlier):
        return function.previous
    serving = function.stable or function.get(_heaviest(function.weights))
    if serving and serving.memo.replaces:
        return _returning(function, serving.memo.replaces)
    if serving and not serving.memo.specs and (before := _heaviest(function.previous)) not in (None, serving.id):
        return _returning(function, before)
    raise Invalid("No version served before this one. Name another with --to.")


def _heaviest(weights: Weights) -> UUID | None:
    return max(weights, key=weights.__getitem__, default=None)


def _returning(function: Function, version_id: UUID | None) -> Goal:
    version, stable = function.get(version_id), function.stable
    if version is None:
        raise Invalid(f"The version to go back to, {version_id}, has been deleted. Name another with --to.")
    specs = version.own_specs or (stable and stable.own_specs)
    if not specs:
        raise Invalid(f"How {short(version.id)} was deployed is not known. Give its description to `fnplane deploy`.")
    return Goal(version, version.definition, specs, Stage.RETURNING)
