"""Stored records of accounts and their clients, and the queries on them."""

from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum

from sqlmodel import Field

from fnplane_contracts.accounts import DEFAULT_ACCOUNT, AccountLimits
from fnplane_contracts.errors import NotFound
from fnplane_core.clock import utc_now
from fnplane_core.store import Keyspace, Record

PARTITION = 0  # Accounts and clients are few and are listed in full, so each table uses a single partition.


class CleanupState(StrEnum):
    """The progress of removing a deleted account's credentials and resources."""

    NONE = "NONE"
    PENDING = "PENDING"
    DONE = "DONE"


class Account(Record):
    """The record of an account id.

    The record is kept when its account is deleted, and the id can be reused. The accounts that have had the id are
    numbered from 0, and that number is the generation.
    """

    table_name = "account"
    partition_key = ("shelf",)
    clustering_key = ("id",)

    shelf: int = PARTITION
    id: str
    name: str
    limits: dict[str, int] = Field(default_factory=dict)
    """The limits that an admin has set, by their field names in `AccountLimits`."""
    updated_at: datetime
    deleted: bool = False
    gpu_limit_serial: int = 0
    """A serial number for the messages about this account, so that their receivers can ignore outdated ones.

    The messages tell `icms` the account's GPU limit, and tell `apikeys` when the account is deleted or its id is
    reused. The number stays 0 until an admin first sets a GPU limit or deletes the account. Once it is above 0, every
    change by an admin increases it. It does not restart when the id is reused.
    """
    gpu_limit_told: int = 0
    """The serial number of the last update to the account's GPU limit that `icms` is known to have received.

    It is compared with `gpu_limit_serial`, the latest serial number, to find out whether the current limit still has to
    be sent to `icms`.
    """
    deletions: list[datetime] = Field(default_factory=list)
    """The deletion times of the accounts that have had this id, oldest first. An id can be reused.

    Each entry is first the time at which the deletion began. Once the account's resources have all been removed, the
    entry is changed to the time at which that finished.
    """
    cleanup: CleanupState = CleanupState.NONE
    """The progress of removing a deleted account's credentials and resources.

    If this is `PENDING` or `DONE`, the time of the account's deletion has already been added to the list `deletions`.
    """

    @property
    def is_closed(self) -> bool:
        """Whether an admin has deleted the account.

        The `deleted` flag alone does not show this, because the flag is also set when a failed creation is undone. An
        admin's deletion additionally sets the account's limits to 0. This property therefore requires both the flag and
        a limit of 0 on the number of functions.
        """
        return self.deleted and self.limits.get("max_functions_allowed") == 0

    @property
    def generation(self) -> int:
        """The number of earlier accounts that had this id. An id can be reused after its account is deleted.

        Deleting an account does not change this number. It increases only when a new account takes the id.
        """
        return len(self.deletions) - (self.is_closed and self.cleanup is not CleanupState.NONE)


class AccountClient(Record):
    """Maps a client, which is the subject of tokens from an external issuer, to its account."""

    table_name = "account_client"
    partition_key = ("shelf",)
    clustering_key = ("id",)

    shelf: int = PARTITION
    id: str
    account: str
    """The id of the OAuth client's account, or an empty string once the client has been removed from it.

    The record is kept after the removal so that the client's tokens are refused. Without a record, they would get an
    account from their issuer's settings, possibly the default account.
    """


_DEFAULT_RECORD = Account(id=DEFAULT_ACCOUNT, name=DEFAULT_ACCOUNT, updated_at=datetime.fromtimestamp(0, UTC))


class AccountStore:
    """Reads and writes the records of accounts and their clients.

    An account id can be in use without a record. The default account needs none, and an API key or an external identity
    provider's token can name an account that was never created.
    """

    def __init__(self, keyspace: Keyspace, defaults: AccountLimits) -> None:
        self.records = keyspace.table(Account)
        self.clients = keyspace.table(AccountClient)
        self._defaults = defaults

    async def exists(self, id: str) -> bool:
        account = await self.records.get(PARTITION, id)
        return not account.deleted if account else id == DEFAULT_ACCOUNT

    async def is_managed(self, id: str) -> bool:
        """Return whether an admin can act for the account with this id.

        This is true for the default account, and for an account that an admin has created. It stays true for a deleted
        account until all of its resources are removed, so that the admin can still delete any that remain. It is false
        for any other id, even if credentials or resources with that account id exist.
        """
        if (account := await self.records.get(PARTITION, id)) is None:
            return id == DEFAULT_ACCOUNT
        return not account.deleted or (account.is_closed and account.cleanup is not CleanupState.DONE)

    async def record(self, id: str) -> Account:
        """Return the record of an account id, or a blank, unsaved record if there is none."""
        return await self.records.get(PARTITION, id) or Account(id=id, name=id, updated_at=_DEFAULT_RECORD.updated_at)

    async def generation(self, id: str, issued_at: float | None = None) -> int | None:
        """Return the number of earlier accounts that had this id, or None if the account is deleted.

        To check a token of the account, pass the token's issue time as `issued_at`, in Unix seconds. The result is then
        also None if an account with this id was deleted after that time, because the token belongs to that deleted
        account.
        """
        account = await self.record(id)
        # Ignore a deletion dated in the future. The clock has stepped back since, and counting it would refuse new
        # tokens.
        deleted_since = issued_at is not None and any(
            issued_at < deleted_at.timestamp() and deleted_at <= utc_now() for deleted_at in account.deletions
        )
        return None if account.is_closed or deleted_since else account.generation

    async def limits(self, id: str) -> AccountLimits:
        """Return the account's limits, or the default limits if the account was never created."""
        account = await self.records.get(PARTITION, id)
        return self.limits_of(account) if account else self._defaults

    def limits_of(self, account: Account) -> AccountLimits:
        return self._defaults.changed(**account.limits)

    async def get(self, id: str) -> Account:
        return _require_found(await self.records.get(PARTITION, id), id)

    async def all(self) -> list[Account]:
        by_id = {account.id: account for account in (_DEFAULT_RECORD, *await self.records.list(PARTITION))}
        return [account for account in by_id.values() if not account.deleted]

    async def change(self, id: str, change: Callable[[Account], Account]) -> Account:
        return await self.records.update((PARTITION, id), lambda account: change(_require_found(account, id)))

    async def account_of(self, client_id: str) -> str | None:
        """Return the id of a client's account.

        Return an empty string if the client was removed from its account, and None if the client is unknown.
        """
        client = await self.clients.get(PARTITION, client_id)
        return client.account if client else None


def _require_found(account: Account | None, id: str) -> Account:
    if (account is None or account.deleted) and id != DEFAULT_ACCOUNT:
        raise NotFound(f"There is no account {id}.")
    return account or _DEFAULT_RECORD
