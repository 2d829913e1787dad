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
    return _shown(await splits.get(caller, function_id))


@routes.put(FUNCTION, response_model=SplitView)
async def split_traffic(function_id: FunctionId, body: NewSplit, caller: CanDeploy, splits: TheSplits) -> Response:
    """Share out the calls that name no version. A version that is left out gets none of them."""
    return _shown(await splits.put(caller, function_id, body.weights))


@routes.delete(FUNCTION, response_model=SplitView)
async def remove_split(function_id: FunctionId, caller: CanDeploy, splits: TheSplits) -> Response:
    """Let any deployed version take calls again."""
    return _shown(await splits.put(caller, function_id, {}))


@routes.post(FUNCTION + "/rollback", response_model=SplitView)
async def roll_back_split(function_id: FunctionId, caller: CanDeploy, splits: TheSplits) -> Response:
    """Swap `weights` and `previous`."""
    return _shown(await splits.roll_back(caller, function_id))


def _shown(split: Split) -> Response:
    return with_nulls(SplitView(weights=split.weights, previous=split.previous))
