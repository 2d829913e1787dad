"""The HTTP route that lists an account's audit log."""

from typing import Annotated

from fastapi import Query, Request
from pydantic import Field, NonNegativeInt

from fnplane_api.accounts.generations import resolve_generation
from fnplane_api.audit.service import AuditedService, AuditService
from fnplane_contracts.audit import AuditPage, AuditQuery
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router
from fnplane_core.service.routing import listing

routes = router("/v2/nvcf")


class AuditFilters(AuditQuery):
    service: list[AuditedService] = Field(default_factory=list)
    """The services whose entries to list. By default, all of them."""
    generation: NonNegativeInt | None = None
    """For admins, when an account id has been reused: which account's log to read.

    The first account that had the id is 0. The default is the latest account.
    """


@routes.get("/audit")
@listing
async def list_audit(
    caller: Annotated[Principal, requires(Scope.READ_AUDIT, outlives_account=True)],
    filters: Annotated[AuditFilters, Query()],
    request: Request,
    audit: Annotated[AuditService, provided(AuditService)],
) -> AuditPage:
    """List the account's audit log entries, newest first.

    To get the next page, send the `cursor` from the response.
    """
    generation = await resolve_generation(request, caller, filters.generation)
    window = AuditQuery(**filters.model_dump(exclude={"service", "generation"}))
    return await audit.page(caller.account, window.narrowed_to(generation.since, generation.until), filters.service)
