"""The parts of a function's live state that a rollout is planned from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self
from uuid import UUID

from pydantic import BaseModel, Field

from fnplane_api.versions.rollout_state import RolloutStage, RolloutState
from fnplane_contracts.api.deployments import GpuSpecFields, GpuSpecPatch, with_shared_autoscaling
from fnplane_contracts.api.functions import FunctionDefinition, LlmConfig, LlmInvocationConfig
from fnplane_contracts.api.llm import SharedLlmSettings, llm_configs_of
from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.rate_limits import RateLimit
from fnplane_contracts.routing import FunctionStatus

NEW_VERSION_ID = UUID(int=0)
"""The placeholder id by which a deploy's steps refer to a new version that is not registered yet."""

_ADJUSTABLE_FIELDS = {field.alias for field in GpuSpecPatch.model_fields.values()}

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


def differ_only_in_adjustable_fields(left: Specs, right: Specs) -> bool:
    """Return whether a deployment can go from one list of specifications to the other without being redeployed."""
    return _ADJUSTABLE_FIELDS.issuperset(differing_spec_fields(left, right))


def _upper_cased(spec: GpuSpecFields) -> GpuSpecFields:
    return spec.changed(gpu=spec.gpu.upper(), instance_type=spec.instance_type.upper())


class VersionSettings(ExtensibleModel):
    """The parts of a version's definition that can be changed in place."""

    tags: list[str] | None = None
    rate_limit: RateLimit | None = None
    llm_invocation_config: LlmInvocationConfig | None = None
    llm_configs: dict[str, LlmConfig] = Field(default_factory=dict)

    @classmethod
    def of(cls, definition: FunctionDefinition) -> Self:
        invocation = definition.llm_invocation_config
        return cls(
            tags=definition.tags,
            rate_limit=definition.rate_limit,
            llm_invocation_config=invocation if invocation and invocation.priority else None,
            llm_configs=llm_configs_of(definition),
        )

    @property
    def shared(self) -> SharedLlmSettings:
        """The LLM settings, which all versions of a function share."""
        models = {
            name: {"routing_method": config.routing_method, "token_rate_limit": config.token_rate_limit}
            for name, config in self.llm_configs.items()
        }
        return SharedLlmSettings(models, (self.llm_invocation_config or LlmInvocationConfig()) if models else None)

    def applied_to(self, definition: FunctionDefinition) -> FunctionDefinition:
        return self.shared.applied_to(definition).changed(tags=self.tags, rate_limit=self.rate_limit)


@dataclass(frozen=True)
class VersionState:
    """The state of one function version: its settings, its deployment, and what rollouts have recorded on it."""

    id: UUID
    settings: VersionSettings = field(default_factory=VersionSettings)
    status: FunctionStatus = FunctionStatus.INACTIVE
    specs: Specs = field(default_factory=list)
    instances: int = 0
    """The number of instances that are starting or running."""
    is_kept_warm: bool = False
    is_draining: bool = False
    """Whether the version has been undeployed, and is still serving its last calls."""
    state: RolloutState = field(default_factory=RolloutState)

    @property
    def is_deployed(self) -> bool:
        return self.status not in (FunctionStatus.INACTIVE, FunctionStatus.ERROR)

    @property
    def stage(self) -> RolloutStage | None:
        return self.state.stage

    @property
    def is_incoming(self) -> bool:
        return self.stage in (RolloutStage.ARRIVING, RolloutStage.RETURNING)

    @property
    def intended_specs(self) -> Specs:
        """The deployment specifications (instance types and counts) that the version is meant to run with.

        Normally these are the specifications of its current deployment. But an undeployed version has none, and an
        unfinished deploy or rollback may have changed them temporarily. In those two cases, this returns the copy that
        was saved earlier.
        """
        return self.specs if self.specs and not self.stage else self.state.specs or []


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
            {version.state.fallback for version in self.versions.values() if version.is_incoming},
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

    @property
    def undeployed(self) -> VersionState | None:
        """The version that was serving when the whole function was undeployed, if none has served since."""
        if self.stable:
            return None
        return next((it for it in reversed(self.versions.values()) if it.state.was_undeployed), None)

    @property
    def needed_ids(self) -> set[UUID]:
        """The ids of the versions that are deployed, or that a rollback would return to."""
        live = [it for it in self.versions.values() if it.status is not FunctionStatus.INACTIVE or it.stage]
        live += [it for it in self.versions.values() if it.state.was_undeployed]
        ids = [id for it in live for id in (it.id, it.state.replaces, it.state.fallback)]
        return {id for id in (*ids, *(id for id, percent in self.previous.items() if percent)) if id}


def format_shares(weights: Weights) -> str:
    return " and ".join(f"{percent}% on version {version_label(id)}" for id, percent in weights.items() if percent)


def version_label(version: UUID) -> str:
    return "the new version" if version == NEW_VERSION_ID else str(version)[:8]


def to_percentages(parts: Weights) -> Weights:
    """Scale weights to whole percentages that sum to 100, omitting versions with a weight of zero."""
    total = sum(parts.values())
    percent = {id: 100 * part // total for id, part in parts.items() if part}
    if percent:
        percent[max(percent, key=percent.__getitem__)] += 100 - sum(percent.values())
    return percent
