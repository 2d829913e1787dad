"""The internal route from which `api` collects a service's part of the audit log."""

from typing import Annotated

from fastapi import Query

from fnplane_core.audit import Trail, Window
from fnplane_core.clients.audit import PATH, Entries
from fnplane_core.identity import AccountId, Scope
from fnplane_core.service.guards import requires
from fnplane_core.service.routing import provided, router

routes = router()


@routes.get(PATH, dependencies=[requires(Scope.COLLECT_AUDIT)])
async def collect_audit(
    account: AccountId, window: Annotated[Window, Query()], trail: Annotated[Trail, provided(Trail)]
) -> Entries:
    """Return this service's audit entries for an account, newest first. `api` merges those of all services."""
    return Entries(entries=await trail.newest(account, window))
