"""The route that tells a client about its own credential.

An API key has a separate policy for each service, so each service that accepts keys serves this route.
"""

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
    """The identity and scopes of the credential that made the request."""

    subject: str
    """The API key's owner or the token's subject."""
    nca_id: str
    """The account that the credential acts for."""
    scopes: list[str]
    """The scopes that the credential holds in this service."""
    expires_at: datetime
    """When the credential expires."""


def under(root: str) -> APIRouter:
    routes = router(root)

    @routes.get("/caller")
    async def get_caller(caller: Annotated[Principal, requires(*_OF_USERS)]) -> Caller:
        """Return the subject and account of your credential, its expiry, and the scopes that it has in this service."""
        expires_at = datetime.fromtimestamp(min(caller.expires_at, _LAST_TIME), UTC)
        return Caller(
            subject=caller.subject, nca_id=caller.account, scopes=sorted(caller.scopes), expires_at=expires_at
        )

    return routes
