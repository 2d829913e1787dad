"""HTTP routes for accounts and their clients (subjects of an external identity provider's tokens).

Admins use the routes to manage both. Other services use the internal routes to look them up.
"""

from typing import Annotated

from fastapi import Path, Query

from fnplane_api.account_admin.schemas import (
    AccountDetailsResponse,
    AccountList,
    AccountPatch,
    AccountResponse,
    ClientAssociation,
    ClientId,
    ClientResponse,
    ClientView,
    NewAccount,
)
from fnplane_api.account_admin.service import AccountService
from fnplane_api.accounts.store import Account, AccountStore
from fnplane_contracts.accounts import AccountGenerationLookup, AccountId, AccountLimits, AccountLookup
from fnplane_contracts.scopes import Scope
from fnplane_core.service import provided, requires, router

routes = router()

ACCOUNT_PATH = "/v2/nvcf/accounts/{ncaId}"
IS_ADMIN = [requires(Scope.ACCOUNT_SETUP)]
CAN_READ = [requires(Scope.READ_ACCOUNTS)]
NcaId = Annotated[AccountId, Path(alias="ncaId")]
AccountsDep = Annotated[AccountStore, provided(AccountStore)]
AccountServiceDep = Annotated[AccountService, provided(AccountService)]


async def _account_response(service: AccountService, account: Account) -> AccountResponse:
    (view,) = await service.views(account)
    return AccountResponse(account=view)


@routes.post(ACCOUNT_PATH, dependencies=IS_ADMIN)
async def create_account(id: NcaId, body: NewAccount, service: AccountServiceDep) -> AccountResponse:
    """Create an account.

    Returns 409 if the account exists, or if a deleted account with this id has not been cleaned up yet.
    """
    return await _account_response(service, await service.create(id, body))


@routes.get("/v2/nvcf/accounts", dependencies=IS_ADMIN)
async def list_accounts(service: AccountServiceDep) -> AccountList:
    """List all accounts, with their limits and clients.

    The list has the default account and the accounts that were explicitly created, except for deleted ones. An account
    id that only appears in API keys or tokens is not listed.
    """
    return AccountList(cloud_accounts=await service.views(*await service.accounts.all()))


@routes.get(ACCOUNT_PATH, dependencies=IS_ADMIN)
async def get_account(id: NcaId, service: AccountServiceDep) -> AccountDetailsResponse:
    """Get an account, with its limits, clients, telemetries, registry credentials and number of functions."""
    return AccountDetailsResponse(account=await service.details(id))


@routes.patch(ACCOUNT_PATH, dependencies=IS_ADMIN)
async def patch_account(id: NcaId, body: AccountPatch, service: AccountServiceDep) -> AccountResponse:
    """Change an account's name or limits.

    Lowering a limit below the current usage does not delete or stop anything.
    """
    return await _account_response(service, await service.patch(id, body))


@routes.delete(ACCOUNT_PATH, dependencies=IS_ADMIN, status_code=204)
async def delete_account(id: NcaId, service: AccountServiceDep) -> None:
    """Delete an account, revoke its credentials, and delete its telemetries, registry credentials and assets.

    The request is refused while the account has functions, clusters or tasks (even ended ones), or a function is shared
    with it. The default account cannot be deleted.
    """
    await service.delete(id)


@routes.patch(ACCOUNT_PATH + "/clients/associate", dependencies=IS_ADMIN)
async def associate_client(id: NcaId, body: ClientAssociation, service: AccountServiceDep) -> AccountResponse:
    """Let a client (an identity at an external identity provider) act for the account.

    The client id is the subject of that provider's tokens. Tokens with this subject then act for the account, if their
    issuer has `"clients": true` in `FNPLANE_TRUSTED_ISSUERS`. Otherwise they are refused.
    """
    await service.associate(id, body.admin_client_id)
    return await _account_response(service, await service.accounts.get(id))


@routes.patch(ACCOUNT_PATH + "/clients/disassociate", dependencies=IS_ADMIN)
async def disassociate_client(id: NcaId, body: ClientAssociation, service: AccountServiceDep) -> AccountResponse:
    """Remove a client from the account, so that its tokens no longer act for the account."""
    await service.disassociate(id, body.admin_client_id)
    return await _account_response(service, await service.accounts.get(id))


@routes.get("/v2/nvcf/clients/{clientId:path}", dependencies=IS_ADMIN)
async def get_client(id: Annotated[ClientId, Path(alias="clientId")], service: AccountServiceDep) -> ClientResponse:
    """Get a client, and the account that it belongs to."""
    account = await service.accounts.get(await service.owner_of(id))
    return ClientResponse(client=ClientView(client_id=id, nca_id=account.id, name=account.name))


@routes.get("/internal/v1/accounts/{account}/limits", dependencies=CAN_READ)
async def get_limits(account: AccountId, accounts: AccountsDep) -> AccountLimits:
    """Get an account's limits. An account that was never created has the default limits."""
    return await accounts.limits(account)


@routes.get("/internal/v1/accounts", dependencies=CAN_READ)
async def find_account(
    id: Annotated[str, Query(description="The account's id.")],
    accounts: AccountsDep,
    issued_at: Annotated[
        float | None, Query(alias="issuedAt", description="When a token was issued, in Unix seconds.")
    ] = None,
) -> AccountGenerationLookup:
    """Look up an account id.

    The response has `ncaId` only for the default account, or for an account that an admin has created and that has not
    been fully removed. It also says whether the account is deleted, and how many earlier accounts had the id
    (`generation`).

    To check a token, pass its issue time as `issuedAt`. If an account with this id was deleted after that time, the
    response reports the account as deleted.
    """
    generation = await accounts.generation(id, issued_at)
    return AccountGenerationLookup(
        nca_id=id if await accounts.is_managed(id) else None, generation=generation or 0, deleted=generation is None
    )


@routes.get("/internal/v1/clients", dependencies=CAN_READ)
async def find_account_of_client(
    id: Annotated[str, Query(description="The client's id.")], accounts: AccountsDep
) -> AccountLookup:
    """Look up the account of a client (the subject of an external identity provider's tokens).

    `ncaId` is empty for a client that was removed from its account, and absent for an unknown client.
    """
    return AccountLookup(nca_id=await accounts.account_of(id))
