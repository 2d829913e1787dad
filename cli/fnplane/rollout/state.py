"""A function as the plane has it. All that a rollout knows is there, so any machine can carry on with it."""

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
"""Stands in a plan for the version that it registers."""

Specs = list[SpecFields]
Weights = dict[UUID, int]


def canonical(specs: Sequence[SpecFields]) -> Specs:
    """As the plane stores them, without what it adds, so that two which mean the same are equal."""
    plain = [SpecFields.of_request(it, **{name: None for name, value in it if value in ([], "")}) for it in specs]
    return with_one_policy(plain)  # type: ignore[arg-type, return-value] # It uses only these fields.


def differences(one: BaseModel, other: BaseModel) -> list[str]:
    """The names of the fields."""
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
    """A version's part in a rollout that has not ended. A canary is such a rollout."""

    ARRIVING = "arriving"
    RETURNING = "returning"
    LEAVING = "leaving"


class Memo(Document):
    """Kept in a version's annotations."""

    secrets: str | None = None
    """Their fingerprint."""
    specs: Specs | None = None
    """What it should have, while it has none or a rollout has lent it others."""
    replaces: UUID | None = None
    """Where `rollback` leads."""
    stage: Stage | None = None
    fallback: UUID | None = None
    """What serves if the rollout that brings this version fails."""

    def settled(self) -> "Memo":
        return self.changed(stage=None, fallback=None)


@dataclass(frozen=True)
class Version:
    id: UUID
    definition: Definition
    status: FunctionStatus = FunctionStatus.INACTIVE
    specs: Specs = field(default_factory=list)
    instances: int = 0
    """Starting or running."""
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
        return self.specs if self.specs and not self.stage else self.memo.specs or []


@dataclass(frozen=True)
class Function:
    id: UUID | None = None
    """None until it is registered."""
    versions: dict[UUID, Version] = field(default_factory=dict)
    """Oldest first, and only those that a plan could concern."""
    weights: Weights = field(default_factory=dict)
    previous: Weights = field(default_factory=dict)

    def get(self, version_id: UUID | None) -> Version | None:
        return self.versions.get(version_id) if version_id else None

    @property
    def shares(self) -> Weights:
        """The deployed versions that are to get calls. Without a split, all get them alike."""
        deployed = [id for id, version in self.versions.items() if version.is_deployed]
        return in_percent({id: self.weights.get(id, 0) if self.weights else 1 for id in deployed})

    @property
    def in_use(self) -> list[Version]:
        """Those with a share or a part in a rollout. A canary's fallback has that, even once its share is taken."""
        shares, fallbacks = self.shares, {it.memo.fallback for it in self.versions.values() if it.is_coming}
        return [
            it
            for it in self.versions.values()
            if it.id in shares or it.stage or (it.id in fallbacks and it.is_deployed)
        ]

    @property
    def stable(self) -> Version | None:
        """The version that callers rely on."""
        shares = self.shares
        serving = [it for it in map(self.versions.__getitem__, shares) if it.status is not FunctionStatus.DEPLOYING]
        return max(reversed(serving), key=lambda it: (not it.is_coming, shares[it.id]), default=None)


def in_percent(parts: Weights) -> Weights:
    """Whole numbers that sum to 100, without the versions that have no part."""
    total = sum(parts.values())
    percent = {id: 100 * part // total for id, part in parts.items() if part}
    if percent:
        percent[max(percent, key=percent.__getitem__)] += 100 - sum(percent.values())
    return percent
