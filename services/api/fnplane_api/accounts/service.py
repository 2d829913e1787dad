"""Creates, changes and deletes accounts and their clients, on behalf of an admin."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from fnplane_api.accounts.cleanup import Cleaner
from fnplane_api.accounts.gpu_limits import GpuLimits
from fnplane_api.accounts.holdings import Holdings
from fnplane_api.accounts.schemas import AccountDetails, AccountPatch, AccountView, NewAccount
from fnplane_api.accounts.store import SHELF, Account, AccountClient, Accounts, Cleanup
from fnplane_api.registries.schemas import CredentialView
from fnplane_core.bus import Bus
from fnplane_core.clients.accounts import Limits
from fnplane_core.clock import Clock
from fnplane_core.errors import Conflict, Invalid, NotFound, Unavailable
from fnplane_core.identity import ADMIN_CLIENT, DEFAULT_ACCOUNT
from fnplane_core.notices import CLIENTS_CHANGED


@dataclass(frozen=True)
class Administration:
    accounts: Accounts
    gpu_limits: GpuLimits
    holdings: Holdings
    cleaner: Cleaner
    bus: Bus
    clock: Clock

    async def create(self, id: str, given: NewAccount) -> Account:
        """Create an account, and undo the creation if any step fails.

        The account adopts the resources that API keys and external tokens already created under its id. It inherits
        nothing from a deleted account with the same id.
        """
        if (before := await self.accounts.record(id)).is_closed:
            try:
                await self.cleaner.clean(before)
            except Invalid as obstacle:
                raise Conflict(f"The deleted account with this id is not gone yet. {obstacle}") from obstacle
            before = await self.accounts.record(id)
            if before.is_closed and before.cleanup is not Cleanup.DONE:
                raise Conflict(f"Account {id} is being deleted.")
        blank = before.changed(name=given.name, limits={}, deleted=False, cleanup=Cleanup.NONE)
        wanted = self._limited(blank, given.limits())
        if await self.accounts.exists(id) or (account := await self.accounts.records.save(wanted)) is None:
            raise Conflict(f"Account {id} already exists.")
        async with AsyncExitStack() as undo:
            undo.push_async_callback(self._restore, before)
            if given.admin_client_id:
                was_known = await self.accounts.account_of(given.admin_client_id) is not None
                await self.associate(id, given.admin_client_id)
                undo.push_async_callback(self._remove if was_known else self._forget, given.admin_client_id)
            for credential in given.registry_credentials:
                added = await self.holdings.registries.add(id, credential, system=True)
                undo.push_async_callback(self.holdings.registries.discard, id, added)
            await self.gpu_limits.tell(account)
            await self.cleaner.tell_apikeys(account)
            undo.pop_all()
        return account

    async def patch(self, id: str, given: AccountPatch) -> Account:
        account = await self.accounts.change(
            id, lambda it: self._limited(it.changed(name=given.name or it.name), given.limits())
        )
        await self.gpu_limits.tell(account)
        return account

    async def delete(self, id: str) -> None:
        """Delete an account, or finish an interrupted deletion. Its record remains, with every limit set to 0."""
        if id == DEFAULT_ACCOUNT:
            raise Invalid("The default account cannot be deleted.")
        account = await self.accounts.record(id)
        if not account.is_closed or account.cleanup is Cleanup.DONE:
            await self.accounts.get(id)
            await self.holdings.require_deletable(id)
            nothing = dict.fromkeys(Limits.model_fields, 0)
            account = await self.accounts.change(
                id, lambda it: self._limited(it.changed(deleted=True, cleanup=Cleanup.NONE), nothing)
            )
        try:
            await self.cleaner.clean(account)
        except Unavailable as outage:
            raise Unavailable(
                f"Account {id} is deleted, and its cleanup will be retried automatically. {outage}"
            ) from outage
        except Invalid as obstacle:
            raise Conflict(f"Account {id} is deleted, but is not gone yet. {obstacle}") from obstacle

    async def associate(self, id: str, client_id: str) -> None:
        await self.accounts.get(id)

        def claim(known: AccountClient | None) -> AccountClient:
            if client_id == ADMIN_CLIENT or (known and known.account):
                raise Conflict("adminClientId: this client already belongs to an account.")
            return AccountClient(id=client_id, account=id)

        await self.accounts.clients.update((SHELF, client_id), claim)
        CLIENTS_CHANGED.send(self.bus, "all")

    async def disassociate(self, id: str, client_id: str) -> None:
        await self.accounts.get(id)
        if await self.owner_of(client_id) != id:
            raise Invalid("adminClientId: this client belongs to another account.")
        if client_id == ADMIN_CLIENT:
            raise Invalid("adminClientId: this is the client of admin tokens, which stays with the default account.")
        await self._remove(client_id)

    async def owner_of(self, client_id: str) -> str:
        """Return the id of the account that a client belongs to, or raise `NotFound`."""
        if owner := DEFAULT_ACCOUNT if client_id == ADMIN_CLIENT else await self.accounts.account_of(client_id):
            return owner
        raise NotFound("There is no such client.")

    async def clients(self) -> dict[str, list[str]]:
        """Return the client ids of every account, by account id."""
        found = {DEFAULT_ACCOUNT: [ADMIN_CLIENT]}
        for client in await self.accounts.clients.list(SHELF):
            found.setdefault(client.account, []).append(client.id)
        return found

    async def views(self, *accounts: Account) -> list[AccountView]:
        clients = await self.clients()
        return [AccountView(**self._shown(it), admin_client_ids=clients.get(it.id, [])) for it in accounts]

    async def details(self, id: str) -> AccountDetails:
        return AccountDetails(
            **self._shown(await self.accounts.get(id)),
            client_ids=(await self.clients()).get(id, []),
            current_number_functions=await self.holdings.functions(id),
            telemetries=await self.holdings.telemetries.all(id),
            registry_credentials=[
                CredentialView.of(id, credential) for credential in await self.holdings.registries.all(id)
            ],
        )

    def _shown(self, account: Account) -> dict[str, Any]:
        limits = dict(self.accounts.limits_of(account))
        names = {"nca_id": account.id, "name": account.name, "generation": account.generation}
        return limits | names | {"last_updated_at": account.updated_at}

    def _limited(self, account: Account, limits: Mapping[str, int]) -> Account:
        # Any change to an account that has had a GPU limit raises the serial, as the change may remove that limit.
        serial = account.gpu_limit_serial + bool("max_gpus_allowed" in limits or account.gpu_limit_serial)
        return account.changed(limits={**account.limits, **limits}, gpu_limit_serial=serial, updated_at=self.clock())

    async def _remove(self, client_id: str) -> None:
        """Remove a client from its account, but keep its record, so that its tokens act for no account."""
        await self.accounts.clients.update((SHELF, client_id), lambda _: AccountClient(id=client_id, account=""))
        CLIENTS_CHANGED.send(self.bus, "all")

    async def _forget(self, client_id: str) -> None:
        await self.accounts.clients.discard(SHELF, client_id)
        CLIENTS_CHANGED.send(self.bus, "all")

    async def _restore(self, before: Account) -> None:
        """Undo a failed creation. The record is kept, because its GPU limit serial must never decrease."""
        await self.accounts.change(
            before.id,
            lambda it: self._limited(it.changed(deleted=True, limits={}, cleanup=before.cleanup), before.limits),
        )
