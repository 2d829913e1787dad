"""The HTTP route that lists an account's audit log."""

from typing import Annotated

from fastapi import Query, Request
from pydantic import Field, NonNegativeInt

from fnplane_api.accounts.generations import generation_asked_for
from fnplane_api.audit.service import Audit, Audited
from fnplane_core.audit import Window
from fnplane_core.clients.audit import Entries
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf")


class Filters(Window):
    service: list[Audited] = Field(default_factory=list)
    """The services whose entries to list. By default, all of them."""
    generation: NonNegativeInt | None = None
    """For admins: which of the accounts that have had this id to read, counted from 0. By default, the latest."""


@routes.get("/audit")
async def list_audit(
    caller: Annotated[Principal, requires(Scope.READ_AUDIT, outlives_account=True)],
    filters: Annotated[Filters, Query()],
    request: Request,
    audit: Annotated[Audit, provided(Audit)],
) -> Entries:
    """List the account's audit log entries, newest first.

    To get the next page, send the `cursor` from the response.
    """
    generation = await generation_asked_for(request, caller, filters.generation)
    window = Window(**filters.model_dump(exclude={"service", "generation"}))
    return await audit.page(caller.account, window.within(generation.since, generation.until), filters.service)
