"""HTTP routes with which agents send log lines, and other services read them."""

from typing import Annotated
from uuid import UUID

from fnplane_contracts.agents import LogBatch, LogPosition
from fnplane_contracts.fleet import LogReadRequest, LogReadResponse
from fnplane_contracts.scopes import Scope
from fnplane_core.service import provided, requires, router
from fnplane_icms.agents.routes import AgentCluster
from fnplane_icms.logs.service import LogService

routes = router()

LogServiceDep = Annotated[LogService, provided(LogService)]


@routes.post("/v1/agent/clusters/{cluster_id}/instances/{instance_id}/logs")
async def add_log_lines(instance_id: str, body: LogBatch, cluster: AgentCluster, logs: LogServiceDep) -> LogPosition:
    """Append lines to an instance's log, and return the position up to which the log is stored.

    Repeating the last batch has no effect. A restarted agent can send an empty batch to learn where to resume.
    """
    return LogPosition(place=await logs.add(cluster, instance_id, body))


@routes.post("/internal/v1/versions/{version_id}/logs", dependencies=[requires(Scope.READ_WORKLOADS)])
async def read_logs(version_id: UUID, body: LogReadRequest, logs: LogServiceDep) -> LogReadResponse:
    """Read a version's logs: the latest lines, or the lines after a cursor.

    The request changes nothing. It is a `POST` because a cursor is too long for a query string.
    """
    return await logs.read(version_id, body)
