"""Enforces accounts' quotas.

An account has a single row for each quota, which is updated atomically. A request records its resource in that row
before creating it. So concurrent requests can fill the quota exactly, but never exceed it.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta

from sqlmodel import Field

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.errors import Invalid, Unavailable
from fnplane_core.store import Keyspace, Record

_MAX_CREATION_TIME = timedelta(minutes=1)


class QuotaUse(ExtensibleModel):
    """How much of an account's quota one resource, such as a task, uses, and since when."""

    amount: int = 1
    since: datetime
    until: datetime | None = None
    """When the amount stops counting, in a `RunningTotal`."""


class QuotaLedger(Record):
    """The row that records an account's use of one quota. It holds entries that are keyed by resource id.

    Each entry is added before its resource is created. `Quota.tracking_creation` adds an entry that is removed as soon
    as the creation ends. `Quota.claim` adds one that stays until it is released. A crash can leave a claimed entry
    without a resource, and the service that owns the quota must then remove the entry.
    """

    table_name = "quota_ledger"
    partition_key = ("quota", "account")

    quota: str
    account: str
    uses: dict[str, QuotaUse] = Field(default_factory=dict)

    @property
    def used(self) -> int:
        return sum(use.amount for use in self.uses.values())


class QuotaExceeded(Exception):
    """A new resource would exceed its account's quota. `used` is how much of the quota is already in use."""

    def __init__(self, used: int) -> None:
        self.used = used


def quota_reached_error(account: str, resource_name: str, limit: int) -> Invalid:
    """Return the error for a full quota.

    The message is the same as NVCF's, because existing runbooks search for that text.
    """
    return Invalid(
        f"Account '{account}': Reached or exceeded the max limit for the number of {resource_name} allowed: {limit}."
    )


class Quota:
    """Tracks each account's use of one kind of quota, such as its number of tasks.

    The use is stored in `QuotaLedger` rows, so the service's schema must include that record type.
    """

    def __init__(self, keyspace: Keyspace, name: str) -> None:
        self._ledgers = keyspace.table(QuotaLedger)
        self._name = name

    async def ledger(self, account: str) -> QuotaLedger:
        return await self._ledgers.get(self._name, account) or QuotaLedger(quota=self._name, account=account)

    async def claim(self, account: str, id: str, use: QuotaUse, limit: int) -> None:
        """Record how much of an account's quota the resource `id` uses, until `release` is called.

        Raise `QuotaExceeded` if the account's total would exceed `limit`. A second claim for the same `id` changes
        nothing, even if its amount differs.
        """

        def add(ledger: QuotaLedger | None) -> QuotaLedger:
            ledger = ledger or QuotaLedger(quota=self._name, account=account)
            if id in ledger.uses:
                return ledger
            if ledger.used + use.amount > limit:
                raise QuotaExceeded(ledger.used)
            return ledger.changed(uses=ledger.uses | {id: use})

        await self._ledgers.update((self._name, account), add)

    async def release(self, account: str, id: str) -> None:
        def drop(ledger: QuotaLedger | None) -> QuotaLedger:
            ledger = ledger or QuotaLedger(quota=self._name, account=account)
            return ledger.changed(uses={other: use for other, use in ledger.uses.items() if other != id})

        await self._ledgers.update((self._name, account), drop)

    @asynccontextmanager
    async def admitting(
        self, account: str, id: str, use: QuotaUse, limit: int, list_stored: Callable[[], Awaitable[set[str]]]
    ) -> AsyncIterator[None]:
        """Check an account's quota, and reserve one unit of it while the `with` block stores a new resource.

        Raise `Invalid` if the quota is full. Two things count towards `limit`: the account's stored resources, whose
        ids `list_stored` returns, and the reservations of resources that are being created right now.

        The reservation ends with the block, because by then the new resource is counted among the stored ones. So
        nothing has to be released when the resource is later deleted.
        """
        async with self.tracking_creation(account, id, use) as in_progress:
            if len(await list_stored() | in_progress.keys()) > limit:
                raise quota_reached_error(account, self._name, limit)
            yield

    @asynccontextmanager
    async def tracking_creation(self, account: str, id: str, use: QuotaUse) -> AsyncIterator[dict[str, QuotaUse]]:
        """Record that a resource is being created, so that concurrent requests count it against the quota.

        The record lasts for the `with` block. Yield the records of all the account's creations in progress, including
        this one, by resource id. To check the quota, the block should count both these and the account's stored
        resources. The count misses nothing, because every earlier request has either stored its resource or is still in
        progress.

        A record expires after a minute, so that a crash cannot leave it forever. The block must end within that time.
        """

        def join(ledger: QuotaLedger | None) -> QuotaLedger:
            ledger = ledger or QuotaLedger(quota=self._name, account=account)
            recent = {
                other: entry
                for other, entry in ledger.uses.items()
                if abs(use.since - entry.since) < _MAX_CREATION_TIME
            }
            return ledger.changed(uses=recent | {id: use})

        in_progress = (await self._ledgers.update((self._name, account), join)).uses
        try:
            yield in_progress
        finally:
            with suppress(Unavailable):
                await self.release(account, id)
