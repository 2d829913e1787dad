"""Guards decide who may use a route. Every route names exactly one, and it runs before the body is read."""

from typing import Any, TypeGuard

from fastapi import Depends, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.openapi.models import SecurityBase as SecurityScheme
from fastapi.security.base import SecurityBase
from pydantic import TypeAdapter, ValidationError

from fnplane_core.errors import Forbidden, NotFound
from fnplane_core.identity import AccountId, Principal, Scope
from fnplane_core.identity.accounts import AccountDirectory
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.identity.scopes import FOR_ANY_ACCOUNT
from fnplane_core.service.twins import twin_of

SENDER = "fnplane.sender"
"""The key in the ASGI scope of whoever the credential belongs to, even if the guard refuses them."""

_ACCOUNT_ID: TypeAdapter[str] = TypeAdapter(AccountId)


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
    def __init__(self, *any_of: Scope, outlives_account: bool = False) -> None:
        self.any_of = any_of
        self._outlives_account = outlives_account

    async def admit(self, request: Request) -> Principal:
        authenticator: Authenticator = request.app.state.parts[Authenticator]
        principal = await authenticator.authenticate(request.headers.get("authorization"))
        request.scope[SENDER] = principal
        if (twin := twin_of(request.scope)) is None:
            principal.require(*self.any_of)
            return principal
        needed = [FOR_ANY_ACCOUNT + scope for scope in self.any_of]
        if principal.scopes.isdisjoint(needed):
            raise Forbidden(f"This needs a token with the scope {' or '.join(needed)}.")
        accounts: AccountDirectory = request.app.state.accounts
        if not (is_account_id(twin.account) and (self._outlives_account or await accounts.is_managed(twin.account))):
            raise NotFound(f"There is no account {twin.account}.")
        return twin.acting(principal)


def is_account_id(text: object) -> TypeGuard[str]:
    try:
        _ACCOUNT_ID.validate_python(text)
    except ValidationError:
        return False
    return True


def requires(*any_of: Scope, outlives_account: bool = False) -> Any:
    """For `Annotated[Principal, requires(...)]`, or a route's `dependencies`.

    With `outlives_account`, the route's twin also works for an account that is gone, or was never made.
    """
    return Depends(ScopeGuard(*any_of, outlives_account=outlives_account))


async def anyone() -> None:
    """Stands in for the guard of a route that needs no credential."""


PUBLIC = [Depends(anyone)]
