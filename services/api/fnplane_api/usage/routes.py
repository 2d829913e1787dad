"""The HTTP route that returns an account's usage."""

from typing import Annotated

from fastapi import Query, Request

from fnplane_api.accounts.generations import generation_asked_for
from fnplane_api.dependencies import WATCHING
from fnplane_api.usage.schemas import Asked, Usage
from fnplane_api.usage.service import Bills
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf")


@routes.get("/usage")
async def get_usage(
    caller: Annotated[Principal, requires(*WATCHING, outlives_account=True)],
    asked: Annotated[Asked, Query()],
    request: Request,
    bills: Annotated[Bills, provided(Bills)],
) -> Usage:
    """Get the account's usage over a period of whole hours.

    Calls and LLM tokens count for the account that made the call, whoever owns the function. GPU time counts for the
    account that owns the function or task.
    """
    return await bills.usage(caller, asked, await generation_asked_for(request, caller, asked.generation))
