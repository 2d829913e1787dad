"""HTTP routes that a cluster's agent calls."""

from typing import Annotated
from uuid import UUID

from fastapi import Depends, Path, Query

from fnplane_contracts.agents import (
    MAX_ASSIGNMENTS_BY_ID,
    AgentOffer,
    AssertionPurpose,
    Assignments,
    BusAddress,
    InstanceReport,
    RuntimeEvents,
)
from fnplane_contracts.assertions import TokenGrant
from fnplane_contracts.images import FoundImage, ImagePinResponse
from fnplane_core.service import provided, router
from fnplane_icms.agents.access import InstanceAccess
from fnplane_icms.agents.guards import AgentGuard, InstanceGuard
from fnplane_icms.agents.liveness import LivenessMonitor
from fnplane_icms.agents.service import AgentService
from fnplane_icms.inventory.store import Cluster

routes = router("/v1/agent/clusters/{cluster_id}")


async def _agent_cluster(cluster_id: UUID, cluster: Annotated[Cluster, Depends(AgentGuard())]) -> Cluster:
    return cluster


AgentCluster = Annotated[Cluster, Depends(_agent_cluster)]
InstanceAccessDep = Annotated[InstanceAccess, provided(InstanceAccess)]
AgentServiceDep = Annotated[AgentService, provided(AgentService)]


@routes.put("/offer", status_code=204)
async def put_offer(body: AgentOffer, cluster: AgentCluster, agents: AgentServiceDep) -> None:
    """Report the cluster's runtimes, GPUs and status. This request is also the agent's heartbeat."""
    await agents.record_offer(cluster, body)


@routes.get("/assignments")
async def get_assignments(
    cluster: AgentCluster,
    agents: AgentServiceDep,
    liveness: Annotated[LivenessMonitor, provided(LivenessMonitor)],
    known: Annotated[int | None, Query(description="The serial of the last steady response.")] = None,
    summary: Annotated[bool, Query(description="Whether to send `serials` in place of a long list.")] = False,
    ids: Annotated[
        list[str] | None, Query(max_length=MAX_ASSIGNMENTS_BY_ID, description="List only these instances.")
    ] = None,
) -> Assignments:
    """Get the instances that the cluster should run.

    An agent may cache a response that has `steady` set, and send that response's `serial` as `known` in later requests.
    If the list has not changed since, the response has `unchanged` set and lists no instances.
    """
    listing = await agents.assignments(cluster, known, summary=summary, ids=ids)
    return listing.changed(rest_seconds=liveness.poll_delay_seconds(cluster))


@routes.put("/instances/{instance_id}", status_code=204)
async def report_instance(
    instance_id: str, body: InstanceReport, cluster: AgentCluster, agents: AgentServiceDep
) -> None:
    """Report an instance's state. A repeated report, or one for an ended or unknown instance, is ignored."""
    await agents.record_report(cluster, instance_id, body)


@routes.post("/instances/{instance_id}/events", status_code=204)
async def add_events(
    cluster_id: UUID,
    instance_id: str,
    body: RuntimeEvents,
    cluster: Annotated[Cluster, Depends(InstanceGuard())],
    agents: AgentServiceDep,
) -> None:
    """Add events from the runtime, such as Kubernetes pod events, to an instance.

    The request is idempotent. It returns 404 once the instance has been reported as ended.
    """
    await agents.add_events(cluster, instance_id, body.events)


@routes.get("/instances/{instance_id}/image")
async def get_image_pin(instance_id: str, cluster: AgentCluster, agents: AgentServiceDep) -> ImagePinResponse:
    """Get the image that an instance must run, if its launch names the image by a tag."""
    return ImagePinResponse(pin=await agents.image_pin(cluster, instance_id))


@routes.put("/instances/{instance_id}/image")
async def report_image(
    instance_id: str, body: FoundImage, cluster: AgentCluster, agents: AgentServiceDep
) -> ImagePinResponse:
    """Report the image that an instance got for its tag, and get the image that it must run.

    The first report pins the deployment. An instance whose image differs from the pin must not take calls.
    """
    return ImagePinResponse(pin=await agents.record_image(cluster, instance_id, body))


@routes.get("/bus")
async def get_bus_address(cluster: AgentCluster, access: InstanceAccessDep) -> BusAddress:
    """Get the address at which agents and workers reach the bus. Returns 404 if none is configured."""
    return BusAddress(url=access.bus_url())


@routes.post("/instances/{instance_id}/assertions/{purpose}")
async def issue_assertion(
    cluster_id: UUID,
    instance_id: str,
    purpose: Annotated[AssertionPurpose, Path(description="What the token may be used for.")],
    cluster: Annotated[Cluster, Depends(InstanceGuard())],
    access: InstanceAccessDep,
) -> TokenGrant:
    """Issue a token for one instance and one purpose.

    The agent or the instance's worker can request a token to log in to the bus, fetch secrets or models, or report a
    task's progress. Only the agent can request one to fetch registry credentials or render a Helm chart.
    """
    return await access.issue_assertion(cluster, instance_id, purpose)
