"""Reads and writes clusters' GPU ledgers, at a cost that barely grows with their number of instances."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from fnplane_contracts.errors import Unavailable
from fnplane_core.store import Table
from fnplane_icms.inventory.ledger import Ledger


@dataclass(eq=False)
class _Change:
    apply: Callable[[Ledger], Ledger]
    error: Exception | None = None
    stored: Ledger | None = None


class LedgerTable:
    """The table of ledgers, with a cache of the long ones and batched writes.

    A ledger is one row that lists all of a cluster's instances, and every step in an instance's life reads it. A long
    one is therefore decoded only when its revision has changed. Each read still checks the revision, so it is never
    stale.
    """

    def __init__(self, table: Table[Ledger]) -> None:
        self._table = table
        self._long: dict[UUID, Ledger] = {}
        self._queued: dict[UUID, list[_Change]] = defaultdict(list)
        self._writing: dict[UUID, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, cluster_id: UUID) -> Ledger:
        """Return a cluster's ledger, or an empty one if none is stored."""
        if cluster_id in self._long:
            revision = await self._table.revision(cluster_id)
            if (cached := self._long.get(cluster_id)) and cached.revision == revision:
                return cached
        return self._remember(await self._table.get(cluster_id) or Ledger(cluster_id=cluster_id))

    async def change(self, cluster_id: UUID, apply: Callable[[Ledger], Ledger]) -> Ledger:
        """Change a cluster's ledger, and return it as stored. `apply` may be called again, and can raise to abort.

        The changes that arrive during a write are applied in order and stored together by the next write. Written one
        by one, they would keep failing each other's revision checks.
        """
        change = _Change(apply)
        self._queued[cluster_id].append(change)
        try:
            async with self._writing[cluster_id]:
                if change in self._queued[cluster_id]:
                    await self._write(cluster_id, self._queued.pop(cluster_id))
        finally:
            if change in self._queued.get(cluster_id, ()):
                self._queued[cluster_id].remove(change)
        if change.error or change.stored is None:
            raise change.error or Unavailable("A write to the cluster's ledger was interrupted.")
        return change.stored

    async def discard(self, cluster_id: UUID) -> None:
        await self._table.discard(cluster_id)
        self._long.pop(cluster_id, None)

    async def _write(self, cluster_id: UUID, batch: list[_Change]) -> None:
        def apply_all(ledger: Ledger | None) -> Ledger:
            assert ledger
            for change in batch:
                try:
                    ledger, change.error = change.apply(ledger), None
                except Exception as error:
                    change.error = error
            return ledger

        try:
            stored = self._remember(await self._table.update((cluster_id,), apply_all, partial(self.get, cluster_id)))
        except Unavailable as error:
            for change in batch:
                change.error = error
        else:
            for change in batch:
                change.stored = stored

    def _remember(self, ledger: Ledger) -> Ledger:
        if ledger.is_long:
            self._long[ledger.cluster_id] = ledger
        else:
            self._long.pop(ledger.cluster_id, None)
        return ledger
