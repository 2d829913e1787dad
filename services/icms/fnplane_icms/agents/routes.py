from typing import Annotated
from uuid import UUID

from fastapi import Depends, Request

from fnplane_core.clients.agent_link import Assignments, BusAddress, Offer, Purpose, Report
from fnplane_core.clients.credentials import Grant
from fnplane_core.errors import Unauthenticated
from fnplane_core.identity.authenticator import bearer_of
from fnplane_core.service import Guard, part, provided, router
from fnplane_icms.agents.access import Access
from fnplane_icms.agents.service import Agents
from fnplane_icms.clusters.store import Cluster

routes = router("/v1/agent/clusters/{cluster_id}")


class ClusterGuard(Guard):
    """Admits only the agent of the cluster in the path."""

    async def admit(self, request: Request) -> Cluster:
        token = bearer_of(request.headers.get("authorization"))
        try:
            cluster_id = UUID(request.path_params["cluster_id"])
        except ValueError as error:
            raise Unauthenticated("The path names no cluster.") from error
        return await part(request, Agents).authenticate(token, cluster_id)


async def _own_cluster(cluster_id: UUID, cluster: Annotated[Cluster, Depends(ClusterGuard())]) -> Cluster:
    return cluster


OwnCluster = Annotated[Cluster, Depends(_own_cluster)]
TheAccess = Annotated[Access, provided(Access)]
TheAgents = Annotated[Agents, provided(Agents)]


@routes.put("/offer", status_code=204)
async def put_offer(body: Offer, cluster: OwnCluster, agents: TheAgents) -> None:
    """The cluster's runtimes and GPUs. It is also the heartbeat."""
    await agents.offer(cluster, body)


@routes.get("/assignments")
async def get_assignments(cluster: OwnCluster, agents: TheAgents) -> Assignments:
    return await agents.assignments(cluster)


@routes.put("/instances/{instance_id}", status_code=204)
async def report_instance(instance_id: str, body: Report, cluster: OwnCluster, agents: TheAgents) -> None:
    await agents.report(cluster, instance_id, body)


@routes.get("/bus")
async def get_bus_address(cluster: OwnCluster, access: TheAccess) -> BusAddress:
    return BusAddress(url=access.bus_url())


@routes.post("/instances/{instance_id}/assertions/{purpose}")
async def issue_assertion(instance_id: str, purpose: Purpose, cluster: OwnCluster, access: TheAccess) -> Grant:
    """A token for one instance: its worker's login to the bus, or its leave to fetch its secrets."""
    return await access.assertion(cluster, instance_id, purpose)
