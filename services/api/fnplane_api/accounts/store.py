"""Accounts and their clients."""

from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum

from sqlmodel import Field

from fnplane_core.clients.accounts import Limits
from fnplane_core.clock import utc_now
from fnplane_core.errors import NotFound
from fnplane_core.identity import DEFAULT_ACCOUNT
from fnplane_core.store import Keyspace, Record

SHELF = 0  # Accounts and clients are few and are listed whole, so each kind shares one partition.


class Cleanup(StrEnum):
    """How far the removal of a deleted account's credentials and resources has come."""

    NONE = "NONE"
    PENDING = "PENDING"
    DONE = "DONE"


class Account(Record):
    """An account id. The record outlives each account that has the id, and numbers them by generation, from 0."""

    partition_key = ("shelf",)
    clustering_key = ("id",)

    shelf: int = SHELF
    id: str
    name: str
    limits: dict[str, int] = Field(default_factory=dict)
    """Those that an admin has set, by their names in `Limits`."""
    updated_at: datetime
    deleted: bool = False
    gpu_limit_serial: int = 0
    """Rises with each change of the GPU limit, so that `icms` can ignore a late one.

    It also rises with a deletion and with every change after one, so it orders what `apikeys` is told as well.
    """
    gpu_limit_told: int = 0
    """The last serial that `icms` is known to have."""
    deletions: list[datetime] = Field(default_factory=list)
    """When each generation ended."""
    cleanup: Cleanup = Cleanup.NONE
    """`deletions` has a deleted account's own time from `PENDING` on."""

    @property
    def is_closed(self) -> bool:
        """Whether an admin has deleted it. A failed creation also sets `deleted`, but puts the limits back."""
        return self.deleted and self.limits.get("max_functions_allowed") == 0

    @property
    def generation(self) -> int:
        """That of the present account, or of the last one while the id is unused."""
        return len(self.deletions) - (self.is_closed and self.cleanup is not Cleanup.NONE)


class AccountClient(Record):
    partition_key = ("shelf",)
    clustering_key = ("id",)

    shelf: int = SHELF
    id: str
    account: str
    """Empty once it is removed. The record stays, or its tokens would act for the default account."""


_DEFAULT = Account(id=DEFAULT_ACCOUNT, name=DEFAULT_ACCOUNT, updated_at=datetime.fromtimestamp(0, UTC))


class Accounts:
    """The default account exists without a record. Keys and issuers can also name accounts that were never made."""

    def __init__(self, keyspace: Keyspace, defaults: Limits) -> None:
        self.records = keyspace.table(Account)
        self.clients = keyspace.table(AccountClient)
        self._defaults = defaults

    async def exists(self, id: str) -> bool:
        account = await self.records.get(SHELF, id)
        return not account.deleted if account else id == DEFAULT_ACCOUNT

    async def is_managed(self, id: str) -> bool:
        """Whether an admin can act for it. That lasts until its cleanup is done, to delete what holds that up."""
        if (account := await self.records.get(SHELF, id)) is None:
            return id == DEFAULT_ACCOUNT
        return not account.deleted or (account.is_closed and account.cleanup is not Cleanup.DONE)

    async def record(self, id: str) -> Account:
        """Return the id's record, or a blank one that is not stored."""
        return await self.records.get(SHELF, id) or Account(id=id, name=id, updated_at=_DEFAULT.updated_at)

    async def generation(self, id: str, issued_at: float | None = None) -> int | None:
        account = await self.record(id)
        # A deletion that seems to lie ahead was timed before the clock stepped back, and would refuse new tokens.
        deleted_since = issued_at is not None and any(
            issued_at < it.timestamp() and it <= utc_now() for it in account.deletions
        )
        return None if account.is_closed or deleted_since else account.generation

    async def limits(self, id: str) -> Limits:
        """An account that was never made has those that the default account starts with."""
        account = await self.records.get(SHELF, id)
        return self.limits_of(account) if account else self._defaults

    def limits_of(self, account: Account) -> Limits:
        return self._defaults.changed(**account.limits)

    async def get(self, id: str) -> Account:
        return _found(await self.records.get(SHELF, id), id)

    async def all(self) -> list[Account]:
        by_id = {account.id: account for account in (_DEFAULT, *await self.records.list(SHELF))}
        return [account for account in by_id.values() if not account.deleted]

    async def change(self, id: str, change: Callable[[Account], Account]) -> Account:
        return await self.records.update((SHELF, id), lambda account: change(_found(account, id)))

    async def account_of(self, client_id: str) -> str | None:
        """Empty for a client that has been removed, and None for a subject that never was one."""
        client = await self.clients.get(SHELF, client_id)
        return client.account if client else None


def _found(account: Account | None, id: str) -> Account:
    if (account is None or account.deleted) and id != DEFAULT_ACCOUNT:
        raise NotFound(f"There is no account {id}.")
    return account or _DEFAULT
