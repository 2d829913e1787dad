"""Revokes a deleted account's credentials and removes its resources.

The deletion itself is a single write to the account's record, and the cleanup follows it. Each cleanup step is
idempotent, and a background job repeats the steps until all have succeeded. A crash or an outage therefore only delays
the cleanup. The account id cannot be reused until the cleanup is done.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from fnplane_api.account_admin.gpu_limits import GpuLimitSync
from fnplane_api.account_admin.resources import AccountResources, Removal
from fnplane_api.accounts.store import PARTITION, Account, AccountClient, AccountStore, CleanupState
from fnplane_api.audit.service import AuditService
from fnplane_contracts.accounts import AccountState
from fnplane_contracts.audit import AuditQuery
from fnplane_contracts.errors import Invalid, NotFound
from fnplane_core.bus import Bus
from fnplane_core.bus.notices import ACCOUNT_DELETED, CLIENTS_CHANGED
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clock import Clock
from fnplane_core.identity.keys import digest_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AccountCleaner:
    """Removes the credentials and resources of deleted accounts.

    The first attempt is made during the request that deletes the account. A periodic job retries any cleanup that did
    not finish.
    """

    accounts: AccountStore
    resources: AccountResources
    gpu_limits: GpuLimitSync
    apikeys: ApiKeysClient
    audit: AuditService
    bus: Bus
    clock: Clock
    _synced_serials: dict[str, int] = field(default_factory=dict)
    """The version number (serial) of the last account state that was sent to `apikeys`, by account id.

    A state with the same number is not sent again. This map is kept only in memory, so after a restart every state is
    sent once more. That repairs the `apikeys` service's copy if its database was restored from a backup.
    """
    _warned: set[str] = field(default_factory=set)

    async def clean(self, account: Account) -> None:
        """Finish deleting an account. Raise `Invalid` if it has a resource that an admin must delete first."""
        if account.cleanup is CleanupState.NONE:
            deletions = [*account.deletions, self.clock()]
            await self._update_record(account, deletions=deletions, cleanup=CleanupState.PENDING)
        await self.sync_apikeys(account)
        await self.resources.leave_clusters(account.id, account.generation)
        await self.gpu_limits.sync(await self.accounts.record(account.id))
        try:
            await self.resources.require_deletable(account.id)
        except Invalid:  # The resource was left by release 0.1, or created by a request that raced the deletion.
            await self._update_record(account, cleanup=CleanupState.PENDING)
            raise
        await self._remove_resources(account)
        if account.cleanup is not CleanupState.DONE:
            # All audit entries so far belong to the deleted account, so its generation must end after the newest one,
            # even if a clock that ran ahead dated that entry.
            newest = (await self.audit.page(account.id, AuditQuery(limit=1), [])).entries
            ended_at = max([self.clock(), *(entry.time + timedelta(milliseconds=1) for entry in newest)])
            deletions = [*account.deletions[: account.generation], ended_at]
            await self._update_record(account, deletions=deletions, cleanup=CleanupState.DONE)

    async def sync_apikeys(self, account: Account) -> None:
        """Tell the `apikeys` service whether the account is deleted, and how many earlier accounts had its id.

        `apikeys` then revokes the API keys of the deleted accounts with this id, and accepts only the current account's
        keys. Nothing is sent if no account with this id was ever deleted, or if this process has already sent the same
        state.
        """
        state = AccountState(serial=account.gpu_limit_serial, generation=account.generation, deleted=account.is_closed)
        if not (account.is_closed or account.deletions) or self._synced_serials.get(account.id) == state.serial:
            return
        try:
            await self.apikeys.set_account_state(account.id, state)
            self._synced_serials[account.id] = state.serial
        finally:  # Notify even if `apikeys` is down, or services would keep trusting their cached keys.
            if account.is_closed:
                ACCOUNT_DELETED.send(self.bus, digest_of(account.id))

    async def sweep(self) -> None:
        """Finish the cleanup of every deleted account that still needs it.

        This covers cleanups that were interrupted, and accounts deleted by fnplane 0.1, which did no cleanup.

        The method first tells the `apikeys` service which accounts have been deleted or created again, so that the API
        keys of deleted accounts are revoked.
        """
        accounts = await self.accounts.records.list(PARTITION)
        for account in accounts:  # Revoke keys first, so that another service's outage cannot delay that.
            await self.sync_apikeys(account)
        for account in accounts:
            if account.is_closed and account.cleanup is not CleanupState.DONE:
                await self._clean_or_warn(account)
            elif not account.is_closed and account.cleanup is not CleanupState.NONE:
                # A replica of release 0.1 has created the account again without resetting `cleanup`.
                await self.accounts.records.replace(account.changed(cleanup=CleanupState.NONE))

    async def _clean_or_warn(self, account: Account) -> None:
        try:
            await self.clean(account)
        except Invalid as error:
            if account.id not in self._warned:
                self._warned.add(account.id)
                log.warning("The id of a deleted account cannot be used again yet: %s", error)

    async def _remove_resources(self, account: Account) -> None:
        clients = [client for client in await self.accounts.clients.list(PARTITION) if client.account == account.id]
        removals: list[Removal] = [
            *(partial(self._remove_client, client) for client in clients),
            *await self.resources.removals(account.id),
        ]
        # Check after listing: another replica may have finished the cleanup, and the listed resources may then belong
        # to a new account with the same id.
        if _is_same_deletion(await self.accounts.record(account.id), account):
            for remove in removals:
                with suppress(NotFound):
                    await remove()

    async def _remove_client(self, client: AccountClient) -> None:
        await self.accounts.clients.replace(client.changed(account=""))
        CLIENTS_CHANGED.send(self.bus, "all")

    async def _update_record(self, account: Account, **fields: object) -> None:
        """Set `fields` in the record of a deleted account, to note the progress of its cleanup.

        Do nothing if another `api` process has already finished the cleanup, or if a new account has taken the id.
        """

        def change(current: Account | None) -> Account:
            assert current
            already_done = current.cleanup is CleanupState.DONE and account.cleanup is not CleanupState.DONE
            return current.changed(**fields) if _is_same_deletion(current, account) and not already_done else current

        await self.accounts.records.update((PARTITION, account.id), change)


def _is_same_deletion(current: Account, deleted: Account) -> bool:
    return current.is_closed and current.generation == deleted.generation
