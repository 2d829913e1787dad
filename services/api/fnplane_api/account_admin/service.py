"""Creates, changes and deletes accounts and their clients, on behalf of an admin."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from fnplane_api.account_admin.cleanup import AccountCleaner
from fnplane_api.account_admin.gpu_limits import GpuLimitSync
from fnplane_api.account_admin.resources import AccountResources
from fnplane_api.account_admin.schemas import AccountDetails, AccountPatch, AccountView, NewAccount
from fnplane_api.accounts.store import PARTITION, Account, AccountClient, AccountStore, CleanupState
from fnplane_api.registries.schemas import CredentialView
from fnplane_contracts.accounts import ADMIN_CLIENT, DEFAULT_ACCOUNT, AccountLimits
from fnplane_contracts.errors import Conflict, Invalid, NotFound, Unavailable
from fnplane_core.bus import Bus
from fnplane_core.bus.notices import CLIENTS_CHANGED
from fnplane_core.clock import Clock


@dataclass(frozen=True)
class AccountService:
    """The admin operations on accounts, and on the OAuth clients whose tokens act for them."""

    accounts: AccountStore
    gpu_limits: GpuLimitSync
    resources: AccountResources
    cleaner: AccountCleaner
    bus: Bus
    clock: Clock

    async def create(self, id: str, request: NewAccount) -> Account:
        """Create an account, and undo the creation if any step fails.

        Resources can exist under an account id before the account is created, because an API key or an external
        identity provider's token can name any id. The new account takes over those resources. It does not get the
        resources of a deleted account that had the same id.
        """
        if (before := await self.accounts.record(id)).is_closed:
            try:
                await self.cleaner.clean(before)
            except Invalid as error:
                raise Conflict(f"The deleted account with this id is not gone yet. {error}") from error
            before = await self.accounts.record(id)
            if before.is_closed and before.cleanup is not CleanupState.DONE:
                raise Conflict(f"Account {id} is being deleted.")
        blank = before.changed(name=request.name, limits={}, deleted=False, cleanup=CleanupState.NONE)
        wanted = self._with_limits(blank, request.limits())
        if await self.accounts.exists(id) or (account := await self.accounts.records.save(wanted)) is None:
            raise Conflict(f"Account {id} already exists.")
        async with AsyncExitStack() as undo:
            undo.push_async_callback(self._undo_creation, before)
            if request.admin_client_id:
                was_known = await self.accounts.account_of(request.admin_client_id) is not None
                await self.associate(id, request.admin_client_id)
                undo.push_async_callback(
                    self._detach_client if was_known else self._delete_client, request.admin_client_id
                )
            for credential in request.registry_credentials:
                added = await self.resources.registries.add(id, credential, system=True)
                undo.push_async_callback(self.resources.registries.discard, id, added)
            await self.gpu_limits.sync(account)
            await self.cleaner.sync_apikeys(account)
            undo.pop_all()
        return account

    async def patch(self, id: str, request: AccountPatch) -> Account:
        account = await self.accounts.change(
            id, lambda current: self._with_limits(current.changed(name=request.name or current.name), request.limits())
        )
        await self.gpu_limits.sync(account)
        return account

    async def delete(self, id: str) -> None:
        """Delete an account, or finish an interrupted deletion.

        The account's record is not removed. It is marked as deleted, and each of its limits is set to 0.
        """
        if id == DEFAULT_ACCOUNT:
            raise Invalid("The default account cannot be deleted.")
        account = await self.accounts.record(id)
        if not account.is_closed or account.cleanup is CleanupState.DONE:
            await self.accounts.get(id)
            await self.resources.require_deletable(id)
            zero_limits = dict.fromkeys(AccountLimits.model_fields, 0)
            account = await self.accounts.change(
                id,
                lambda current: self._with_limits(
                    current.changed(deleted=True, cleanup=CleanupState.NONE), zero_limits
                ),
            )
        try:
            await self.cleaner.clean(account)
        except Unavailable as outage:
            raise Unavailable(
                f"Account {id} is deleted, and its cleanup will be retried automatically. {outage}"
            ) from outage
        except Invalid as error:
            raise Conflict(f"Account {id} is deleted, but is not gone yet. {error}") from error

    async def associate(self, id: str, client_id: str) -> None:
        await self.accounts.get(id)

        def claim(existing: AccountClient | None) -> AccountClient:
            if client_id == ADMIN_CLIENT or (existing and existing.account):
                raise Conflict("adminClientId: this client already belongs to an account.")
            return AccountClient(id=client_id, account=id)

        await self.accounts.clients.update((PARTITION, client_id), claim)
        CLIENTS_CHANGED.send(self.bus, "all")

    async def disassociate(self, id: str, client_id: str) -> None:
        await self.accounts.get(id)
        if await self.owner_of(client_id) != id:
            raise Invalid("adminClientId: this client belongs to another account.")
        if client_id == ADMIN_CLIENT:
            raise Invalid("adminClientId: this is the client of admin tokens, which stays with the default account.")
        await self._detach_client(client_id)

    async def owner_of(self, client_id: str) -> str:
        """Return the id of the account that a client belongs to, or raise `NotFound`."""
        if owner := DEFAULT_ACCOUNT if client_id == ADMIN_CLIENT else await self.accounts.account_of(client_id):
            return owner
        raise NotFound("There is no such client.")

    async def clients_by_account(self) -> dict[str, list[str]]:
        """Return the client ids of each account that has clients, by account id.

        Clients that were removed from their account are listed under the empty string.
        """
        by_account = {DEFAULT_ACCOUNT: [ADMIN_CLIENT]}
        for client in await self.accounts.clients.list(PARTITION):
            by_account.setdefault(client.account, []).append(client.id)
        return by_account

    async def views(self, *accounts: Account) -> list[AccountView]:
        clients = await self.clients_by_account()
        return [
            AccountView(**self._view_fields(account), admin_client_ids=clients.get(account.id, []))
            for account in accounts
        ]

    async def details(self, id: str) -> AccountDetails:
        return AccountDetails(
            **self._view_fields(await self.accounts.get(id)),
            client_ids=(await self.clients_by_account()).get(id, []),
            current_number_functions=await self.resources.count_functions(id),
            telemetries=await self.resources.telemetries.all(id),
            registry_credentials=[
                CredentialView.of(id, credential) for credential in await self.resources.registries.all(id)
            ],
        )

    def _view_fields(self, account: Account) -> dict[str, Any]:
        limits = dict(self.accounts.limits_of(account))
        names = {"nca_id": account.id, "name": account.name, "generation": account.generation}
        return limits | names | {"last_updated_at": account.updated_at}

    def _with_limits(self, account: Account, limits: Mapping[str, int]) -> Account:
        # Any change to an account that has had a GPU limit raises the serial, as the change may remove that limit.
        serial = account.gpu_limit_serial + bool("max_gpus_allowed" in limits or account.gpu_limit_serial)
        return account.changed(limits={**account.limits, **limits}, gpu_limit_serial=serial, updated_at=self.clock())

    async def _detach_client(self, client_id: str) -> None:
        """Remove a client (the subject of an external identity provider's tokens) from its account.

        The client's record is kept with an empty account, so that its tokens act for no account. Without a record, the
        settings of the tokens' issuer would choose an account for them, which may be the default account.
        """
        await self.accounts.clients.update((PARTITION, client_id), lambda _: AccountClient(id=client_id, account=""))
        CLIENTS_CHANGED.send(self.bus, "all")

    async def _delete_client(self, client_id: str) -> None:
        await self.accounts.clients.discard(PARTITION, client_id)
        CLIENTS_CHANGED.send(self.bus, "all")

    async def _undo_creation(self, before: Account) -> None:
        """Undo a failed account creation by marking the account's record as deleted.

        The record is not removed, because it holds `gpu_limit_serial`, the counter that numbers the GPU limits sent to
        the `icms` service. A new record would restart that counter from 0, and `icms` would then ignore later limits as
        outdated.
        """
        await self.accounts.change(
            before.id,
            lambda current: self._with_limits(
                current.changed(deleted=True, limits={}, cleanup=before.cleanup), before.limits
            ),
        )
