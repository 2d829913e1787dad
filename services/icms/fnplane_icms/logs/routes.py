"""HTTP routes with which agents send log lines, and other services read them."""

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
    """Append lines to an instance's log, and return the position up to which the log is stored.

    Repeating the last batch has no effect. A restarted agent can send an empty batch to learn where to resume.
    """
    return LogPlace(place=await logs.add(cluster, instance_id, body))


@routes.post("/internal/v1/versions/{version_id}/logs", dependencies=[requires(Scope.READ_WORKLOADS)])
async def read_logs(version_id: UUID, body: LogQuestion, logs: TheLogs) -> LogReading:
    """Read a version's logs: the latest lines, or the lines after a cursor.

    The request changes nothing. It is a `POST` because a cursor is too long for a query string.
    """
    return await logs.read(version_id, body)
