"""What the routes of every feature ask for."""

from typing import Annotated, Any

from fastapi import Depends

from fnplane_core.errors import Forbidden
from fnplane_core.identity import AccountId, Principal, Scope
from fnplane_core.service import provided, requires
from fnplane_icms.clusters.service import Clusters

ACCOUNT = "/accounts/{nca_id}"


def account_in_path(*any_of: Scope) -> Any:
    """For `Annotated[str, account_in_path(...)]`: the caller's own account or, for an admin, any."""

    async def account(nca_id: AccountId, caller: Annotated[Principal, requires(*any_of)]) -> str:
        if nca_id != caller.account and not caller.is_admin:
            raise Forbidden("Only an admin can act for another account.")
        return nca_id

    return Depends(account)


Manager = Annotated[str, account_in_path(Scope.CLUSTER_MANAGEMENT)]
TheClusters = Annotated[Clusters, provided(Clusters)]
