"""Response models of the summary of a function's status."""

from uuid import UUID

from fnplane_contracts.api.rollouts import RolloutAction, RolloutStatus
from fnplane_contracts.base import ApiModel
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.routing import FunctionStatus


class CallOutcome(CaseInsensitiveEnum):
    """What a call would get now.

    `SERVED`: an instance is ready for it. `QUEUED`: it waits for an instance to become ready. `REFUSED`: it gets an
    error. `UNKNOWN`: the control plane has lost contact with the instances, which may still be serving.
    """

    SERVED = "SERVED"
    QUEUED = "QUEUED"
    UNKNOWN = "UNKNOWN"
    REFUSED = "REFUSED"


class SummaryState(CaseInsensitiveEnum):
    """The condition of a function or a version.

    - `ACTIVE`: it serves calls.
    - `DEGRADING`: it can serve calls, but lacks instances, or a version that should get calls cannot take them.
    - `IDLE`: it is scaled to zero, and a call starts an instance.
    - `STARTING`: its instances are starting.
    - `WAITING_FOR_GPUS`: no cluster has room for an instance, or the account is at its GPU limit.
    - `UNHEALTHY`: its instances fail their health check.
    - `CLUSTER_SILENT`: the agent of its cluster has stopped calling the control plane.
    - `START_FAILED`: its last start failed, and none has succeeded since.
    - `NO_CLUSTER`: no registered cluster could run it.
    - `NO_ROUTE`: the traffic split gives no weight to a deployed version.
    - `NOT_DEPLOYED`: it has no deployment.
    - `UNAVAILABLE`: it cannot serve calls, and the caller may not see why.
    - `UNKNOWN`: the state of its instances cannot be read.
    """

    ACTIVE = "ACTIVE"
    DEGRADING = "DEGRADING"
    IDLE = "IDLE"
    STARTING = "STARTING"
    WAITING_FOR_GPUS = "WAITING_FOR_GPUS"
    UNHEALTHY = "UNHEALTHY"
    CLUSTER_SILENT = "CLUSTER_SILENT"
    START_FAILED = "START_FAILED"
    NO_CLUSTER = "NO_CLUSTER"
    NO_ROUTE = "NO_ROUTE"
    NOT_DEPLOYED = "NOT_DEPLOYED"
    UNAVAILABLE = "UNAVAILABLE"
    UNKNOWN = "UNKNOWN"


class InstanceCounts(ApiModel):
    ready: int
    """The number of instances that take calls."""
    starting: int
    """The number of instances that have not been ready yet."""
    unhealthy: int
    """The number of instances that fail their health check after passing it, or whose cluster has gone silent."""


class VersionSummary(ApiModel):
    """Whether a version would serve a call that names it, and its share of the calls that name no version."""

    version_id: UUID
    """The version's id."""
    status: FunctionStatus
    """The version's deployment status, as NVCF's routes give it."""
    state: SummaryState
    """The version's condition."""
    call: CallOutcome
    """What a call that names this version would get."""
    message: str
    """The condition and its cause, in words."""
    share: float = 0
    """The percentage of the calls that name no version which this version gets now.

    It differs from `weight` while a version with weight cannot take calls, or has no instance while another has one.
    """
    weight: int | None = None
    """The version's percentage in the stored traffic split. It is absent without a split, and for other accounts."""
    instances: InstanceCounts | None = None
    """The numbers of instances. They are absent if they are unknown, or if the caller may not see them."""


class RolloutSummary(ApiModel):
    """The rollout that is in progress."""

    id: UUID
    """The rollout's id."""
    action: RolloutAction
    """Whether it deploys a version, rolls back, or undeploys."""
    version_id: UUID | None = None
    """The version that it rolls out, if there is a single one."""
    status: RolloutStatus
    """The rollout's state."""
    message: str
    """What it is doing, in words."""
    waiting_for: str | None = None
    """What its current step is waiting for."""


class FunctionSummary(ApiModel):
    """Whether a function would serve a call from the caller that names no version, and why not."""

    function_id: UUID
    """The function's id."""
    name: str
    """The function's name."""
    nca_id: str
    """The id of the account that owns the function."""
    state: SummaryState
    """The function's condition."""
    call: CallOutcome
    """What a call that names no version would get."""
    message: str
    """The condition and its cause, in words."""
    versions: list[VersionSummary]
    """The versions that are deployed or have weight, newest first."""
    rollout: RolloutSummary | None = None
    """The rollout that is in progress, if there is one and the caller may see it."""


class SummaryResponse(ApiModel):
    summary: FunctionSummary
    """The function's summary."""


class SummaryList(ApiModel):
    summaries: list[FunctionSummary]
    """One summary for each function, sorted by name."""
