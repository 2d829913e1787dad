"""How much of a quota an account uses. It is one row, so that racing requests fill it exactly and never pass it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta

from sqlmodel import Field

from fnplane_core.errors import Invalid, Unavailable
from fnplane_core.store import Keyspace, Record
from fnplane_core.wire import Document

_LONGEST_MAKING = timedelta(minutes=1)


class Use(Document):
    amount: int = 1
    since: datetime


class QuotaLedger(Record):
    """A use is claimed before its thing is made, and released after that is gone. Its service frees orphans."""

    partition_key = ("quota", "account")

    quota: str
    account: str
    uses: dict[str, Use] = Field(default_factory=dict)

    @property
    def used(self) -> int:
        return sum(use.amount for use in self.uses.values())


class Exceeded(Exception):
    def __init__(self, used: int) -> None:
        self.used = used


def reached(account: str, things: str, limit: int) -> Invalid:
    """In NVCF's words, which runbooks look for."""
    return Invalid(
        f"Account '{account}': Reached or exceeded the max limit for the number of {things} allowed: {limit}."
    )


class Quota:
    """The service's schema must have `QuotaLedger`."""

    def __init__(self, keyspace: Keyspace, name: str) -> None:
        self._ledgers = keyspace.table(QuotaLedger)
        self._name = name

    async def ledger(self, account: str) -> QuotaLedger:
        return await self._ledgers.get(self._name, account) or QuotaLedger(quota=self._name, account=account)

    async def claim(self, account: str, id: str, use: Use, limit: int) -> None:
        """Safe to repeat. Raises `Exceeded`."""

        def add(ledger: QuotaLedger | None) -> QuotaLedger:
            ledger = ledger or QuotaLedger(quota=self._name, account=account)
            if id in ledger.uses:
                return ledger
            if ledger.used + use.amount > limit:
                raise Exceeded(ledger.used)
            return ledger.changed(uses=ledger.uses | {id: use})

        await self._ledgers.update((self._name, account), add)

    async def release(self, account: str, id: str) -> None:
        def drop(ledger: QuotaLedger | None) -> QuotaLedger:
            ledger = ledger or QuotaLedger(quota=self._name, account=account)
            return ledger.changed(uses={other: use for other, use in ledger.uses.items() if other != id})

        await self._ledgers.update((self._name, account), drop)

    @asynccontextmanager
    async def admitting(
        self, account: str, id: str, use: Use, limit: int, stored: Callable[[], Awaitable[set[str]]]
    ) -> AsyncIterator[None]:
        """For things whose ids can be listed: store one within the block. Raises `Invalid` if there is no room.

        The ledger then holds only those being made, so nothing needs releasing later.
        """
        async with self.joining(account, id, use) as making:
            if len(await stored() | making.keys()) > limit:
                raise reached(account, self._name, limit)
            yield

    @asynccontextmanager
    async def joining(self, account: str, id: str, use: Use) -> AsyncIterator[dict[str, Use]]:
        """Stand in the ledger while the block makes a thing, and get all that stand there. What a crash leaves lapses.

        A block that lists the things already made sees every earlier request: among these, or in its list.
        """

        def join(ledger: QuotaLedger | None) -> QuotaLedger:
            ledger = ledger or QuotaLedger(quota=self._name, account=account)
            recent = {other: it for other, it in ledger.uses.items() if abs(use.since - it.since) < _LONGEST_MAKING}
            return ledger.changed(uses=recent | {id: use})

        making = (await self._ledgers.update((self._name, account), join)).uses
        try:
            yield making
        finally:
            with suppress(Unavailable):
                await self.release(account, id)
