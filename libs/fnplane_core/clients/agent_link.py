"""The messages between an agent and `icms`.

A control plane also serves agents of the previous release, so changes here must only add.
"""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import Field

from fnplane_core.clients.base import Client
from fnplane_core.clients.credentials import Grant
from fnplane_core.wire import Choice, Document, Text, Wire
from fnplane_core.workloads import Failure, Gpu, InstanceState, Launch, RuntimeKind, VolumeName

POLL_SECONDS = 5
HEARTBEAT_SECONDS = 20
MOST_LOG_LINES = 2000


class Willingness(Choice):
    """Whether a cluster accepts new instances and keeps its current ones."""

    READY = "READY"
    CORDON = "CORDON"  # The cluster keeps its instances, and accepts no new ones.
    CORDON_AND_DRAIN = "CORDON_AND_DRAIN"  # The cluster's instances are moved to other clusters.


class VolumeOffer(Document):
    """A named volume that a cluster makes available to instances."""

    name: VolumeName
    """The volume's name."""
    accounts: list[str]
    """The accounts that may mount the volume, or `*` for all."""

    def is_open_to(self, account: str) -> bool:
        return not {account, "*"}.isdisjoint(self.accounts)


class Offer(Wire):
    """A cluster's resources and status. The agent sends it repeatedly, as its heartbeat."""

    agent_version: Annotated[str, Field(max_length=64)]
    """The agent's fnplane version."""
    runtimes: list[RuntimeKind]
    """The runtimes that the agent can start instances with."""
    gpus: list[Gpu]
    """The cluster's GPUs, by type."""
    status: Willingness = Willingness.READY
    """Whether the cluster accepts new instances and keeps its current ones."""
    trouble: Annotated[str, Field(max_length=1000)] | None = None
    """Why the agent cannot start any instance right now, such as an unresponsive container engine."""
    attributes: list[str] = Field(default_factory=list)
    """The cluster attributes that the agent enforces."""
    volumes: list[VolumeOffer] = Field(default_factory=list)
    """The named volumes that instances may mount."""
    k8s_version: Annotated[str, Field(max_length=64)] | None = Field(None, alias="k8sVersion")
    """The cluster's Kubernetes version, if it runs Kubernetes."""
    firewall_trouble: Annotated[str, Field(max_length=1000)] | None = None
    """Why containers cannot be blocked from the host and link-local addresses.

    If set, only the cluster owner's containers run.
    """


class Assignment(Wire):
    """An instance that `icms` has assigned to a cluster."""

    instance_id: str
    """The instance's id."""
    state: InstanceState
    """The state that the agent last reported, or TERMINATING if the instance must stop."""
    launch: Launch
    """What the instance runs."""
    gpu: str
    """The name of the GPU type."""
    gpu_count: int
    """The number of GPUs that the instance gets."""
    instance_type: str
    """The name of the instance type."""
    is_foreign: bool = False
    """Whether the instance belongs to an account other than the cluster's owner."""


class Assignments(Wire):
    """All the instances that a cluster should run."""

    serial: int
    """A counter that increases whenever an assignment is added or removed."""
    backend: str
    """The name of the cluster's group."""
    region: str
    """The cluster's region."""
    assignments: list[Assignment]
    """The assigned instances."""
    attributes: list[str] = Field(default_factory=list)
    """The attributes that the cluster was registered with."""
    steady: bool = False
    """Whether the list stays valid until `serial` changes, apart from the states that the agent itself reports."""
    unchanged: bool = False
    """Whether the list that the agent already has is still current. If so, `assignments` is empty."""
    rest_seconds: float = 0
    """Seconds to wait before polling again, unless notified of a change.

    A control plane with many clusters sets it, and the agent then does not resend an unchanged offer.
    """


class Report(Wire):
    """An agent's report of one instance's state."""

    state: InstanceState
    """The instance's current state."""
    failure: Failure | None = None
    """Why the instance failed, if it did."""
    completed: bool = False
    """Whether the instance is a task that exited with code 0."""


