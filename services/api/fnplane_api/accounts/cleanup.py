"""Revoking a deleted account's credentials, and removing what it had.

The deletion itself is one write to the account's record. Each step here is safe to repeat, and a sweep repeats them
until all have succeeded, so a crash or an outage only delays them. The id cannot be used again before then.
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
    accounts: Accounts
    holdings: Holdings
    gpu_limits: GpuLimits
    apikeys: ApiKeysClient
    audit: Audit
    bus: Bus
    clock: Clock
    _told: dict[str, int] = field(default_factory=dict)
    """The serial that `apikeys` has for each id. It is not stored, so a restart also repairs a restored store."""
    _warned: set[str] = field(default_factory=set)

    async def clean(self, account: Account) -> None:
        """Finish a deletion. Raises `Invalid` if the account has something that an admin must delete."""
        if account.cleanup is Cleanup.NONE:
            deletions = [*account.deletions, self.clock()]
            await self._change(account, deletions=deletions, cleanup=Cleanup.PENDING)
        await self.tell_apikeys(account)
        await self.holdings.leave_clusters(account.id, account.generation)
        await self.gpu_limits.tell(await self.accounts.record(account.id))
        try:
            await self.holdings.require_deletable(account.id)
        except Invalid:  # Release 0.1 left it, or a request that was under way at the deletion made it.
            await self._change(account, cleanup=Cleanup.PENDING)
            raise
        await self._remove_holdings(account)
        if account.cleanup is not Cleanup.DONE:
            # Every entry so far is the deleted account's, even one that a clock which ran ahead has dated.
            newest = (await self.audit.page(account.id, Window(limit=1), [])).entries
            ended_at = max([self.clock(), *(entry.time + timedelta(milliseconds=1) for entry in newest)])
            deletions = [*account.deletions[: account.generation], ended_at]
            await self._change(account, deletions=deletions, cleanup=Cleanup.DONE)

    async def tell_apikeys(self, account: Account) -> None:
        """Have `apikeys` revoke the keys of the id's deleted accounts, and allow those of its present one."""
        state = AccountState(serial=account.gpu_limit_serial, generation=account.generation, deleted=account.is_closed)
        if not (account.is_closed or account.deletions) or self._told.get(account.id) == state.serial:
            return
        try:
            await self.apikeys.set_account_state(account.id, state)
            self._told[account.id] = state.serial
        finally:  # Also if `apikeys` is down, as the services would go on trusting the keys that they have cached.
            if account.is_closed:
                ACCOUNT_DELETED.send(self.bus, digest_of(account.id))

    async def sweep(self) -> None:
        """Finish the deletions that were interrupted, and those that release 0.1 made."""
        accounts = await self.accounts.records.list(SHELF)
        for account in accounts:  # First, so that no other service's outage delays a revocation.
            await self.tell_apikeys(account)
        for account in accounts:
            if account.is_closed and account.cleanup is not Cleanup.DONE:
                await self._clean_or_warn(account)
            elif not account.is_closed and account.cleanup is not Cleanup.NONE:  # A 0.1 replica has made it again.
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
        # Checked after listing: another replica may have finished, and what is listed may be the next account's.
        if _is_same(await self.accounts.record(account.id), account):
            for remove in removals:
                with suppress(NotFound):
                    await remove()

    async def _remove_client(self, client: AccountClient) -> None:
        await self.accounts.clients.replace(client.changed(account=""))
        CLIENTS_CHANGED.send(self.bus, "all")

    async def _change(self, account: Account, **fields: object) -> None:
        """Change the record, unless another replica has moved the cleanup on or the id has been taken."""

        def change(current: Account | None) -> Account:
            assert current
            overtaken = current.cleanup is Cleanup.DONE and account.cleanup is not Cleanup.DONE
            return current.changed(**fields) if _is_same(current, account) and not overtaken else current

        await self.accounts.records.update((SHELF, account.id), change)


def _is_same(current: Account, deleted: Account) -> bool:
    return current.is_closed and current.generation == deleted.generation
