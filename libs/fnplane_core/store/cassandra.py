"""The store for distributed installations, on Cassandra, with one keyspace for each service.

Every write is conditional (a lightweight transaction), because Cassandra does not order conditional writes correctly
against plain ones.

A row can have an expiry time, in its `KEEP_UNTIL` column, and counts as absent once that time has passed. Cassandra's
own TTL is too coarse to decide this, because it counts whole seconds. A TTL is set only to free the row's space a
moment later.

All cells of a row are written with the same TTL, so that no part of the row outlives the rest. For the same reason,
rows are written with UPDATE and never with INSERT. An INSERT adds a hidden marker cell to the row, and later updates
would not change that cell's TTL.
"""

import asyncio
import logging
import math
import re
import ssl
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, NamedTuple
from uuid import NAMESPACE_OID, uuid5
from weakref import WeakValueDictionary

from cassandra.query import UNSET_VALUE

from fnplane_contracts.errors import Invalid, Misconfigured, Unavailable
from fnplane_core.clock import utc_now
from fnplane_core.store import cassandra_replication, revisions
from fnplane_core.store.cassandra_replication import Replication, as_cql, quoted
from fnplane_core.store.cassandra_session import CassandraAddress, CassandraSession, StatementRejected, UnknownOutcome
from fnplane_core.store.expiry import ExpiryClock
from fnplane_core.store.interface import KEEP_UNTIL, REVISION, Cell, ColumnType, Key, Row, TableLayout

log = logging.getLogger(__name__)

_WRITE_RETRY_SECONDS = 2.0  # Added to the timeout, so that a write which used it all can still be retried.
_SCHEMA_RETRIES = 10
_MAX_KEY_BYTES = 65_000
_BATCH_ROWS = 50
_BATCH_BYTES = 1 << 20
_LOADERS = 16
# Cassandra 5 refuses a TTL that ends after this, unless it has left version 4's storage format.
_LAST_TTL_END = datetime(2038, 1, 18, tzinfo=UTC)

_TYPES = {
    ColumnType.TEXT: "text",
    ColumnType.INTEGER: "bigint",
    ColumnType.FLOAT: "double",
    ColumnType.BOOLEAN: "boolean",
    ColumnType.BYTES: "blob",
    ColumnType.UUID: "uuid",
    ColumnType.TIME: "timestamp",
}


class _Condition(NamedTuple):
    """The IF clause of a conditional write, which checks the row's revision and its expiry time.

    A row that has not expired has either no expiry time or one in the future. CQL has no OR, so one clause can test
    only one of these cases. A write may therefore have to be tried with each clause in turn.
    """

    revision: Cell
    expiry: str = "= null"

    @property
    def cql(self) -> str:
        return f'IF "{REVISION}" = ? AND "{KEEP_UNTIL}" {self.expiry}'

    @property
    def values(self) -> tuple[Cell, ...]:
        return (self.revision, utc_now()) if "?" in self.expiry else (self.revision,)


class _Outcome(NamedTuple):
    applied: bool
    stored: Row
    """If a conditional write was not applied, the revision and expiry time that the row actually has."""


