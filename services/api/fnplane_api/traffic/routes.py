"""HTTP routes that read, set and roll back a function's traffic split."""

from typing import Annotated

from fastapi import Response

from fnplane_api.dependencies import FUNCTION, CanWatch, FunctionId, with_nulls
from fnplane_api.traffic.schemas import NewSplit, SplitView
from fnplane_api.traffic.service import Splits
from fnplane_api.traffic.store import Split
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/traffic")

TheSplits = Annotated[Splits, provided(Splits)]
CanDeploy = Annotated[Principal, requires(Scope.DEPLOY_FUNCTION)]


@routes.get(FUNCTION, response_model=SplitView)
async def get_split(function_id: FunctionId, caller: CanWatch, splits: TheSplits) -> Response:
    """Get a function's traffic split, and the previous split that a rollback would restore."""
    return _shown(await splits.get(caller, function_id))


@routes.put(FUNCTION, response_model=SplitView)
async def split_traffic(function_id: FunctionId, body: NewSplit, caller: CanDeploy, splits: TheSplits) -> Response:
    """Split the calls that name no version between the function's versions, by percentage.

    A version that is not listed gets none of those calls.
    """
    return _shown(await splits.put(caller, function_id, body.weights))


@routes.delete(FUNCTION, response_model=SplitView)
async def remove_split(function_id: FunctionId, caller: CanDeploy, splits: TheSplits) -> Response:
    """Remove the traffic split, so that calls that name no version can go to any deployed version."""
    return _shown(await splits.put(caller, function_id, {}))


@routes.post(FUNCTION + "/rollback", response_model=SplitView)
async def roll_back_split(function_id: FunctionId, caller: CanDeploy, splits: TheSplits) -> Response:
    """Restore the previous traffic split, by swapping `weights` and `previous`."""
    return _shown(await splits.roll_back(caller, function_id))


def _shown(split: Split) -> Response:
    return with_nulls(SplitView(weights=split.weights, previous=split.previous))