class RuntimeEvent(Wire):
    """An event that a runtime reports about an instance or its node."""

    key: Annotated[Text, Field(max_length=128)]
    """Identifies the event. An event that is resent, as after a restart, has the same key and time."""
    time: datetime
    """When the event happened."""
    reason: Annotated[Text, Field(max_length=128)]
    """A short name for the kind of event."""
    message: Annotated[Text, Field(max_length=2000)]
    """A description of the event."""


class RuntimeEvents(Wire):
    """A batch of runtime events for one instance."""

    events: Annotated[list[RuntimeEvent], Field(max_length=100)]
    """The events to add."""


class LogBatch(Wire):
    """The next log lines of one process or container."""

    version_id: UUID
    """The id of the function version or task that the log belongs to."""
    source: Annotated[Text, Field(max_length=320)] = ""
    """The pod and container that wrote the lines, for a Helm chart."""
    id: Annotated[Text, Field(max_length=64)] = ""
    """Identifies the batch. A batch that is resent has the same id."""
    place: Annotated[Text, Field(max_length=128)] = ""
    """The position in the runtime's own log at which the next batch begins."""
    lines: list[tuple[Annotated[int, Field(ge=0, lt=2**57)], str | None]] = Field([], max_length=MOST_LOG_LINES)
    """Pairs of a time, in microseconds since 1970, and a line. A null line marks lines that were dropped."""


class LogPlace(Wire):
    """The position from which an agent should continue to send a log."""

    place: str
    """The `place` of the latest batch that was stored."""


class Purpose(Choice):
    """What an assertion issued for one instance may be used for."""

    BUS = "bus"
    SECRETS = "secrets"
    PULL = "pull"
    TASK = "task"
    MODELS = "models"
    RENDER = "render"


class AgentHealth(Wire):
    """The health that an agent reports to the Kubernetes operator."""

    status: str
    """`healthy`, `unhealthy`, or `Unknown` if the agent's health could not be read."""
    message: str | None = None
    """Why the agent is not healthy."""
    gpu_usage: dict[str, dict[str, int]] = Field(default_factory=dict)
    """Counts of GPUs and their use, by GPU type."""
    kubernetes_version: str | None = None
    """The cluster's Kubernetes version."""
    instances: int = 0
    """The number of instances that the agent runs."""

    @classmethod
    def unknown(cls, why: str) -> "AgentHealth":
        return cls(status="Unknown", message=why)


class BusAddress(Wire):
    """The address at which a cluster's agent and workers reach the bus."""

    url: str
    """The bus's URL."""


class AgentLink(Client):
    """The client that an agent uses to call `icms`."""

    service = "icms"

    async def offer(self, cluster_id: UUID, offer: Offer) -> None:
        await self._send("PUT", f"/v1/agent/clusters/{cluster_id}/offer", offer)

    async def assignments(self, cluster_id: UUID, known: int | None = None) -> Assignments:
        """Fetch the cluster's assignments. `known` is the serial of the list that the agent already has."""
        params = {} if known is None else {"known": known}
        return await self._ask(Assignments, "GET", f"/v1/agent/clusters/{cluster_id}/assignments", params=params)

    async def report(self, cluster_id: UUID, instance_id: str, report: Report) -> None:
        await self._send("PUT", f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}", report)

    async def add_events(self, cluster_id: UUID, instance_id: str, events: list[RuntimeEvent]) -> None:
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/events"
        await self._send("POST", path, RuntimeEvents(events=events))

    async def add_log_lines(self, cluster_id: UUID, instance_id: str, batch: LogBatch) -> str:
        """Send a batch of log lines, and return the log position of the latest batch that `icms` stored."""
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/logs"
        return (await self._ask(LogPlace, "POST", path, batch)).place

    async def bus_url(self, cluster_id: UUID) -> str:
        return (await self._ask(BusAddress, "GET", f"/v1/agent/clusters/{cluster_id}/bus")).url

    async def assertion(self, cluster_id: UUID, instance_id: str, purpose: Purpose) -> Grant:
        """Obtain a signed assertion that lets the agent or a worker act for one instance, for one purpose."""
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/assertions/{purpose}"
        return await self._ask(Grant, "POST", path)
