"""The HTTP route that returns a function's recent stats."""

from typing import Annotated

from fastapi import Query, Response

from fnplane_api.dependencies import FUNCTION, CanWatch, FunctionId, TheFunctions, with_nulls
from fnplane_api.stats.model import KEPT_SECONDS, STEP_SECONDS, Recent
from fnplane_api.stats.schemas import Stats, VersionStats
from fnplane_core.service import provided, router

routes = router("/v2/nvcf/stats")


@routes.get(FUNCTION, response_model=Stats)
async def get_stats(
    function_id: FunctionId,
    caller: CanWatch,
    functions: TheFunctions,
    recent: Annotated[Recent, provided(Recent)],
    seconds: Annotated[int, Query(ge=1, le=KEPT_SECONDS)] = 300,
) -> Response:
    """Get the recent calls, errors, latency, queue depth and instance count of a function's versions.

    Only the function's owner can read them. The response has each version that is deployed, or that had calls or
    instances in the last `seconds`.
    """
    found = [(it, recent.points(it.id, seconds)) for it in await functions.versions(caller, function_id)]
    versions = [
        VersionStats.of(version.id, points)
        for version, points in found
        if version.deployment or any(point.instances or point.sample.figures.calls for point in points)
    ]
    return with_nulls(Stats(step_seconds=STEP_SECONDS, versions=versions))
