"""HTTP routes that read, set and roll back a function's traffic split."""

from typing import Annotated

from fastapi import Response

from fnplane_api.functions.dependencies import FUNCTION_PATH, CanMonitor, FunctionId, response_with_nulls
from fnplane_api.traffic.schemas import NewSplit, SplitView
from fnplane_api.traffic.service import TrafficService
from fnplane_api.versions.traffic_split import TrafficSplit
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/traffic")

TrafficServiceDep = Annotated[TrafficService, provided(TrafficService)]
CanDeploy = Annotated[Principal, requires(Scope.DEPLOY_FUNCTION)]


@routes.get(FUNCTION_PATH, response_model=SplitView)
async def get_split(function_id: FunctionId, caller: CanMonitor, splits: TrafficServiceDep) -> Response:
    """Get a function's traffic split, and the previous split that a rollback would restore."""
    return _split_response(await splits.get(caller, function_id))


@routes.put(FUNCTION_PATH, response_model=SplitView)
async def split_traffic(
    function_id: FunctionId, body: NewSplit, caller: CanDeploy, splits: TrafficServiceDep
) -> Response:
    """Set each version's percentage of the calls that do not specify a version.

    A version that is not listed gets none of those calls. If any of the function's versions can take calls, at least
    one such version must get a share, or the request is refused.
    """
    return _split_response(await splits.put(caller, function_id, body.weights))


@routes.delete(FUNCTION_PATH, response_model=SplitView)
async def remove_split(function_id: FunctionId, caller: CanDeploy, splits: TrafficServiceDep) -> Response:
    """Remove the traffic split, so that any deployed version can get calls that specify no version."""
    return _split_response(await splits.put(caller, function_id, {}))


@routes.post(FUNCTION_PATH + "/rollback", response_model=SplitView)
async def roll_back_split(function_id: FunctionId, caller: CanDeploy, splits: TrafficServiceDep) -> Response:
    """Restore the previous traffic split; a second rollback undoes the first.

    The current split (`weights`) and the previous one (`previous`) change places.
    """
    return _split_response(await splits.roll_back(caller, function_id))


def _split_response(split: TrafficSplit) -> Response:
    return response_with_nulls(SplitView(weights=split.weights, previous=split.previous))