class CassandraStore:
    """A `Store` on Cassandra, which uses lightweight transactions for every write.

    `timeout` is how many seconds a request waits for Cassandra.
    """

    def __init__(
        self,
        url: str,
        *,
        timeout: float,
        keyspace_prefix: str = "fnplane_",
        replication: Replication | None = None,
        datacenter: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        if not re.fullmatch(r"\w{0,32}", keyspace_prefix, re.ASCII):
            raise Misconfigured("The keyspace prefix may hold at most 32 letters, digits and underscores.")
        if replication is not None and "class" not in replication:
            raise Misconfigured('The replication setting needs a "class", such as NetworkTopologyStrategy.')
        self._session = CassandraSession(CassandraAddress.parse(url), datacenter, tls, timeout=timeout)
        self._prefix = keyspace_prefix
        self._replication = replication
        self._replicating: dict[str, asyncio.Task[None]] = {}
        self._expiry = ExpiryClock()
        self._partition_locks: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()

    async def ensure(self, *layouts: TableLayout) -> None:
        for layout in layouts:
            await self._ensure_table(layout)

    async def _ensure_table(self, layout: TableLayout) -> None:
        match_nothing = f"WHERE token({_names(layout.partition_key)}) = 0"
        try:  # Unlike system_schema, a query proves that the server can already use the columns.
            await self._session.run(f"SELECT {_names(layout.columns)} FROM {self._table(layout)} {match_nothing}")
        except StatementRejected:
            await self._create_or_extend(layout)
        await self._session.await_schema_agreement()
        if self._replication is None and (keyspace := self._prefix + layout.keyspace) not in self._replicating:
            is_first = not self._replicating
            self._replicating[keyspace] = asyncio.create_task(
                self._keep_replicated(keyspace, check_system_auth=is_first)
            )

    async def columns(self, layout: TableLayout) -> set[str]:
        page = await self._session.read(
            "SELECT column_name FROM system_schema.columns WHERE keyspace_name = ? AND table_name = ?",
            [self._prefix + layout.keyspace, layout.name],
        )
        return {column["column_name"] for column in page.rows}

    async def get(self, layout: TableLayout, key: Key) -> Row | None:
        rows = [row async for page in self.select(layout, key) for row in page]
        return rows[0] if rows else None

    async def select(self, layout: TableLayout, prefix: Key) -> AsyncIterator[list[Row]]:
        if not _is_valid_key(layout, prefix):
            return
        cql = f"SELECT {_names(layout.columns)} FROM {self._table(layout)} {_where(layout.key[: len(prefix)])}"
        position = None
        while True:
            rows, position = await self._session.read(cql, prefix, page=position, rows=layout.page_rows(prefix))
            now = utc_now()
            yield [row for row in map(_in_utc, rows) if not _expired(row, now)]
            if not position:
                return

    async def insert(self, layout: TableLayout, row: Row) -> bool:
        key = _key(layout, row)
        if not _is_valid_key(layout, key):
            raise Invalid(f"A name or id is empty, or longer than {_MAX_KEY_BYTES} bytes.")
        cells = _without_nulls(row)
        async with self._partition_lock(layout, key):
            outcome = await self._update(layout, cells, _Condition(None))
            if _expired(outcome.stored, self._expiry.for_reuse()):
                await self._delete(layout, key, _Condition(outcome.stored[REVISION], "!= null"))
                outcome = await self._update(layout, cells, _Condition(None))
            return outcome.applied

    async def load(self, layout: TableLayout, rows: Sequence[Row]) -> None:
        batches = _batches(layout, rows)

        async def load_batches() -> None:
            for batch in batches:
                if not await self._insert_batch(layout, batch):
                    for row in batch:
                        await self.insert(layout, row)

        try:
            async with asyncio.TaskGroup() as loaders:
                for _ in range(_LOADERS):
                    loaders.create_task(load_batches())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def replace(self, layout: TableLayout, row: Row, *, if_revision: str) -> bool:
        key = _key(layout, row)
        permanent, expiring = _Condition(if_revision), _Condition(if_revision, "> ?")
        async with self._partition_lock(layout, key):
            for condition in (expiring, permanent) if row[KEEP_UNTIL] else (permanent, expiring):
                if condition is permanent and not row[KEEP_UNTIL]:
                    cells = {**row, KEEP_UNTIL: UNSET_VALUE}
                elif (newer := await self._newer_cells(layout, key, if_revision)) is not None:
                    cells = newer | row
                else:
                    return False
                outcome = await self._update(layout, cells, condition)
                if outcome.stored.get(REVISION) != if_revision:
                    break
            return outcome.applied

    async def delete(self, layout: TableLayout, key: Key, *, if_revision: str) -> bool:
        async with self._partition_lock(layout, key):
            outcome = await self._delete(layout, key, _Condition(if_revision))
            if outcome.stored.get(REVISION) == if_revision:
                outcome = await self._delete(layout, key, _Condition(if_revision, "> ?"))
            return outcome.applied

    async def close(self) -> None:
        for task in self._replicating.values():
            task.cancel()
        await asyncio.gather(*self._replicating.values(), return_exceptions=True)
        await self._session.close()

    async def _keep_replicated(self, keyspace: str, *, check_system_auth: bool) -> None:
        """Raise a keyspace's replication factor as Cassandra nodes join, up to three per datacenter, until cancelled.

        With `check_system_auth`, first warn if `system_auth`, the keyspace of Cassandra's logins, has too few replicas.
        """
        with suppress(Unavailable):
            # `system_auth` belongs to the whole ring, so only warn, and leave the change to the ring's operator.
            if check_system_auth and await cassandra_replication.is_under_replicated(self._session, "system_auth"):
                log.warning("Cassandra's system_auth has too few copies: the loss of one member could end all logins")
        await cassandra_replication.keep_replicated(self._session, keyspace)

    def _table(self, layout: TableLayout) -> str:
        return f'"{self._prefix}{layout.keyspace}"."{layout.name}"'

    def _partition_lock(self, layout: TableLayout, key: Key) -> AbstractAsyncContextManager[None]:
        """Return the lock that lets this process send one write at a time to a partition.

        Concurrent conditional writes to one partition would abort each other and back off.
        """
        partition = (layout.keyspace, layout.name, *key[: len(layout.partition_key)])
        return self._session.acquire(self._partition_locks.setdefault(partition, asyncio.Lock()))

    async def _create_or_extend(self, layout: TableLayout) -> None:
        keyspace, table, partition = self._prefix + layout.keyspace, self._table(layout), _names(layout.partition_key)
        definitions = {name: f'"{name}" {_TYPES[kind]}' for name, kind in layout.columns.items()}
        key = ", ".join([f"({partition})", *(f'"{name}"' for name in layout.clustering_key)])
        changes = [
            # Fix the table's id. Two nodes that create it at once would each pick a random one, and never agree.
            f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(definitions.values())}, PRIMARY KEY ({key})) "
            f"WITH ID = {quoted(uuid5(NAMESPACE_OID, table))}",
            f"ALTER TABLE {table} ADD IF NOT EXISTS ({', '.join(definitions.values())})",
        ]
        # Check first, because a role whose keyspaces were created for it may lack the permission to create one.
        existing = await self._session.read("SELECT * FROM system_schema.keyspaces WHERE keyspace_name = ?", [keyspace])
        if not existing.rows:
            replication = as_cql(self._replication or cassandra_replication.default_for(await self._session.members()))
            changes.insert(0, f'CREATE KEYSPACE IF NOT EXISTS "{keyspace}" WITH replication = {replication}')
        for change in changes:
            await self._change_schema(change)

    async def _change_schema(self, cql: str) -> None:
        """Run a schema change, and retry it for a few seconds if it is rejected.

        If another process made the previous change, the coordinator may not know of it yet. It may also deny access to
        a table that the other process has just created: Cassandra grants the creator's permissions in a second step,
        and caches a denial for 2 s.
        """
        for _ in range(_SCHEMA_RETRIES):
            with suppress(StatementRejected):
                return await self._session.run(cql, changes_schema=True)
            await asyncio.sleep(0.5)
        return await self._session.run(cql, changes_schema=True)

    async def _newer_cells(self, layout: TableLayout, key: Key, revision: str) -> Row | None:
        """Read a row's values in the columns that a newer fnplane release has added, and this one does not know.

        The caller writes these values back unchanged when it updates the row's TTL. Cassandra keeps a TTL for each
        cell, so they would otherwise expire at a different time from the rest of the row.

        Return None if the row has changed, so that its revision is no longer `revision`.
        """
        newer = sorted(await self.columns(layout) - layout.columns.keys())
        if not newer:
            return {}
        cql = f"SELECT {_names([REVISION, *newer])} FROM {self._table(layout)} {_where(layout.key)}"
        rows = (await self._session.read(cql, key)).rows
        if not rows or rows[0][REVISION] != revision:
            return None
        return {name: UNSET_VALUE if rows[0][name] is None else rows[0][name] for name in newer}

    async def _insert_batch(self, layout: TableLayout, rows: Sequence[Row]) -> bool:
        """Insert rows of one partition as a single conditional batch, which needs only one Paxos round.

        Return True if all the rows are known to be stored. After False, the caller must insert them one by one.
        """
        keys = [_key(layout, row) for row in rows]
        if len(rows) == 1 or not all(_is_valid_key(layout, key) for key in keys):
            return False
        updates = [self._update_statement(layout, _without_nulls(row)) for row in rows]
        statements = "".join(f'{cql} IF "{REVISION}" = null; ' for cql, _ in updates)
        values = [value for _, update_values in updates for value in update_values]
        with suppress(UnknownOutcome):
            async with self._partition_lock(layout, keys[0]):
                result = await self._session.write(
                    f"BEGIN BATCH {statements}APPLY BATCH", values, timeout=self._session.timeout
                )
                return bool(result["[applied]"])
        return False

    async def _update(self, layout: TableLayout, cells: Mapping[str, Any], condition: _Condition) -> _Outcome:
        return await self._write(*self._update_statement(layout, cells), condition, new_revision=cells[REVISION])

    def _update_statement(self, layout: TableLayout, cells: Mapping[str, Any]) -> tuple[str, list[object]]:
        names = [name for name in cells if name not in layout.key]
        assignments = ", ".join(f'"{name}" = ?' for name in names)
        cql = f"UPDATE {self._table(layout)} USING TTL ? SET {assignments} {_where(layout.key)}"
        ttl = _ttl(cells[KEEP_UNTIL], self._expiry.now())
        return cql, [ttl, *(cells[name] for name in names), *_key(layout, cells)]

    async def _delete(self, layout: TableLayout, key: Key, condition: _Condition) -> _Outcome:
        return await self._write(
            f"DELETE FROM {self._table(layout)} {_where(layout.key)}", key, condition, new_revision=None
        )

    async def _write(
        self, cql: str, values: Sequence[object], condition: _Condition, *, new_revision: str | None
    ) -> _Outcome:
        """Run a conditional write, and return whether it applied. Retry it if it times out.

        A timeout need not mean an outage. With several nodes, a write can time out just because it races with another
        write.

        An attempt that timed out may still have applied. The retry then fails its condition, and Cassandra returns the
        row's current revision, which usually shows whether the earlier attempt applied. Raise `Unavailable` if the
        revision leaves that unclear, or if the attempts keep timing out. In both cases, the write may have applied.
        """
        deadline = time.monotonic() + self._session.timeout + _WRITE_RETRY_SECONDS
        unknown_outcome: UnknownOutcome | None = None
        while True:
            timeout = min(self._session.timeout, deadline - time.monotonic())
            try:
                result = await self._session.write(
                    f"{cql} {condition.cql}", [*values, *condition.values], timeout=timeout
                )
                break
            except UnknownOutcome as error:
                if deadline - time.monotonic() < 0.5:
                    raise
                unknown_outcome = error
                await asyncio.sleep(0.1)
        stored_revision = result.get(REVISION)
        if (
            result.pop("[applied]")
            or (new_revision and stored_revision == new_revision)
            or revisions.follows(stored_revision, new_revision)
        ):
            return _Outcome(True, {})
        if (
            unknown_outcome
            and stored_revision != condition.revision
            and not revisions.follows(stored_revision, condition.revision)
        ):
            # This write may have applied first. Reporting failure would make the caller apply its change twice.
            raise Unavailable("Cassandra timed out on a write, and the row has changed since.") from unknown_outcome
        return _Outcome(False, _in_utc(result))


