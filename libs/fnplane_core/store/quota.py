"""Enforces accounts' quotas.

An account's use of one quota is a single row, so concurrent requests can fill the quota exactly but never exceed it.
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
    """The amount of a quota that one resource uses, and when it was claimed."""

    amount: int = 1
    since: datetime


class QuotaLedger(Record):
    """An account's uses of one quota, by resource id.

    A use is claimed before its resource is created, and released after the resource is deleted. The service that owns
    the quota releases the uses that a crash has orphaned.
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
    """A claim would exceed the quota. `used` is the amount already in use."""

    def __init__(self, used: int) -> None:
        self.used = used


def quota_reached_error(account: str, resource_name: str, limit: int) -> Invalid:
    """Return the error for a full quota. It copies NVCF's wording, which runbooks search for."""
    return Invalid(
        f"Account '{account}': Reached or exceeded the max limit for the number of {resource_name} allowed: {limit}."
    )


class Quota:
    """One named quota, for all accounts. The service's schema must include `QuotaLedger`."""

    def __init__(self, keyspace: Keyspace, name: str) -> None:
        self._ledgers = keyspace.table(QuotaLedger)
        self._name = name

    async def ledger(self, account: str) -> QuotaLedger:
        return await self._ledgers.get(self._name, account) or QuotaLedger(quota=self._name, account=account)

    async def claim(self, account: str, id: str, use: QuotaUse, limit: int) -> None:
        """Record a resource's use of the quota, or raise `QuotaExceeded`. Safe to repeat."""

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
        """Reserve quota while the block stores a new resource. Raise `Invalid` if the quota is full.

        Use this for resources whose ids `list_stored` can list. The ledger then holds only the resources being created,
        so nothing needs to be released later.
        """
        async with self.tracking_creation(account, id, use) as in_progress:
            if len(await list_stored() | in_progress.keys()) > limit:
                raise quota_reached_error(account, self._name, limit)
            yield

    @asynccontextmanager
    async def tracking_creation(self, account: str, id: str, use: QuotaUse) -> AsyncIterator[dict[str, QuotaUse]]:
        """Keep an entry in the ledger while the block creates a resource, and yield all entries in progress.

        A block that then lists the stored resources sees every earlier request, either in these entries or in its
        listing. An entry that a crash leaves behind expires after a minute.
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
