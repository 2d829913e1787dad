"""The models in which `icms` reports workloads, instances, events and logs to other services.

A workload is a set of identical instances, for one GPU specification of a deployment or for one task.
"""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import Field

from fnplane_contracts.base import ApiModel, Integer
from fnplane_contracts.images import ImagePin
from fnplane_contracts.launches import Launch, TaskLaunch
from fnplane_contracts.workloads import Autoscaling, Failure, InstanceState, Placement, ScalingSettings, WorkloadEvent

OWNER_HEADER = "fnplane-account"
MAX_TAIL_LINES = 10_000


class WorkloadSpec(ScalingSettings):
    """The desired state of one workload.

    A workload is a set of identical instances. It stands for either one GPU specification of a deployment, or one task.
    """

    deployment_id: UUID
    """The id of the deployment that this workload (a set of identical instances) belongs to."""
    generation: int
    """A counter that increases with each change to the deployment that this workload belongs to.

    The `icms` service ignores a workload specification unless its counter is higher than that of the stored
    specification. A write that arrives late therefore cannot undo a newer one.
    """
    launch: Launch
    """What each instance runs."""
    placement: Placement
    """Where the instances may run."""
    preferred_order: int = 1
    """The rank of this workload (the instances of one GPU specification) among those of its deployment.

    When the deployment scales up, workloads with lower numbers get new instances first.
    """
    autoscaling: Autoscaling | None = None
    """The deployment's custom autoscaling rules, in NVCF's format. If absent, fnplane's default policy applies."""
    image_pins: list[ImagePin] = Field(default_factory=list)
    """The pins of the image's tag that the deployment starts with, such as those of the version's last deployment."""
    pins_per_cluster: bool = False
    """Whether each cluster gets a pin of its own, because clusters may get different images for the tag."""

    @property
    def is_task(self) -> bool:
        return isinstance(self.launch, TaskLaunch)

    @property
    def slots_per_instance(self) -> int:
        """The number of calls that each instance handles at once. Reading it for a task raises `TypeError`."""
        return self.launch.as_function().max_concurrency

    def clamp(self, count: int) -> int:
        """Limit an instance count to the workload's minimum and maximum."""
        return max(self.min_instances, min(count, self.max_instances))


class InstanceView(ApiModel):
    """An instance of a function version or a task."""

    id: str
    """The instance's id."""
    state: InstanceState
    """The instance's current state."""
    backend: str
    """The name of the cluster group (a named set of clusters) that the instance runs in."""
    location: str
    """The name of the cluster that the instance runs on."""
    created_at: datetime
    """When the instance was created."""
    updated_at: datetime
    """When the instance last changed."""
    detail: str | None = None
    """What a starting or unhealthy instance is waiting for, such as its health check's address and last result."""
    outdated: bool = False
    """Whether the instance is to be replaced, because it was started with secrets that it cannot update."""
    is_silent: bool = False
    """Whether the agent of the instance's cluster has missed two heartbeats, so that the state may be out of date."""

    @property
    def shown_state(self) -> InstanceState:
        """The state to show to NVCF's clients, which know only STARTING, RUNNING and TERMINATING.

        Every other state, including UNHEALTHY, is shown as STARTING.
        """
        is_known_to_nvcf = self.state in (InstanceState.RUNNING, InstanceState.TERMINATING)
        return self.state if is_known_to_nvcf else InstanceState.STARTING


class WorkloadView(ApiModel):
    """A workload and its instances.

    A workload stands for either one GPU specification of a deployment, or one task.
    """

    id: UUID
    """The id of this workload (a group of identical instances)."""
    spec: WorkloadSpec
    """What the workload runs, where it may run, and its minimum and maximum instance counts."""
    wanted: int
    """The desired number of instances."""
    instances: list[InstanceView]
    """The instances that have not ended."""
    failure: Failure | None = None
    """Why one of the desired instances has failed, or cannot be placed on a cluster.

    A failure can still be reported while the instance's replacement is starting.
    """
    all_failed: bool = False
    """Whether every desired instance has failed to start, or no cluster could run the instances.

    An instance counts as failed once it has been tried on the other suitable clusters, or has failed 3 times in a row.
    Waiting for free GPUs does not count, and the value is false if no instance is desired. For a task, this is true
    only if its instance has ended or is being stopped, and has not completed.
    """
    stalled: bool = False
    """Whether instances are needed, but none is running or starting, and none can be started right now."""
    blocked: int = 0
    """How many of the desired instances are being retried after a failure, or cannot be placed right now.

    Instances that are waiting for free GPUs count too.
    """
    restarting: bool = False
    """Whether outdated instances are being replaced, and that is not stuck on a failure or a lack of GPUs.

    Meanwhile the workload may have one instance more, or one fewer, than it will have afterwards.
    """
    steady_seconds: float | None = None
    """The seconds since `wanted` (the desired instance count) last changed. Absent if it never has.

    This is an age instead of a timestamp, so that the reader's clock need not agree with that of `icms`.
    """
    removed: bool = False
    """Whether `icms` has been told to remove this workload, and so to stop all of its instances."""
    completed: bool = False
    """Whether this workload runs a task, and the task's program exited with code 0 without being told to stop.

    If a task ends in any other way, this field stays false and `allFailed` is true instead.
    """
    image_pins: list[ImagePin] = Field(default_factory=list)
    """The images that the deployment is pinned to. It is empty if `spec` names the image by its digest."""

    def count(self, *states: InstanceState) -> int:
        return sum(instance.state in states for instance in self.instances)


