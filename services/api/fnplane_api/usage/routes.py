"""The HTTP route that returns an account's usage."""

from typing import Annotated

from fastapi import Query, Request

from fnplane_api.accounts.generations import resolve_generation
from fnplane_api.functions.dependencies import MONITORING_SCOPES
from fnplane_api.usage.schemas import UsageQuery, UsageResponse
from fnplane_api.usage.service import UsageService
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router
from fnplane_core.service.routing import listing

routes = router("/v2/nvcf")


@routes.get("/usage")
@listing
async def get_usage(
    caller: Annotated[Principal, requires(*MONITORING_SCOPES, outlives_account=True)],
    query: Annotated[UsageQuery, Query()],
    request: Request,
    service: Annotated[UsageService, provided(UsageService)],
) -> UsageResponse:
    """Get the account's usage over a period of whole hours.

    Calls and LLM tokens count for the account that made the call, whoever owns the function. GPU time counts for the
    account that owns the function or task.
    """
    return await service.usage(caller, query, await resolve_generation(request, caller, query.generation))
