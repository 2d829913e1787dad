"""A function's live state, as a rollout sees it.

All rollout state is stored in the control plane, so any machine can resume an interrupted rollout.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from uuid import UUID

from pydantic import BaseModel

from fnplane_api.deployments.model import SpecFields, with_one_policy
from fnplane_api.functions.model import Definition
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.wire import Document

NEW = UUID(int=0)
"""The placeholder id in a plan for the version that the plan will register."""

Specs = list[SpecFields]
Weights = dict[UUID, int]


def canonical(specs: Sequence[SpecFields]) -> Specs:
    """Normalise specifications to their stored form, without server-set fields, so that equivalent ones are equal."""
    plain = [SpecFields.of_request(it, **{name: None for name, value in it if value in ([], "")}) for it in specs]
    return with_one_policy(plain)  # type: ignore[arg-type, return-value] # It uses only these fields.


def differences(one: BaseModel, other: BaseModel) -> list[str]:
    """Return the names of the fields whose values differ between two models."""
    ours, theirs = one.model_dump(exclude_none=True), other.model_dump(exclude_none=True)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def spec_differences(ours: Specs, theirs: Specs) -> list[str]:
    if len(ours) != len(theirs):
        return ["deploymentSpecifications"]
    pairs = zip(map(_in_one_case, ours), map(_in_one_case, theirs), strict=True)
    return list(dict.fromkeys(name for pair in pairs for name in differences(*pair)))


def _in_one_case(spec: SpecFields) -> SpecFields:
    return spec.changed(gpu=spec.gpu.upper(), instance_type=spec.instance_type.upper())


class Stage(StrEnum):
    """A version's role in an unfinished rollout. A rollout that has stopped at a canary counts as unfinished."""

    ARRIVING = "arriving"
    """A deploy is bringing the version into service."""
    RETURNING = "returning"
    """A rollback is bringing the version back into service."""
    LEAVING = "leaving"
    """The version is being retired."""


class Memo(Document):
    """The rollout state that is stored in a version's annotations."""

    secrets: str | None = None
    """The fingerprint of the version's secrets."""
    specs: Specs | None = None
    """The version's intended specifications, for when it is undeployed or a rollout has temporarily changed them."""
    replaces: UUID | None = None
    """The version that this one replaced, to which `fnplane rollback` returns."""
    stage: Stage | None = None
    """The version's role in an unfinished rollout."""
    fallback: UUID | None = None
    """The version that serves if this version's rollout fails."""

    def settled(self) -> "Memo":
        return self.changed(stage=None, fallback=None)


@dataclass(frozen=True)
class Version:
    """One version's definition, deployment and rollout annotation."""

    id: UUID
    definition: Definition
    status: FunctionStatus = FunctionStatus.INACTIVE
    specs: Specs = field(default_factory=list)
    instances: int = 0
    """The number of instances that are starting or running."""
    is_kept_warm: bool = False
    secret_names: frozenset[str] = frozenset()
    memo: Memo = field(default_factory=Memo)

    @property
    def is_deployed(self) -> bool:
        return self.status not in (FunctionStatus.INACTIVE, FunctionStatus.ERROR)

    @property
    def stage(self) -> Stage | None:
        return self.memo.stage

    @property
    def is_coming(self) -> bool:
        return self.stage in (Stage.ARRIVING, Stage.RETURNING)

    @property
    def own_specs(self) -> Specs:
        """The version's live specifications or, if it is undeployed or in a rollout, those in its annotation."""
        return self.specs if self.specs and not self.stage else self.memo.specs or []


@dataclass(frozen=True)
class Function:
    """A function's versions and traffic split."""

    id: UUID | None = None
    """The function's id, or None if it is not registered yet."""
    versions: dict[UUID, Version] = field(default_factory=dict)
    """The versions that a plan could involve, oldest first."""
    weights: Weights = field(default_factory=dict)
    previous: Weights = field(default_factory=dict)

    def get(self, version_id: UUID | None) -> Version | None:
        return self.versions.get(version_id) if version_id else None

    @property
    def shares(self) -> Weights:
        """The percentage of calls for each deployed version that gets any. Without a split, all get equal shares."""
        deployed = [id for id, version in self.versions.items() if version.is_deployed]
        return in_percent({id: self.weights.get(id, 0) if self.weights else 1 for id in deployed})

    @property
    def in_use(self) -> list[Version]:
        """The versions that receive calls or take part in a rollout.

        This includes a canary's fallback while it is deployed, even after its share has been removed.
        """
        shares, fallbacks = self.shares, {it.memo.fallback for it in self.versions.values() if it.is_coming}
        return [
            it
            for it in self.versions.values()
            if it.id in shares or it.stage or (it.id in fallbacks and it.is_deployed)
        ]

    @property
    def stable(self) -> Version | None:
        """The serving version with the largest share, preferring one that is not being rolled out."""
        shares = self.shares
        serving = [it for it in map(self.versions.__getitem__, shares) if it.status is not FunctionStatus.DEPLOYING]
        return max(reversed(serving), key=lambda it: (not it.is_coming, shares[it.id]), default=None)


def in_percent(parts: Weights) -> Weights:
    """Scale weights to whole percentages that sum to 100, omitting versions with a weight of zero."""
    total = sum(parts.values())
    percent = {id: 100 * part // total for id, part in parts.items() if part}
    if percent:
        percent[max(percent, key=percent.__getitem__)] += 100 - sum(percent.values())
    return percent
