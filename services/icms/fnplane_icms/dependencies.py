"""FastAPI dependencies that check whether the caller may act for the account that a URL names."""

from typing import Annotated, Any

from fastapi import Depends, Request

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.errors import Forbidden
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import requires
from fnplane_core.service.guards import SENDER

ACCOUNT_PATH = "/accounts/{nca_id}"


def account_in_path(*any_of: Scope) -> Any:
    """Return a FastAPI dependency that authorizes the caller, and gives the account id from the URL path.

    The caller must have one of the scopes in `any_of`. The account must be the caller's own, unless the caller is an
    admin. Use it as `Annotated[str, account_in_path(...)]`.
    """

    async def account(nca_id: AccountId, caller: Annotated[Principal, requires(*any_of)]) -> str:
        if nca_id != caller.account and not caller.is_admin:
            raise Forbidden("Only an admin can act for another account.")
        return nca_id

    return Depends(account)


ManagedAccount = Annotated[str, account_in_path(Scope.CLUSTER_MANAGEMENT)]


async def _is_admin(request: Request) -> bool:
    """Return whether the caller is an admin.

    This dependency does not authenticate the caller. A route that uses it must also depend on `ManagedAccount`, which
    does.
    """
    sender: Principal = request.scope[SENDER]
    return sender.is_admin


CallerIsAdmin = Annotated[bool, Depends(_is_admin)]
