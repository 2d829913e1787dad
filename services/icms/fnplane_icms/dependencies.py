"""FastAPI dependencies that authorize the account in a route's path, shared by all features."""

from typing import Annotated, Any

from fastapi import Depends, Request

from fnplane_core.errors import Forbidden
from fnplane_core.identity import AccountId, Principal, Scope
from fnplane_core.service import provided, requires
from fnplane_core.service.guards import SENDER
from fnplane_icms.clusters.service import Clusters

ACCOUNT = "/accounts/{nca_id}"


def account_in_path(*any_of: Scope) -> Any:
    """Return a dependency that requires one of the scopes, and gives the account id in the path.

    The account must be the caller's own, unless the caller is an admin. Use it as `Annotated[str,
    account_in_path(...)]`.
    """

    async def account(nca_id: AccountId, caller: Annotated[Principal, requires(*any_of)]) -> str:
        if nca_id != caller.account and not caller.is_admin:
            raise Forbidden("Only an admin can act for another account.")
        return nca_id

    return Depends(account)


Manager = Annotated[str, account_in_path(Scope.CLUSTER_MANAGEMENT)]


async def _is_admin(request: Request) -> bool:
    """Return whether the caller is an admin. The route must also depend on `ManagedAccount`, which authenticates it."""
    sender: Principal = request.scope[SENDER]
    return sender.is_admin


ByAdmin = Annotated[bool, Depends(_is_admin)]
TheClusters = Annotated[Clusters, provided(Clusters)]
