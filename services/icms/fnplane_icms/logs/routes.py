from typing import Annotated
from uuid import UUID

from fnplane_core.clients.agent_link import LogBatch, LogPlace
from fnplane_core.clients.icms import LogQuestion, LogReading
from fnplane_core.identity import Scope
from fnplane_core.service import provided, requires, router
from fnplane_icms.agents.routes import OwnCluster
from fnplane_icms.logs.service import Logs

routes = router()

TheLogs = Annotated[Logs, provided(Logs)]


@routes.post("/v1/agent/clusters/{cluster_id}/instances/{instance_id}/logs")
async def add_log_lines(instance_id: str, body: LogBatch, cluster: OwnCluster, logs: TheLogs) -> LogPlace:
    """Safe to repeat. Without lines, it only asks how far an earlier agent had got."""
    return LogPlace(place=await logs.add(cluster, instance_id, body))


@routes.post("/internal/v1/versions/{version_id}/logs", dependencies=[requires(Scope.READ_WORKLOADS)])
async def read_logs(version_id: UUID, body: LogQuestion, logs: TheLogs) -> LogReading:
    """It changes nothing, but a cursor is too long for a query."""
    return await logs.read(version_id, body)