def _names(columns: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in columns)


def _where(columns: Sequence[str]) -> str:
    return "WHERE " + " AND ".join(f'"{name}" = ?' for name in columns) if columns else ""


def _key(layout: TableLayout, row: Mapping[str, Cell]) -> Key:
    return tuple(row[name] for name in layout.key)


def _without_nulls(row: Row) -> dict[str, Any]:
    """Replace nulls with unset values. A null writes a tombstone, which a new row does not need."""
    return {name: UNSET_VALUE if cell is None else cell for name, cell in row.items()}


def _batches(layout: TableLayout, rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Split rows into batches of bounded size, each within one partition, as conditional batches require."""
    for _, partition_rows in groupby(rows, lambda row: [row[name] for name in layout.partition_key]):
        batch: list[Row] = []
        size = 0
        for row in partition_rows:
            if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(row)
            size += sum(len(cell) for cell in row.values() if isinstance(cell, str | bytes))
        yield batch


def _is_valid_key(layout: TableLayout, key: Key) -> bool:
    """Return whether Cassandra accepts `key` as a row's primary key, or as the first part of one.

    Cassandra raises an error for an empty or overlong key, even in a read. Keys can come from user input, so they are
    checked first.
    """
    parts = [part.encode() if isinstance(part, str) else part for part in key]
    if len(layout.partition_key) == 1 and parts[:1] == [b""]:
        return False
    return sum(len(part) for part in parts if isinstance(part, bytes)) <= _MAX_KEY_BYTES


def _in_utc(row: Row) -> Row:
    return {name: cell.replace(tzinfo=UTC) if isinstance(cell, datetime) else cell for name, cell in row.items()}


def _expired(row: Row, now: datetime) -> bool:
    keep_until = row.get(KEEP_UNTIL)
    return isinstance(keep_until, datetime) and keep_until <= now


def _ttl(keep_until: object, now: datetime) -> int:
    """Return the TTL in seconds for a row that expires at `keep_until`, or 0 for no TTL.

    A row gets no TTL if it never expires, or if it expires after `_LAST_TTL_END`, in January 2038.

    Cassandra counts a TTL from the start of the current second. One second is added, so that the row is not removed
    early.
    """
    if not isinstance(keep_until, datetime) or keep_until > _LAST_TTL_END:
        return 0
    return max(0, math.ceil((keep_until - now).total_seconds())) + 1
