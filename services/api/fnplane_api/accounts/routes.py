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
    return await _one(admin, await admin.create(id, body))


@routes.get("/v2/nvcf/accounts", dependencies=IS_ADMIN)
async def list_accounts(admin: Admin) -> AccountList:
    return AccountList(cloud_accounts=await admin.views(*await admin.accounts.all()))


@routes.get(ONE, dependencies=IS_ADMIN)
async def get_account(id: NcaId, admin: Admin) -> OneInDetail:
    return OneInDetail(account=await admin.details(id))


@routes.patch(ONE, dependencies=IS_ADMIN)
async def patch_account(id: NcaId, body: AccountPatch, admin: Admin) -> OneAccount:
    """A limit below what the account has takes nothing away."""
    return await _one(admin, await admin.patch(id, body))


@routes.delete(ONE, dependencies=IS_ADMIN, status_code=204)
async def delete_account(id: NcaId, admin: Admin) -> None:
    await admin.delete(id)


@routes.patch(ONE + "/clients/associate", dependencies=IS_ADMIN)
async def associate_client(id: NcaId, body: Association, admin: Admin) -> OneAccount:
    """An outside token with this subject then acts for the account."""
    await admin.associate(id, body.admin_client_id)
    return await _one(admin, await admin.accounts.get(id))


@routes.patch(ONE + "/clients/disassociate", dependencies=IS_ADMIN)
async def disassociate_client(id: NcaId, body: Association, admin: Admin) -> OneAccount:
    await admin.disassociate(id, body.admin_client_id)
    return await _one(admin, await admin.accounts.get(id))


@routes.get("/v2/nvcf/clients/{clientId:path}", dependencies=IS_ADMIN)
async def get_client(id: Annotated[ClientId, Path(alias="clientId")], admin: Admin) -> OneClient:
    account = await admin.accounts.get(await admin.owner_of(id))
    return OneClient(client=ClientView(client_id=id, nca_id=account.id, name=account.name))


@routes.get("/internal/v1/accounts/{account}/limits", dependencies=CAN_READ)
async def get_limits(account: AccountId, accounts: TheAccounts) -> Limits:
    return await accounts.limits(account)


@routes.get("/internal/v1/accounts", dependencies=CAN_READ)
async def find_account(
    id: str, accounts: TheAccounts, issued_at: Annotated[float | None, Query(alias="issuedAt")] = None
) -> FoundAccount:
    generation = await accounts.generation(id, issued_at)
    return FoundAccount(
        nca_id=id if await accounts.is_managed(id) else None, generation=generation or 0, deleted=generation is None
    )


@routes.get("/internal/v1/clients", dependencies=CAN_READ)
async def find_account_of_client(id: str, accounts: TheAccounts) -> Found:
    return Found(nca_id=await accounts.account_of(id))
