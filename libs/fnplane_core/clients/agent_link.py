"""What an agent and `icms` say to each other. A plane serves the agents of the release before, so this only grows."""

from typing import Annotated
from uuid import UUID

from pydantic import Field

from fnplane_core.clients.base import Client
from fnplane_core.clients.credentials import Grant
from fnplane_core.wire import Choice, Wire
from fnplane_core.workloads import Failure, Gpu, InstanceState, Launch, RuntimeKind

HEARTBEAT_SECONDS = 20


class Offer(Wire):
    """What a cluster has. An agent repeats it as its heartbeat."""

    agent_version: Annotated[str, Field(max_length=64)]
    runtimes: list[RuntimeKind]
    gpus: list[Gpu]


class Assignment(Wire):
    instance_id: str
    state: InstanceState
    """As last reported, or TERMINATING if the instance is to stop."""
    launch: Launch
    gpu: str
    gpu_count: int
    instance_type: str


class Assignments(Wire):
    """Every instance that a cluster should have."""

    serial: int
    """Rises whenever one is added or removed."""
    backend: str
    region: str
    assignments: list[Assignment]


class Report(Wire):
    state: InstanceState
    failure: Failure | None = None


class Purpose(Choice):
    """What an assertion for one instance is good for."""

    BUS = "bus"
    SECRETS = "secrets"


class BusAddress(Wire):
    url: str


class AgentLink(Client):
    service = "icms"

    async def offer(self, cluster_id: UUID, offer: Offer) -> None:
        await self._send("PUT", f"/v1/agent/clusters/{cluster_id}/offer", offer)

    async def assignments(self, cluster_id: UUID) -> Assignments:
        return await self._ask(Assignments, "GET", f"/v1/agent/clusters/{cluster_id}/assignments")

    async def report(self, cluster_id: UUID, instance_id: str, report: Report) -> None:
        await self._send("PUT", f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}", report)

    async def bus_url(self, cluster_id: UUID) -> str:
        return (await self._ask(BusAddress, "GET", f"/v1/agent/clusters/{cluster_id}/bus")).url

    async def assertion(self, cluster_id: UUID, instance_id: str, purpose: Purpose) -> Grant:
        path = f"/v1/agent/clusters/{cluster_id}/instances/{instance_id}/assertions/{purpose}"
        return await self._ask(Grant, "POST", path)
