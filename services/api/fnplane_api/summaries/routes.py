"""HTTP routes that summarize whether functions would serve a call."""

from typing import Annotated

from fnplane_api.functions.dependencies import FUNCTION_PATH, FunctionId
from fnplane_api.functions.routes import CanList
from fnplane_api.summaries.service import SummaryService
from fnplane_contracts.api.summaries import SummaryList, SummaryResponse
from fnplane_core.service import provided, router
from fnplane_core.service.routing import listing

routes = router("/v2/nvcf/summaries")

SummaryServiceDep = Annotated[SummaryService, provided(SummaryService)]


@routes.get("/functions")
@listing
async def list_summaries(caller: CanList, summaries: SummaryServiceDep) -> SummaryList:
    """Summarize the status of each function that the caller can see, including those shared with its account."""
    return SummaryList(summaries=await summaries.all(caller))


@routes.get(FUNCTION_PATH)
async def get_summary(function_id: FunctionId, caller: CanList, summaries: SummaryServiceDep) -> SummaryResponse:
    """Summarize a function's status: whether a call would be served, each version's share of calls, and any cause.

    Causes, weights, instance counts and the rollout in progress are shown only to the function's own account, and only
    with the scope `list_functions_details` or `deploy_function`.
    """
    return SummaryResponse(summary=await summaries.one(caller, function_id))
