"""The route that tells a client about its own credential.

An API key has different permissions for functions and for tasks, so both `api` and `tasks` serve this route.
"""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter

from fnplane_contracts.accounts import CallerIdentity
from fnplane_contracts.scopes import ACCOUNT_SCOPES, Scope
from fnplane_core.identity import Principal
from fnplane_core.service.guards import requires
from fnplane_core.service.routing import router

_USER_SCOPES = sorted(ACCOUNT_SCOPES | {Scope.MANAGE_KEYS, Scope.CLUSTER_MANAGEMENT, Scope.ACCOUNT_SETUP})
_MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def router_under(root: str) -> APIRouter:
    """Return a router that serves `/caller` under a service's root path."""
    routes = router(root)

    @routes.get("/caller")
    async def get_caller(caller: Annotated[Principal, requires(*_USER_SCOPES)]) -> CallerIdentity:
        """Return the subject and account of your credential, its expiry, and the scopes that it has in this service."""
        expires_at = datetime.fromtimestamp(min(caller.expires_at, _MAX_TIMESTAMP), UTC)
        return CallerIdentity(
            subject=caller.subject, nca_id=caller.account, scopes=sorted(caller.scopes), expires_at=expires_at
        )

    return routes
