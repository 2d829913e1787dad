"""Revokes a deleted account's credentials and removes its resources.

The deletion itself is a single write to the account's record. Each cleanup step is idempotent, and a periodic sweep
repeats the steps until all have succeeded, so a crash or an outage only delays them. The account id cannot be reused
until then.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from fnplane_api.accounts.gpu_limits import GpuLimits
from fnplane_api.accounts.holdings import Holdings, Removal
from fnplane_api.accounts.store import SHELF, Account, AccountClient, Accounts, Cleanup
from fnplane_api.audit.service import Audit
from fnplane_core.audit import Window
from fnplane_core.bus import Bus
from fnplane_core.clients.apikeys import AccountState, ApiKeysClient
from fnplane_core.clock import Clock
from fnplane_core.errors import Invalid, NotFound
from fnplane_core.identity.keys import digest_of
from fnplane_core.notices import ACCOUNT_DELETED, CLIENTS_CHANGED

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cleaner:
    """Finishes account deletions, both during the delete request and in a periodic sweep."""

    accounts: Accounts
    holdings: Holdings
    gpu_limits: GpuLimits
    apikeys: ApiKeysClient
    audit: Audit
    bus: Bus
    clock: Clock
    _told: dict[str, int] = field(default_factory=dict)
    """The last serial that was sent to `apikeys`, by account id.

    It is kept only in memory, so a restart sends every state again, which also repairs a store restored from backup.
    """
    _warned: set[str] = field(default_factory=set)

    async def clean(self, account: Account) -> None:
        """Finish deleting an account. Raise `Invalid` if it has a resource that an admin must delete first."""
        if account.cleanup is Cleanup.NONE:
            deletions = [*account.deletions, self.clock()]
            await self._change(account, deletions=deletions, cleanup=Cleanup.PENDING)
        await self.tell_apikeys(account)
        await self.holdings.leave_clusters(account.id, account.generation)
        await self.gpu_limits.tell(await self.accounts.record(account.id))
        try:
            await self.holdings.require_deletable(account.id)
        except Invalid:  # The resource was left by release 0.1, or created by a request that raced the deletion.
            await self._change(account, cleanup=Cleanup.PENDING)
            raise
        await self._remove_holdings(account)
        if account.cleanup is not Cleanup.DONE:
            # All audit entries so far belong to the deleted account, so its generation must end after the newest one,
            # even if a clock that ran ahead dated that entry.
            newest = (await self.audit.page(account.id, Window(limit=1), [])).entries
            ended_at = max([self.clock(), *(entry.time + timedelta(milliseconds=1) for entry in newest)])
            deletions = [*account.deletions[: account.generation], ended_at]
            await self._change(account, deletions=deletions, cleanup=Cleanup.DONE)

    async def tell_apikeys(self, account: Account) -> None:
        """Send the account's state to `apikeys`.

        `apikeys` then revokes the keys of deleted accounts that had this id, and accepts those of the current account.
        """
        state = AccountState(serial=account.gpu_limit_serial, generation=account.generation, deleted=account.is_closed)
        if not (account.is_closed or account.deletions) or self._told.get(account.id) == state.serial:
            return
        try:
            await self.apikeys.set_account_state(account.id, state)
            self._told[account.id] = state.serial
        finally:  # Notify even if `apikeys` is down, or services would keep trusting their cached keys.
            if account.is_closed:
                ACCOUNT_DELETED.send(self.bus, digest_of(account.id))

    async def sweep(self) -> None:
        """Finish deletions that were interrupted, and those that release 0.1 made without a cleanup."""
        accounts = await self.accounts.records.list(SHELF)
        for account in accounts:  # Revoke keys first, so that another service's outage cannot delay that.
            await self.tell_apikeys(account)
        for account in accounts:
            if account.is_closed and account.cleanup is not Cleanup.DONE:
                await self._clean_or_warn(account)
            elif not account.is_closed and account.cleanup is not Cleanup.NONE:  # A release 0.1 replica recreated it.
                await self.accounts.records.replace(account.changed(cleanup=Cleanup.NONE))

    async def _clean_or_warn(self, account: Account) -> None:
        try:
            await self.clean(account)
        except Invalid as obstacle:
            if account.id not in self._warned:
                self._warned.add(account.id)
                log.warning("The id of a deleted account cannot be used again yet: %s", obstacle)

    async def _remove_holdings(self, account: Account) -> None:
        clients = [it for it in await self.accounts.clients.list(SHELF) if it.account == account.id]
        removals: list[Removal] = [
            *(partial(self._remove_client, it) for it in clients),
            *await self.holdings.removals(account.id),
        ]
        # Check after listing: another replica may have finished the cleanup, and the listed resources may then belong
        # to a new account with the same id.
        if _is_same(await self.accounts.record(account.id), account):
            for remove in removals:
                with suppress(NotFound):
                    await remove()

    async def _remove_client(self, client: AccountClient) -> None:
        await self.accounts.clients.replace(client.changed(account=""))
        CLIENTS_CHANGED.send(self.bus, "all")

    async def _change(self, account: Account, **fields: object) -> None:
        """Update the account's record, unless another replica has finished the cleanup or the id has been reused."""

        def change(current: Account | None) -> Account:
            assert current
            overtaken = current.cleanup is Cleanup.DONE and account.cleanup is not Cleanup.DONE
            return current.changed(**fields) if _is_same(current, account) and not overtaken else current

        await self.accounts.records.update((SHELF, account.id), change)


def _is_same(current: Account, deleted: Account) -> bool:
    return current.is_closed and current.generation == deleted.generation
