"""Guards, which decide who may use a route.

Every route that is not marked `PUBLIC` has exactly one guard, which runs before the body is read.
"""

from typing import Any, TypeGuard

from fastapi import Depends, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.openapi.models import SecurityBase as SecurityScheme
from fastapi.security.base import SecurityBase
from pydantic import TypeAdapter, ValidationError

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.errors import Forbidden, NotFound
from fnplane_contracts.scopes import ADMIN_SCOPE_PREFIX, Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.identity.principal import AccountDirectory
from fnplane_core.service.admin_routes import admin_route_of

SENDER = "fnplane.sender"
"""The ASGI scope key under which the authenticated caller is stored.

It is set even if the caller then fails the route's authorization check, so that the refusal can be audited.
"""

_ACCOUNT_ID: TypeAdapter[str] = TypeAdapter(AccountId)


class Guard(SecurityBase):
    """The base class of guards, which decide who may use a route.

    A route declares its guard as a FastAPI dependency. The dependency's value is the caller that the guard's `admit`
    method returned.
    """

    model: SecurityScheme = HTTPBearer()
    scheme_name = "bearer"
    needs_credential = True
    allowed_json_values = 0
    """Raises the limits on a body's JSON values, for agents and workers that pass on a user's JSON of any shape."""

    async def admit(self, request: Request) -> object:
        """Return the caller if the request is allowed. Otherwise raise an error such as `Forbidden`."""
        raise NotImplementedError

    def owner_of(self, request: Request, caller: Any) -> str:
        """Return whose share of the process's memory and time a request uses, given the caller that `admit` returned.

        By default, all the callers of one kind of guard share.
        """
        return f"/{type(self).__name__}"

    async def __call__(self, request: Request) -> object:
        return request.scope["fnplane.caller"]


class ScopeGuard(Guard):
    """A route guard that admits a caller who holds at least one of the guard's scopes.

    When an admin acts for another account, under `/accounts/{ncaId}`, each scope `X` is required as `admin:X`.
    """

    def __init__(self, *any_of: Scope, outlives_account: bool = False) -> None:
        self.any_of = any_of
        self._outlives_account = outlives_account

    async def admit(self, request: Request) -> Principal:
        authenticator: Authenticator = request.app.state.components[Authenticator]
        principal = await authenticator.authenticate(request.headers.get("authorization"))
        request.scope[SENDER] = principal
        if (admin_route := admin_route_of(request.scope)) is None:
            principal.require(*self.any_of)
            return principal
        needed = [ADMIN_SCOPE_PREFIX + scope for scope in self.any_of]
        if principal.scopes.isdisjoint(needed):
            raise Forbidden(f"This needs a token with the scope {' or '.join(needed)}.")
        accounts: AccountDirectory = request.app.state.accounts
        if not (
            is_account_id(admin_route.account)
            and (self._outlives_account or await accounts.is_managed(admin_route.account))
        ):
            raise NotFound(f"There is no account {admin_route.account}.")
        return admin_route.acting_principal(principal)


def owner_of_principal(principal: Principal) -> str:
    """Return whose limits a user's or a service's request counts against.

    Admins have limits apart from their account's, so that they can still act when the account is at its limits.
    """
    if not principal.account:
        return f"/{principal.subject}"
    return f"{principal.account}/admin" if principal.is_admin else principal.account


def is_account_id(text: object) -> TypeGuard[str]:
    try:
        _ACCOUNT_ID.validate_python(text)
    except ValidationError:
        return False
    return True


def requires(*any_of: Scope, outlives_account: bool = False) -> Any:
    """Return a FastAPI dependency that requires the caller to hold at least one of the scopes.

    Use it as `Annotated[Principal, requires(...)]`, or in a route's `dependencies`.

    An admin can call the route for another account, under `/accounts/{ncaId}`. Such a request normally gets 404 if that
    account was deleted or never existed. Set `outlives_account` to skip that check, on a route whose data remains after
    an account is deleted, such as the audit log.
    """
    return Depends(ScopeGuard(*any_of, outlives_account=outlives_account))


async def allow_anyone() -> None:
    """Allow every request. This dependency takes the place of a guard on a public route."""


PUBLIC = [Depends(allow_anyone)]