def instance_ids(fleet: list[WorkloadView]) -> set[str]:
    return {instance.id for workload in fleet for instance in workload.instances}


class Fleet(ApiModel):
    """All the workloads of one function version or task. A workload is a group of identical instances."""

    workloads: list[WorkloadView]
    """The workloads (groups of identical instances), each with its instances."""


class ScaleRequest(ApiModel):
    """A request to change a workload's desired number of instances."""

    wanted: Annotated[Integer, Field(ge=0)]
    """The new desired number of instances. `icms` clamps it to the configured minimum and maximum."""
    if_wanted: Integer
    """The desired instance count that the caller last read.

    The request sets a new count only if the stored count still equals this value. Otherwise another writer has changed
    the count first, and the request fails with 409.
    """
    reason: Annotated[str, Field(max_length=500)]
    """Why the desired number of instances is changing. It is recorded in the function version's events."""


class KnownWorkers(ApiModel):
    """A request to the `icms` service for the instances that may receive calls.

    `icms` keeps one list of such instances for each cluster. The request gives the revision of each list that the
    caller has cached, so that `icms` need not send an unchanged list again.
    """

    revisions: dict[UUID, str] = Field(default_factory=dict)
    """The revision of each instance list that the requester has cached, by cluster id.

    A cluster's list names its instances that may receive function calls.
    """


class ClusterWorkers(ApiModel):
    """The instances in one cluster that may receive function calls."""

    revision: str
    """Identifies the current content of this cluster's list of the instances that may receive calls.

    A caller sends this value back in its next request. If the list has not changed, that response omits `instanceIds`.
    """
    instance_ids: list[str] | None = None
    """The ids of the instances that may receive calls. Absent if the caller's cached copy of this list is current."""


class TrustedWorkersResponse(ApiModel):
    """The instances that may receive function calls, in all clusters."""

    clusters: dict[UUID, ClusterWorkers]
    """The instances that may receive function calls, by cluster id."""


class VersionIds(ApiModel):
    """A list of function version ids."""

    version_ids: list[UUID]
    """The ids of the versions."""


class VersionFingerprints(ApiModel):
    """A checksum of each function version's desired state and instances.

    A caller compares the checksums with earlier ones to find the versions that have changed.
    """

    marks: dict[UUID, int]
    """A checksum of each function version's state, by version id.

    The checksum changes when the version's desired state changes, when an instance takes or releases GPUs, and when an
    instance's cluster changes state. A caller compares it with an earlier value to detect a change.
    """


class WorkloadEvents(ApiModel):
    """The events of a function version or a task."""

    events: list[WorkloadEvent]
    """The events."""


class LogReadRequest(ApiModel):
    """A request for log lines.

    With `cursor`, it asks for the lines after that cursor. Otherwise it asks for the last `tail` lines that were
    written after `since`.
    """

    cursor: dict[UUID, int] | None = None
    """The cursor from the previous response, to continue from."""
    tail: Annotated[Integer, Field(ge=0, le=MAX_TAIL_LINES)] = 0
    """How many of the log's latest lines to return. It is ignored if the request has a `cursor`.

    With 0, the response has no lines, only a cursor from which to read later lines.
    """
    since: datetime | None = None
    """Return only the log lines written after this time. It is ignored if the request has a `cursor`."""


class LogReadResponse(ApiModel):
    """A page of log lines."""

    lines: str
    """The log lines that were read, as JSON Lines in the form that users receive."""
    cursor: dict[UUID, int]
    """The position in the logs after this response. Send it in the next request to continue reading."""
    has_more: bool
    """Whether more lines can be read right away."""
