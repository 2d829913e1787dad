"""The embedded store: one SQLite file, with each service's tables under its name."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.exc import DatabaseError

from fnplane_core.clock import as_stored, utc_now
from fnplane_core.errors import Unavailable
from fnplane_core.store.port import KEEP_UNTIL, REVISION, Key, Kind, Layout, Row

T = TypeVar("T")

_PAGE_ROWS = 1000
_PURGE_SECONDS = 60


class _UtcTime(sql.TypeDecorator[datetime]):
    impl = sql.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sql.Dialect) -> datetime | None:
        return value and as_stored(value)

    def process_result_value(self, value: datetime | None, dialect: sql.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


_TYPES: dict[Kind, sql.types.TypeEngine[Any]] = {
    Kind.TEXT: sql.Text(),
    Kind.INTEGER: sql.BigInteger(),
    Kind.FLOAT: sql.Double(),
    Kind.BOOLEAN: sql.Boolean(),
    Kind.BYTES: sql.LargeBinary(),
    Kind.UUID: sql.Uuid(),
    Kind.TIME: _UtcTime(),
}


class _Statements:
    """Those of one table, built once, as building one costs more than running it. `_matching` gives their values."""

    def __init__(self, layout: Layout) -> None:
        self.table = table = sql.Table(
            f"{layout.keyspace}_{layout.name}",
            sql.MetaData(),
            *(sql.Column(name, _TYPES[kind]) for name, kind in layout.columns.items()),
            sql.PrimaryKeyConstraint(*layout.key),
        )
        unexpired = table.c[KEEP_UNTIL].is_(None) | (table.c[KEEP_UNTIL] > sql.bindparam("_now"))
        parts = [table.c[name] == sql.bindparam(f"_key_{n}") for n, name in enumerate(layout.key)]
        page = table.select().where(unexpired).order_by(*table.primary_key).limit(_PAGE_ROWS)
        self.select = [page.where(*parts[:length]) for length in range(len(parts) + 1)]
        """By how much of the key is given."""
        unchanged = [unexpired, *parts, table.c[REVISION] == sql.bindparam("_revision")]
        self.insert = table.insert().prefix_with("OR IGNORE")
        self.update = table.update().where(*unchanged)
        self.delete = table.delete().where(*unchanged)


def _matching(prefix: Key) -> Row:
    return {"_now": utc_now(), **{f"_key_{n}": part for n, part in enumerate(prefix)}}


class SqliteStore:
    """Each operation is one statement, so no transaction is ever left open. All run on one thread, off the loop."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = sql.create_engine(
            sql.URL.create("sqlite", database=str(path)),
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            connect_args={"timeout": 10},
        )
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._connection: sql.Connection | None = None
        self._statements: dict[Layout, _Statements] = {}
        self._purged_at: dict[str, float] = {}

    async def ensure(self, layout: Layout) -> None:
        table = self._of(layout).table

        def create_or_extend(connection: sql.Connection) -> None:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # Another process may be doing the same.
            try:
                table.create(connection, checkfirst=True)
                present = {column["name"] for column in sql.inspect(connection).get_columns(table.name)}
                for column in table.columns:
                    if column.name not in present:
                        definition = sql.schema.CreateColumn(column).compile(connection)
                        connection.exec_driver_sql(f'ALTER TABLE "{table.name}" ADD COLUMN {definition}')
            finally:
                connection.exec_driver_sql("COMMIT")

        await self._run(create_or_extend)

    async def columns(self, layout: Layout) -> set[str]:
        if not self._path.exists():  # Connecting would make the file.
            return set()
        described = sql.func.pragma_table_info(self._of(layout).table.name).table_valued("name")
        return {str(row["name"]) for row in await self._read(sql.select(described.c.name), {})}

    async def get(self, layout: Layout, key: Key) -> Row | None:
        rows = await self._read(self._of(layout).select[len(key)], _matching(key))
        return rows[0] if rows else None

    async def select(self, layout: Layout, prefix: Key) -> AsyncIterator[list[Row]]:
        table = self._of(layout).table
        order, first_page = [table.c[name] for name in layout.key], self._of(layout).select[len(prefix)]
        rows = await self._read(first_page, _matching(prefix))
        yield rows
        while len(rows) == _PAGE_ROWS:
            last = [sql.literal(rows[-1][column.name], column.type) for column in order]
            rows = await self._read(first_page.where(sql.tuple_(*order) > sql.tuple_(*last)), _matching(prefix))
            yield rows

    async def insert(self, layout: Layout, row: Row) -> bool:
        statements = self._of(layout)
        table, insert = statements.table, statements.insert
        if time.monotonic() - self._purged_at.get(table.name, 0) > _PURGE_SECONDS:
            await self._purge(table)
        if await self._write(insert, row):
            return True
        # The row in the way may have expired since the last purge.
        in_the_way = [table.c[name] == row[name] for name in layout.key]
        return await self._purge(table, *in_the_way) and await self._write(insert, row)

    async def load(self, layout: Layout, rows: Sequence[Row]) -> None:
        statements = self._of(layout)

        def insert_all(connection: sql.Connection) -> None:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # One wait for the disk, not one for each row.
            try:
                connection.execute(statements.insert, rows)
                connection.exec_driver_sql("COMMIT")
            finally:
                connection.connection.rollback()

        if rows:
            await self._purge(statements.table)
            await self._run(insert_all)

    async def replace(self, layout: Layout, row: Row, *, if_revision: str) -> bool:
        key = tuple(row[name] for name in layout.key)
        return await self._write(self._of(layout).update, row | _matching(key) | {"_revision": if_revision})

    async def delete(self, layout: Layout, key: Key, *, if_revision: str) -> bool:
        return await self._write(self._of(layout).delete, _matching(key) | {"_revision": if_revision})

    async def close(self) -> None:
        def disconnect() -> None:
            if self._connection:
                self._connection.close()
            self._engine.dispose()

        await asyncio.get_running_loop().run_in_executor(self._thread, disconnect)
        self._thread.shutdown()

    def _of(self, layout: Layout) -> _Statements:
        if layout not in self._statements:
            self._statements[layout] = _Statements(layout)
        return self._statements[layout]

    async def _purge(self, table: sql.Table, *only: sql.ColumnElement[bool]) -> bool:
        if not only:
            self._purged_at[table.name] = time.monotonic()
        return await self._write(table.delete().where(table.c[KEEP_UNTIL] <= utc_now(), *only), {})

    async def _read(self, query: sql.Select[Any], values: Row) -> list[Row]:
        def read(connection: sql.Connection) -> list[Row]:
            result = connection.execute(query, values)
            names = list(result.keys())
            return [dict(zip(names, row, strict=True)) for row in result.all()]

        return await self._run(read)

    async def _write(self, statement: sql.Executable, values: Row) -> bool:
        return await self._run(lambda connection: connection.execute(statement, values).rowcount > 0)

    async def _run(self, work: Callable[[sql.Connection], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, lambda: work(self._connect()))
        except DatabaseError as error:
            raise Unavailable(f"The store {self._path.name} cannot be used: {error.orig}.") from error

    def _connect(self) -> sql.Connection:
        if self._connection is None:
            connection = self._engine.connect()
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            connection.exec_driver_sql("PRAGMA synchronous = FULL")  # An acknowledged write survives a power cut.
            self._connection = connection
        return self._connection
