from typing import Annotated

from fastapi import Query
from pydantic import Field

from fnplane_api.audit.service import Audit, Audited
from fnplane_core.audit import Window
from fnplane_core.clients.audit import Entries
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf")


class Filters(Window):
    service: list[Audited] = Field(default_factory=list)


@routes.get("/audit")
async def list_audit(
    caller: Annotated[Principal, requires(Scope.READ_AUDIT, outlives_account=True)],
    filters: Annotated[Filters, Query()],
    audit: Annotated[Audit, provided(Audit)],
) -> Entries:
    """Newest first. Send a page's `cursor` for the next."""
    return await audit.page(caller.account, Window(**filters.model_dump(exclude={"service"})), filters.service)
