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
    """The account's calls and their tokens, to whoever's function, and the GPU time of its own functions and tasks."""
    return await bills.usage(caller, asked, await generation_asked_for(request, caller, asked.generation))
