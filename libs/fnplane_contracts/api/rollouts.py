"""Request and response models of rollouts. A rollout is one deploy, rollback or undeploy of a function."""

from datetime import datetime
from typing import Annotated, Self
from uuid import UUID

from pydantic import ConfigDict, Field, model_validator

from fnplane_contracts.api.deployments import NewGpuSpec
from fnplane_contracts.api.function_requests import NewFunction
from fnplane_contracts.base import ApiModel, ExtensibleModel, Integer
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.workloads import Timeout


class RolloutAction(CaseInsensitiveEnum):
    """What a rollout does to its function."""

    DEPLOY = "DEPLOY"
    ROLLBACK = "ROLLBACK"
    UNDEPLOY = "UNDEPLOY"


class RolloutStatus(CaseInsensitiveEnum):
    """The state of a rollout.

    It is `RUNNING` while it takes its steps, `CANARY` while the new version is on trial, and `UNDOING` while it
    restores the versions that served before. The other states are final. `SUPERSEDED` means that a later rollout, or a
    change by hand, has taken over.
    """

    RUNNING = "RUNNING"
    CANARY = "CANARY"
    UNDOING = "UNDOING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    ABANDONED = "ABANDONED"
    SUPERSEDED = "SUPERSEDED"

    @property
    def has_ended(self) -> bool:
        return self not in (RolloutStatus.RUNNING, RolloutStatus.CANARY, RolloutStatus.UNDOING)


class RolloutOptions(ExtensibleModel):
    """What becomes of the old version. Only one of `canary`, `keepWarm` and `replace` can be given."""

    canary: Annotated[Integer, Field(ge=1, le=99)] | None = None
    """The percentage of calls that the new version gets until it is promoted. The old version keeps the rest."""
    auto: Timeout | None = None
    """The time after which the canary is promoted, as an ISO 8601 duration.

    The canary is abandoned as soon as its error rate or its latency is clearly worse than the old version's.
    """
    keep_warm: Timeout | None = None
    """How long the old version keeps running after its calls have moved, as an ISO 8601 duration."""
    replace: bool = False
    """Whether to stop the old version's instances, one at a time, if no GPUs are spare."""


class NewRollout(RolloutOptions):
    """A request to plan or start a rollout."""

    model_config = ConfigDict(extra="forbid")

    action: RolloutAction = RolloutAction.DEPLOY
    """Whether to deploy a version, roll back, or undeploy all versions."""
    function: NewFunction | None = None
    """The definition to deploy, as in a request to register a version.

    Its name selects the function, and `functionId` is needed only if several have that name. The function is created
    if there is none, and an identical version is reused. The function keeps its secrets, so only new values are needed.
    """
    keep_secrets: Annotated[list[str], Field(max_length=1000)] | None = None
    """The names of further secrets of the function that the deployed version gets.

    It always gets those in `secretEnvironment`, and those that were set on the function directly.
    """
    function_id: UUID | None = None
    """The function's id. It is required unless `function` is given."""
    version_id: UUID | None = None
    """An existing version to deploy or to roll back to. By default, a rollback undoes the last change."""
    deployment_specifications: Annotated[list[NewGpuSpec], Field(min_length=1, max_length=99)] | None = None
    """How to run the deployed version.

    By default, it runs as the serving version does. If none serves, it runs as 0 to 1 instances without a GPU.
    """

    @property
    def options(self) -> RolloutOptions:
        return RolloutOptions(**self.fields_of(RolloutOptions))

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys() - {"action", "functionId"}
        if len(chosen := [name for name in ("canary", "keepWarm", "replace") if name in given]) > 1:
            raise ValueError(f"{' and '.join(chosen)} each say what becomes of the old version, so give one")
        if self.auto and not self.canary:
            raise ValueError("auto judges a canary, so it needs canary")
        if self.action is RolloutAction.DEPLOY:
            if bool(self.function) == bool(self.version_id):
                raise ValueError("a deploy needs either function or versionId")
            if self.keep_secrets and not self.function:
                raise ValueError("keepSecrets needs function")
        elif unused := given - (
            {"versionId", "keepWarm", "replace"} if self.action is RolloutAction.ROLLBACK else set()
        ):
            raise ValueError(f"{min(unused)} cannot be given with the action {self.action}")
        if not (self.function or self.function_id):
            raise ValueError("functionId is required")
        return self


class RolloutEvent(ExtensibleModel):
    """Something that happened during a rollout."""

    number: int
    """The event's position in the rollout, from 1."""
    time: datetime
    """When it happened."""
    reason: str
    """The kind of event: `Step`, `Undoing`, `Canary`, `NoVerdict`, `Warning`, or the reason of an instance's event."""
    message: str
    """What happened, in words."""


class RolloutPlan(ExtensibleModel):
    """What a rollout would do."""

    action: RolloutAction
    """Whether it deploys a version, rolls back, or undeploys."""
    name: str
    """The function's name."""
    function_id: UUID | None = None
    """The function's id. A plan for a new function has none."""
    version_id: UUID | None = None
    """The version that serves afterwards. It is absent in a plan for a new version, and if there is no single one."""
    is_new_version: bool = False
    """Whether the rollout registers that version."""
    changes: list[str]
    """The names of the fields in which the version differs from the one that serves.

    `code` stands for the uploaded folder, and `requirements` for its Python environment.
    """
    steps: list[str]
    """The steps, in words. The list is empty if there is nothing to do."""
    warnings: list[str] = Field(default_factory=list)
    """What the user should know, such as that GPUs are short or that a secret's replaced value is ignored."""
    message: str
    """The outcome or the current state, in words. For a failure, it has the cause and the last log lines."""
    blocked_by: UUID | None = None
    """In a plan, the id of the rollout that must end before this one can start."""


class RolloutView(RolloutPlan):
    """A rollout and its progress."""

    id: UUID
    """The rollout's id."""
    status: RolloutStatus
    """The rollout's state."""
    options: RolloutOptions
    """What becomes of the old version."""
    waiting_for: str | None = None
    """What the current step is waiting for, such as `1 of 2 healthy`."""
    events: list[RolloutEvent]
    """The latest 100 events, oldest first."""
    started_by: str
    """The subject of the credential that started the rollout."""
    created_at: datetime
    """When the rollout started."""
    ended_at: datetime | None = None
    """When the rollout ended."""


class PlanResponse(ApiModel):
    plan: RolloutPlan
    """What the rollout would do."""


class RolloutResponse(ApiModel):
    rollout: RolloutView
    """The rollout."""


class RolloutList(ApiModel):
    rollouts: list[RolloutView]
    """The rollouts, newest first."""
