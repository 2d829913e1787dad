"""The messages between a cluster's agent and `icms`, the service that manages clusters.

A control plane also serves agents of the previous release. New fields may therefore be added to these messages, but
existing fields must not be changed or removed.
"""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import Field

from fnplane_contracts.base import ApiModel, ExtensibleModel, Text
from fnplane_contracts.bundles import PythonVersion
from fnplane_contracts.enums import CaseInsensitiveEnum, RuntimeKind
from fnplane_contracts.launches import Launch
from fnplane_contracts.workloads import Failure, Gpu, InstanceState, VolumeName

POLL_SECONDS = 5
HEARTBEAT_SECONDS = 20
MAX_LOG_LINES = 2000
MAX_ASSIGNMENTS_BY_ID = 32
PROBE_FAILED = "ProbeFailed"
"""The reason of the event that gives the address and the latest result of an instance's failing health check."""


class MaintenanceMode(CaseInsensitiveEnum):
    """Whether a cluster accepts new instances and keeps its current ones."""

    READY = "READY"
    CORDON = "CORDON"  # The cluster keeps its instances, and accepts no new ones.
    CORDON_AND_DRAIN = "CORDON_AND_DRAIN"  # The cluster's instances are moved to other clusters.


class VolumeOffer(ExtensibleModel):
    """A named volume that a cluster makes available to instances."""

    name: VolumeName
    """The volume's name."""
    accounts: list[str]
    """The accounts that may mount the volume, or `*` for all."""

    def is_open_to(self, account: str) -> bool:
        return not {account, "*"}.isdisjoint(self.accounts)


class AgentOffer(ApiModel):
    """A cluster's resources and status. The agent sends it repeatedly, as its heartbeat."""

    agent_version: Annotated[str, Field(max_length=64)]
    """The agent's fnplane version."""
    runtimes: list[RuntimeKind]
    """The ways in which the agent can run instances, such as plain processes or Docker containers."""
    gpus: list[Gpu]
    """The cluster's GPUs, by type."""
    status: MaintenanceMode = MaintenanceMode.READY
    """Whether the cluster accepts new instances and keeps its current ones."""
    trouble: Annotated[str, Field(max_length=1000)] | None = None
    """Why the agent cannot start any instance right now, such as an unresponsive container engine."""
    attributes: list[str] = Field(default_factory=list)
    """The cluster attributes that the agent enforces. An attribute is a label, such as `HostIsolation`."""
    volumes: list[VolumeOffer] = Field(default_factory=list)
    """The named volumes that instances may mount."""
    k8s_version: Annotated[str, Field(max_length=64)] | None = Field(None, alias="k8sVersion")
    """The cluster's Kubernetes version, if it runs Kubernetes."""
    bundle_python: PythonVersion | None = None
    """The agent's own Python version, such as `3.12`, which is the default for bundles that run as processes.

    An agent that cannot run bundles leaves it out.
    """
    sets_secret_variables: bool = False
    """Whether the agent sets the secrets in a launch's `secretEnvironment` as environment variables."""
    firewall_trouble: Annotated[str, Field(max_length=1000)] | None = None
    """The error that keeps the agent from setting up its firewall, if any.

    The firewall blocks containers from reaching the host and link-local addresses. While this field is set, the cluster
    therefore runs containers only for the account that owns the cluster.
    """


class Assignment(ApiModel):
    """An instance that `icms` has assigned to a cluster."""

    instance_id: str
    """The instance's id."""
    state: InstanceState
    """The instance's state, as `icms` has recorded it.

    It is PENDING until the agent first reports a state, and then follows the agent's reports. TERMINATING tells the
    agent to stop the instance.
    """
    launch: Launch
    """Everything that the agent needs to start the instance, such as its image, arguments and environment."""
    gpu: str
    """The name of the GPU type."""
    gpu_count: int
    """The number of GPUs that the instance gets."""
    instance_type: str
    """The name of the instance type."""
    is_foreign: bool = False
    """Whether the instance belongs to an account other than the cluster's owner."""


