"""A function's live state, as a rollout sees it.

All rollout state is stored in the control plane, so any machine can resume an interrupted rollout.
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
"""The placeholder id in a plan for the version that the plan will register."""

Specs = list[GpuSpecFields]
Weights = dict[UUID, int]


def canonical_specs(specs: Sequence[GpuSpecFields]) -> Specs:
    """Normalise specifications to their stored form, without server-set fields, so that equivalent ones are equal."""
    stripped = [
        GpuSpecFields.from_request(spec, **{name: None for name, value in spec if value in ([], "")}) for spec in specs
    ]
    return with_shared_autoscaling(stripped)  # type: ignore[arg-type, return-value] # It uses only these fields.


def differing_fields(first: BaseModel, second: BaseModel) -> list[str]:
    """Return the names of the fields whose values differ between two models."""
    left, right = first.model_dump(exclude_none=True), second.model_dump(exclude_none=True)
    return [name for name in left | right if left.get(name) != right.get(name)]


def differing_spec_fields(left: Specs, right: Specs) -> list[str]:
    """Return the names of the fields that differ between two lists of specifications. GPU names ignore case."""
    if len(left) != len(right):
        return ["deploymentSpecifications"]
    pairs = zip(map(_upper_cased, left), map(_upper_cased, right), strict=True)
    return list(dict.fromkeys(name for pair in pairs for name in differing_fields(*pair)))


def _upper_cased(spec: GpuSpecFields) -> GpuSpecFields:
    return spec.changed(gpu=spec.gpu.upper(), instance_type=spec.instance_type.upper())


class RolloutStage(StrEnum):
    """A version's role in an unfinished rollout. A rollout that has stopped at a canary counts as unfinished."""

    ARRIVING = "arriving"
    """A deploy is bringing the version into service."""
    RETURNING = "returning"
    """A rollback is bringing the version back into service."""
    LEAVING = "leaving"
    """The version is being retired."""


class RolloutAnnotation(ExtensibleModel):
    """The rollout state that is stored in a version's annotations."""

    secrets: str | None = None
    """The fingerprint of the version's secrets."""
    specs: Specs | None = None
    """The version's intended specifications, for when it is undeployed or a rollout has temporarily changed them."""
    replaces: UUID | None = None
    """The version that this one replaced, to which `fnplane rollback` returns."""
    stage: RolloutStage | None = None
    """The version's role in an unfinished rollout."""
    fallback: UUID | None = None
    """The version that serves if this version's rollout fails."""

    def without_rollout(self) -> "RolloutAnnotation":
        return self.changed(stage=None, fallback=None)


@dataclass(frozen=True)
class VersionState:
    """One version's definition, deployment and rollout annotation."""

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
        """The version's live specifications or, if it is undeployed or in a rollout, those in its annotation."""
        return self.specs if self.specs and not self.stage else self.annotation.specs or []


@dataclass(frozen=True)
class FunctionState:
    """A function's versions and traffic split."""

    id: UUID | None = None
    """The function's id, or None if it is not registered yet."""
    versions: dict[UUID, VersionState] = field(default_factory=dict)
    """The versions that a plan could involve, oldest first."""
    weights: Weights = field(default_factory=dict)
    previous: Weights = field(default_factory=dict)

    def get(self, version_id: UUID | None) -> VersionState | None:
        return self.versions.get(version_id) if version_id else None

    @property
    def shares(self) -> Weights:
        """The percentage of calls for each deployed version that gets any. Without a split, all get equal shares."""
        deployed = [id for id, version in self.versions.items() if version.is_deployed]
        return to_percentages({id: self.weights.get(id, 0) if self.weights else 1 for id in deployed})

    @property
    def in_use(self) -> list[VersionState]:
        """The versions that receive calls or take part in a rollout.

        This includes a canary's fallback while it is deployed, even after its share has been removed.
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
        """The serving version with the largest share, preferring one that is not being rolled out."""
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
