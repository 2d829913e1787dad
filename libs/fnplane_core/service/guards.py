"""Guards decide who may use a route. Every route names exactly one, and it runs before the body is read."""

from typing import Any

from fastapi import Depends, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.openapi.models import SecurityBase as SecurityScheme
from fastapi.security.base import SecurityBase

from fnplane_core.identity import Principal, Scope
from fnplane_core.identity.authenticator import Authenticator


class Guard(SecurityBase):
    """As a dependency, it gives the route whatever `admit` returned."""

    model: SecurityScheme = HTTPBearer()
    scheme_name = "bearer"

    async def admit(self, request: Request) -> object:
        """Return the caller, or raise."""
        raise NotImplementedError

    async def __call__(self, request: Request) -> object:
        return request.scope["fnplane.caller"]


class ScopeGuard(Guard):
    def __init__(self, *any_of: Scope) -> None:
        self.any_of = any_of

    async def admit(self, request: Request) -> Principal:
        authenticator: Authenticator = request.app.state.parts[Authenticator]
        principal = await authenticator.authenticate(request.headers.get("authorization"))
        principal.require(*self.any_of)
        return principal


def requires(*any_of: Scope) -> Any:
    """For `Annotated[Principal, requires(...)]`, or a route's `dependencies`."""
    return Depends(ScopeGuard(*any_of))


async def anyone() -> None:
    """Stands in for the guard of a route that needs no credential."""


PUBLIC = [Depends(anyone)]