class Assignments(ApiModel):
    """All the instances that a cluster should run."""

    serial: int
    """The version number of this list of the instances that a cluster should run.

    It increases whenever an instance is added or removed. Agents cache only long lists. For such a list, the number
    also increases when `icms` changes a listed instance.
    """
    backend: str
    """The name of the cluster group (a named set of clusters) that this cluster belongs to."""
    region: str
    """The cluster's region."""
    assignments: list[Assignment]
    """The assigned instances."""
    attributes: list[str] = Field(default_factory=list)
    """The attributes that the cluster was registered with. An attribute is a label that a deployment can require."""
    steady: bool = False
    """Whether the agent may cache this list of the instances to run, and reuse it until `serial` changes.

    `serial` is the list's version number. It does not increase when the agent itself reports an instance's new state,
    so the instance states in a cached list can be outdated.
    """
    unchanged: bool = False
    """Whether the agent's cached list of assignments is still current. If so, `assignments` is left empty."""
    serials: dict[str, int] | None = None
    """The ids of all the cluster's instances, each with a number that changes when `icms` changes its assignment.

    It is sent in place of `assignments` if the list is long and the agent has asked for a summary. The agent then
    fetches only the assignments that are new or have changed.
    """
    rest_seconds: float = 0
    """How many seconds the agent should wait before it next asks for the list of instances to run.

    The agent asks sooner if it is notified of a change. A control plane with many clusters sets this field to reduce
    its own load. While the value is above 0, the agent also skips most reports of the cluster's resources and status
    that would only repeat the previous report.
    """


class InstanceReport(ApiModel):
    """An agent's report of one instance's state."""

    state: InstanceState
    """The instance's current state."""
    failure: Failure | None = None
    """Why the instance failed, if it did."""
    completed: bool = False
    """Whether the instance is a task that exited with code 0."""


class RuntimeEvent(ApiModel):
    """An event that a runtime reports about an instance or its node."""

    key: Annotated[Text, Field(max_length=128)]
    """Identifies the event.

    If the agent sends an event again, for example after a restart, the event keeps its `key` and `time`.
    """
    time: datetime
    """When the event happened."""
    reason: Annotated[Text, Field(max_length=128)]
    """A short name for the kind of event."""
    message: Annotated[Text, Field(max_length=2000)]
    """A description of the event."""


class RuntimeEvents(ApiModel):
    """A batch of events that an agent reports about one instance or the node that it runs on."""

    events: Annotated[list[RuntimeEvent], Field(max_length=100)]
    """The events, such as Kubernetes pod events, to add to an instance's history."""


class LogBatch(ApiModel):
    """The next log lines of one process or container."""

    version_id: UUID
    """The id of the function version or task that the log belongs to."""
    source: Annotated[Text, Field(max_length=320)] = ""
    """The pod and container that wrote the lines. It is empty unless the instance is a Helm chart."""
    id: Annotated[Text, Field(max_length=64)] = ""
    """Identifies the batch. A batch that is resent has the same id."""
    place: Annotated[Text, Field(max_length=128)] = ""
    """The position just after this batch's lines in the instance's original log on the cluster.

    The agent continues reading that log from this position for its next batch.
    """
    lines: list[tuple[Annotated[int, Field(ge=0, lt=2**57)], str | None]] = Field([], max_length=MAX_LOG_LINES)
    """The log lines, each as a pair of its time (in microseconds since 1970) and its text.

    A pair whose text is null marks a gap where lines were dropped.
    """


class LogPosition(ApiModel):
    """The position from which an agent should continue to send a log."""

    place: str
    """The position in the instance's log just after the last batch of lines that the `icms` service stored."""


class AssertionPurpose(CaseInsensitiveEnum):
    """The purpose for which an instance gets an assertion, such as reading its secrets or using the bus.

    An assertion is a signed token that grants one narrow right.
    """

    BUS = "bus"
    SECRETS = "secrets"
    PULL = "pull"
    TASK = "task"
    MODELS = "models"
    RENDER = "render"


class AgentHealth(ApiModel):
    """The health that an agent reports to the Kubernetes operator."""

    status: str
    """`healthy`, `unhealthy`, or `Unknown` if the agent's health could not be read."""
    message: str | None = None
    """Why the agent is not healthy."""
    gpu_usage: dict[str, dict[str, int]] = Field(default_factory=dict)
    """The `capacity`, `allocated` and `available` numbers of GPUs, by GPU type."""
    kubernetes_version: str | None = None
    """The cluster's Kubernetes version."""
    instances: int = 0
    """The number of instances that the agent runs."""

    @classmethod
    def unknown(cls, reason: str) -> "AgentHealth":
        return cls(status="Unknown", message=reason)


class BusAddress(ApiModel):
    """The address at which a cluster's agent and workers reach the message bus."""

    url: str
    """The bus's URL."""
