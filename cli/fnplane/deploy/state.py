"""The parts of a function's live state that a rollout (a deploy or a rollback) needs.

A rollout stores all of its progress in the control plane, so any machine can resume an interrupted rollout.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from uuid import UUID

from pydantic import BaseModel

from fnplane_contracts.api.deployments import GpuSpecFields, with_shared_autoscaling
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.routing import FunctionStatus

NEW_VERSION_ID = UUID(int=0)
"""The placeholder id by which a deploy's steps refer to a new version that is not registered yet."""

Specs = list[GpuSpecFields]
Weights = dict[UUID, int]


def canonical_specs(specs: Sequence[GpuSpecFields]) -> Specs:
    """Normalise deployment specifications, so that equivalent ones compare equal.

    The result has the form in which the control plane stores them, but without the fields that the server sets.
    """
    stripped = [
        GpuSpecFields.from_request(spec, **{name: None for name, value in spec if value in ([], "")}) for spec in specs
    ]
    return with_shared_autoscaling(stripped)  # type: ignore[arg-type, return-value] # It uses only these fields.


def differing_fields(first: BaseModel, second: BaseModel) -> list[str]:
    """Return the names of the fields whose values differ between two models."""
    left, right = first.model_dump(exclude_none=True), second.model_dump(exclude_none=True)
    return [name for name in left | right if left.get(name) != right.get(name)]


def differing_spec_fields(left: Specs, right: Specs) -> list[str]:
    """Return the names of the fields that differ between two lists of deployment specifications.

    The lists are compared item by item. If their lengths differ, the result is `["deploymentSpecifications"]`. GPU and
    instance type names are compared without regard to case.
    """
    if len(left) != len(right):
        return ["deploymentSpecifications"]
    pairs = zip(map(_upper_cased, left), map(_upper_cased, right), strict=True)
    return list(dict.fromkeys(name for pair in pairs for name in differing_fields(*pair)))


def _upper_cased(spec: GpuSpecFields) -> GpuSpecFields:
    return spec.changed(gpu=spec.gpu.upper(), instance_type=spec.instance_type.upper())


class RolloutStage(StrEnum):
    """A version's role in a deploy or rollback that has not finished.

    A deploy with `--canary` counts as unfinished until the canary is promoted or abandoned.
    """

    ARRIVING = "arriving"
    """A deploy is bringing the version into service."""
    RETURNING = "returning"
    """A rollback is bringing the version back into service."""
    LEAVING = "leaving"
    """The version is being retired."""


class RolloutAnnotation(ExtensibleModel):
    """The progress of a deploy or rollback, saved as an annotation on a function version."""

    secrets: str | None = None
    """A salted hash of the secrets with which the version was created.

    A later deploy compares its own secrets against this hash, to decide whether it can reuse the version.
    """
    specs: Specs | None = None
    """The deployment specifications (instance types and counts) that the version is meant to run with.

    They are saved here because the live ones are lost when the version is undeployed, and may be changed temporarily
    during a rollout.
    """
    replaces: UUID | None = None
    """The version that this one replaced, to which `fnplane rollback` returns."""
    stage: RolloutStage | None = None
    """Whether an unfinished deploy or rollback is bringing this version into service, or retiring it."""
    fallback: UUID | None = None
    """The version that serves if this version's rollout fails."""

    def without_rollout(self) -> "RolloutAnnotation":
        return self.changed(stage=None, fallback=None)


@dataclass(frozen=True)
class VersionState:
    """The state of one function version: its definition, its deployment, and its saved rollout progress."""

    id: UUID
    definition: FunctionDefinition
    status: FunctionStatus = FunctionStatus.INACTIVE
    specs: Specs = field(default_factory=list)
    instances: int = 0
    """The number of instances that are starting or running."""
    is_kept_warm: bool = False
    secret_names: frozenset[str] = frozenset()
    annotation: RolloutAnnotation = field(default_factory=RolloutAnnotation)

    @property
    def is_deployed(self) -> bool:
        return self.status not in (FunctionStatus.INACTIVE, FunctionStatus.ERROR)

    @property
    def stage(self) -> RolloutStage | None:
        return self.annotation.stage

    @property
    def is_incoming(self) -> bool:
        return self.stage in (RolloutStage.ARRIVING, RolloutStage.RETURNING)

    @property
    def intended_specs(self) -> Specs:
        """The deployment specifications (instance types and counts) that the version is meant to run with.

        Normally these are the specifications of its current deployment. But an undeployed version has none, and an
        unfinished deploy or rollback may have changed them temporarily. In those two cases, this returns the copy that
        was saved earlier in an annotation on the version.
        """
        return self.specs if self.specs and not self.stage else self.annotation.specs or []


@dataclass(frozen=True)
class FunctionState:
    """A function's versions, and how its calls are divided between them."""

    id: UUID | None = None
    """The function's id, or None if it is not registered yet."""
    versions: dict[UUID, VersionState] = field(default_factory=dict)
    """The versions that a deploy or rollback might need, by id, oldest first. Other versions are left out."""
    weights: Weights = field(default_factory=dict)
    previous: Weights = field(default_factory=dict)

    def get(self, version_id: UUID | None) -> VersionState | None:
        return self.versions.get(version_id) if version_id else None

    @property
    def shares(self) -> Weights:
        """Each deployed version's percentage of the calls, by version id. Versions that get none are left out.

        If the function has no traffic split set, all deployed versions get equal shares.
        """
        deployed = [id for id, version in self.versions.items() if version.is_deployed]
        return to_percentages({id: self.weights.get(id, 0) if self.weights else 1 for id in deployed})

    @property
    def in_use(self) -> list[VersionState]:
        """The versions that receive calls, or that take part in an unfinished deploy or rollback.

        One version that takes part is the fallback: the old version that gets the calls back if the new one fails. The
        fallback is included for as long as it is deployed, even if it receives no calls now.
        """
        shares, fallbacks = (
            self.shares,
            {version.annotation.fallback for version in self.versions.values() if version.is_incoming},
        )
        return [
            version
            for version in self.versions.values()
            if version.id in shares or version.stage or (version.id in fallbacks and version.is_deployed)
        ]

    @property
    def stable(self) -> VersionState | None:
        """The function's main version: the one with the largest share of calls, or None if none is serving.

        A version that is still being rolled out, such as a canary, is chosen only if no other version is serving. A
        version whose status is DEPLOYING does not count as serving.
        """
        shares = self.shares
        serving = [
            version
            for version in map(self.versions.__getitem__, shares)
            if version.status is not FunctionStatus.DEPLOYING
        ]
        return max(reversed(serving), key=lambda version: (not version.is_incoming, shares[version.id]), default=None)


def to_percentages(parts: Weights) -> Weights:
    """Scale weights to whole percentages that sum to 100, omitting versions with a weight of zero."""
    total = sum(parts.values())
    percent = {id: 100 * part // total for id, part in parts.items() if part}
    if percent:
        percent[max(percent, key=percent.__getitem__)] += 100 - sum(percent.values())
    return percent
