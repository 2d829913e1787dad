"""HTTP routes with which admins manage accounts and clients, and other services look them up."""

from typing import Annotated

from fastapi import Path, Query

from fnplane_api.accounts.schemas import (
    AccountList,
    AccountPatch,
    Association,
    ClientId,
    ClientView,
    NewAccount,
    OneAccount,
    OneClient,
    OneInDetail,
)
from fnplane_api.accounts.service import Administration
from fnplane_api.accounts.store import Account, Accounts
from fnplane_core.clients.accounts import Found, FoundAccount, Limits
from fnplane_core.identity import AccountId, Scope
from fnplane_core.service import provided, requires, router

routes = router()

ONE = "/v2/nvcf/accounts/{ncaId}"
IS_ADMIN = [requires(Scope.ACCOUNT_SETUP)]
CAN_READ = [requires(Scope.READ_ACCOUNTS)]
NcaId = Annotated[AccountId, Path(alias="ncaId")]
TheAccounts = Annotated[Accounts, provided(Accounts)]
Admin = Annotated[Administration, provided(Administration)]


async def _one(admin: Administration, account: Account) -> OneAccount:
    (view,) = await admin.views(account)
    return OneAccount(account=view)


@routes.post(ONE, dependencies=IS_ADMIN)
async def create_account(id: NcaId, body: NewAccount, admin: Admin) -> OneAccount:
    """Create an account.

    Returns 409 if the account exists, or if a deleted account with this id has not been cleaned up yet.
    """
    return await _one(admin, await admin.create(id, body))


@routes.get("/v2/nvcf/accounts", dependencies=IS_ADMIN)
async def list_accounts(admin: Admin) -> AccountList:
    """List all accounts, with their limits and clients."""
    return AccountList(cloud_accounts=await admin.views(*await admin.accounts.all()))


@routes.get(ONE, dependencies=IS_ADMIN)
async def get_account(id: NcaId, admin: Admin) -> OneInDetail:
    """Get an account, with its limits, clients, telemetries, registry credentials and number of functions."""
    return OneInDetail(account=await admin.details(id))


@routes.patch(ONE, dependencies=IS_ADMIN)
async def patch_account(id: NcaId, body: AccountPatch, admin: Admin) -> OneAccount:
    """Change an account's name or limits.

    Lowering a limit below the current usage does not delete or stop anything.
    """
    return await _one(admin, await admin.patch(id, body))


@routes.delete(ONE, dependencies=IS_ADMIN, status_code=204)
async def delete_account(id: NcaId, admin: Admin) -> None:
    """Delete an account, revoke its credentials, and delete its telemetries, registry credentials and assets.

    The request is refused while the account has functions, tasks or clusters, or a function is shared with it. The
    default account cannot be deleted.
    """
    await admin.delete(id)


@routes.patch(ONE + "/clients/associate", dependencies=IS_ADMIN)
async def associate_client(id: NcaId, body: Association, admin: Admin) -> OneAccount:
    """Associate a client with the account.

    A token from an external issuer whose subject is this client id then acts for the account.
    """
    await admin.associate(id, body.admin_client_id)
    return await _one(admin, await admin.accounts.get(id))


@routes.patch(ONE + "/clients/disassociate", dependencies=IS_ADMIN)
async def disassociate_client(id: NcaId, body: Association, admin: Admin) -> OneAccount:
    """Remove a client from the account, so that its tokens no longer act for the account."""
    await admin.disassociate(id, body.admin_client_id)
    return await _one(admin, await admin.accounts.get(id))


@routes.get("/v2/nvcf/clients/{clientId:path}", dependencies=IS_ADMIN)
async def get_client(id: Annotated[ClientId, Path(alias="clientId")], admin: Admin) -> OneClient:
    """Get a client, and the account that it belongs to."""
    account = await admin.accounts.get(await admin.owner_of(id))
    return OneClient(client=ClientView(client_id=id, nca_id=account.id, name=account.name))


@routes.get("/internal/v1/accounts/{account}/limits", dependencies=CAN_READ)
async def get_limits(account: AccountId, accounts: TheAccounts) -> Limits:
    """Get an account's limits. An account that was never created has the default limits."""
    return await accounts.limits(account)


@routes.get("/internal/v1/accounts", dependencies=CAN_READ)
async def find_account(
    id: str, accounts: TheAccounts, issued_at: Annotated[float | None, Query(alias="issuedAt")] = None
) -> FoundAccount:
    """Look up an account id: whether an admin can act for it, its generation, and whether it is deleted.

    With `issuedAt`, a token's issue time in Unix seconds, the account also counts as deleted if it was deleted after
    that time.
    """
    generation = await accounts.generation(id, issued_at)
    return FoundAccount(
        nca_id=id if await accounts.is_managed(id) else None, generation=generation or 0, deleted=generation is None
    )


@routes.get("/internal/v1/clients", dependencies=CAN_READ)
async def find_account_of_client(id: str, accounts: TheAccounts) -> Found:
    """Look up the account of a client.

    `ncaId` is empty for a client that was removed from its account, and absent for an unknown client.
    """
    return Found(nca_id=await accounts.account_of(id))
