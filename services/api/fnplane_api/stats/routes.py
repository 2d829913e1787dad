"""The HTTP route that returns a function's recent stats."""

from typing import Annotated

from fastapi import Query, Response

from fnplane_api.functions.dependencies import (
    FUNCTION_PATH,
    CanMonitor,
    FunctionId,
    FunctionServiceDep,
    response_with_nulls,
)
from fnplane_api.stats.model import RETENTION_SECONDS, STEP_SECONDS, RecentStats
from fnplane_api.stats.schemas import FunctionStats, VersionStats
from fnplane_core.service import provided, router

routes = router("/v2/nvcf/stats")


@routes.get(FUNCTION_PATH, response_model=FunctionStats)
async def get_stats(
    function_id: FunctionId,
    caller: CanMonitor,
    functions: FunctionServiceDep,
    recent: Annotated[RecentStats, provided(RecentStats)],
    seconds: Annotated[int, Query(ge=1, le=RETENTION_SECONDS, description="How many recent seconds to cover.")] = 300,
) -> Response:
    """Get the recent calls, errors, latency, queue depth and instance count of a function's versions.

    Only the function's owner can read them. The response has each version that is deployed, or that had calls or
    instances in the last `seconds`.
    """
    points_by_version = [
        (version, recent.points(version.id, seconds)) for version in await functions.own_versions(caller, function_id)
    ]
    versions = [
        VersionStats.of(version.id, points)
        for version, points in points_by_version
        if version.deployment or any(point.instances or point.sample.call_stats.calls for point in points)
    ]
    return response_with_nulls(FunctionStats(step_seconds=STEP_SECONDS, versions=versions))
