"""The internal route from which `api` collects a service's part of the audit log."""

from typing import Annotated

from fastapi import Query

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.audit import AUDIT_PATH, AuditPage, AuditQuery
from fnplane_contracts.scopes import Scope
from fnplane_core.service.audit_log import AuditLog
from fnplane_core.service.guards import requires
from fnplane_core.service.routing import provided, router

routes = router()


@routes.get(AUDIT_PATH, dependencies=[requires(Scope.COLLECT_AUDIT)])
async def collect_audit(
    account: AccountId, window: Annotated[AuditQuery, Query()], audit_log: Annotated[AuditLog, provided(AuditLog)]
) -> AuditPage:
    """Return this service's audit entries for an account, newest first. `api` merges those of all services."""
    return AuditPage(entries=await audit_log.newest(account, window))
