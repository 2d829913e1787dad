"""What an agent and `icms` say to each other. A plane serves the agents of the release before, so this only grows."""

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
    READY = "READY"
    CORDON = "CORDON"  # It keeps its instances, and takes no more.
    CORDON_AND_DRAIN = "CORDON_AND_DRAIN"  # Its instances are to go elsewhere.


class VolumeOffer(Document):
    name: VolumeName
    accounts: list[str]
    """Those that may mount it, or `*`."""

    def is_open_to(self, account: str) -> bool:
        return not {account, "*"}.isdisjoint(self.accounts)


class Offer(Wire):
    """What a cluster has. An agent repeats it as its heartbeat."""

    agent_version: Annotated[str, Field(max_length=64)]
    runtimes: list[RuntimeKind]
    gpus: list[Gpu]
    status: Willingness = Willingness.READY
    trouble: Annotated[str, Field(max_length=1000)] | None = None
    """Why it can start nothing just now, such as an engine that does not answer."""
    attributes: list[str] = Field(default_factory=list)
    """Those that the agent enforces."""
    volumes: list[VolumeOffer] = Field(default_factory=list)
    k8s_version: Annotated[str, Field(max_length=64)] | None = Field(None, alias="k8sVersion")
    firewall_trouble: Annotated[str, Field(max_length=1000)] | None = None
    """Why it cannot keep containers from its host and link-local addresses. It then runs only its owner's."""


class Assignment(Wire):
    instance_id: str
    state: InstanceState
    """As last reported, or TERMINATING if the instance is to stop."""
    launch: Launch
    gpu: str
    gpu_count: int
    instance_type: str
    is_foreign: bool = False
    """Its account is not the cluster's owner."""


class Assignments(Wire):
    """Every instance that a cluster should have."""

    serial: int
    """Rises whenever one is added or removed."""
    backend: str
    region: str
    assignments: list[Assignment]
    attributes: list[str] = Field(default_factory=list)
    """Those that the cluster was registered with."""
    steady: bool = False
    """But for the agent's own reports, the list holds for as long as its serial does."""
    unchanged: bool = False
    """The list that the agent said it knew still holds, and `assignments` is left empty."""
    rest_seconds: float = 0
    """From a plane with many clusters: unless told of a change, wait so long, and do not repeat an unchanged offer."""


class Report(Wire):
    state: InstanceState
    failure: Failure | None = None
    completed: bool = False
    """A task has exited with code 0."""


class RuntimeEvent(Wire):
    """What a runtime says of an instance or of its node."""

    key: Annotated[Text, Field(max_length=128)]
    """The same event sent again, as after a restart, has the same key and time."""
    time: datetime
    reason: Annotated[Text, Field(max_length=128)]
    message: Annotated[Text, Field(max_length=2000)]


class RuntimeEvents(Wire):
    events: Annotated[list[RuntimeEvent], Field(max_length=100)]


class LogBatch(Wire):
    """The next lines of one process or container."""

    version_id: UUID
    source: Annotated[Text, Field(max_length=320)] = ""
    """In a chart, the pod and container."""
    id: Annotated[Text, Field(max_length=64)] = ""
    """The same batch sent again has the same id."""
    place: Annotated[Text, Field(max_length=128)] = ""
    """Where in the runtime's own log the next batch begins."""
    lines: list[tuple[Annotated[int, Field(ge=0, lt=2**57)], str | None]] = Field([], max_length=MOST_LOG_LINES)
    """Each with its time, in microseconds since 1970. None stands for lines that were dropped."""


class LogPlace(Wire):
    place: str


class Purpose(Choice):
    """What an assertion for one instance is good for."""

    BUS = "bus"
    SECRETS = "secrets"
    PULL = "pull"
    TASK = "task"
    MODELS = "models"
    RENDER = "render"


class AgentHealth(Wire):
    """What an agent tells the operator."""

    status: str
    message: str | None = None
    gpu_usage: dict[str, dict[str, int]] = Field(default_factory=dict)
    kubernetes_version: str | None = None
    instances: int = 0

    @classmethod
    def unknown(cls, why: str) -> "AgentHealth":
        return cls(status="Unknown", message=why)


class BusAddress(Wire):
    url: str


class AgentLink(Client):
    service = "icms"

    async def offer(self, cluster_id: UUID, offer: Offer) -> None:
        await self._send("PUT", f"/v1/agent/clusters/{cluster_id}/offer", offer)

    async def assignments(self, cluster_id: UUID, known: int | None = None) -> Assignments:
        params = {} if known is None else {"known": known}
        return await self._ask(Assignments, "GET", f"/v1/agent/clusters/{cluster_id}/assignments", params=params)

    async def report(self, cluster_id: UUID, instance_id: str, report: Report) -> None:
        await self._send("PUT", f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}", report)

    async def add_events(self, cluster_id: UUID, instance_id: str, events: list[RuntimeEvent]) -> None:
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/events"
        await self._send("POST", path, RuntimeEvents(events=events))

    async def add_log_lines(self, cluster_id: UUID, instance_id: str, batch: LogBatch) -> str:
        """Returns the place of the latest batch that was kept."""
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/logs"
        return (await self._ask(LogPlace, "POST", path, batch)).place

    async def bus_url(self, cluster_id: UUID) -> str:
        return (await self._ask(BusAddress, "GET", f"/v1/agent/clusters/{cluster_id}/bus")).url

    async def assertion(self, cluster_id: UUID, instance_id: str, purpose: Purpose) -> Grant:
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/assertions/{purpose}"
        return await self._ask(Grant, "POST", path)
