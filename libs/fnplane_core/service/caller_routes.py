"""The route by which a client learns what its credential is. A key has a policy for each service, so each has it."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter

from fnplane_core.identity import Principal, Scope
from fnplane_core.identity.scopes import ACCOUNT_SCOPES
from fnplane_core.service.guards import requires
from fnplane_core.service.routing import router
from fnplane_core.wire import Wire

_OF_USERS = sorted(ACCOUNT_SCOPES | {Scope.MANAGE_KEYS, Scope.CLUSTER_MANAGEMENT, Scope.ACCOUNT_SETUP})
_LAST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Caller(Wire):
    subject: str
    nca_id: str
    scopes: list[str]
    expires_at: datetime


def under(root: str) -> APIRouter:
    routes = router(root)

    @routes.get("/caller")
    async def get_caller(caller: Annotated[Principal, requires(*_OF_USERS)]) -> Caller:
        """Whom the credential stands for, and the scopes that it has with this service."""
        expires_at = datetime.fromtimestamp(min(caller.expires_at, _LAST_TIME), UTC)
        return Caller(
            subject=caller.subject, nca_id=caller.account, scopes=sorted(caller.scopes), expires_at=expires_at
        )

    return routes
