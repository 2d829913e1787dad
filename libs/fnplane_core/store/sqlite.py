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
        self._tables: dict[Layout, sql.Table] = {}
        self._purged_at: dict[str, float] = {}

    async def ensure(self, layout: Layout) -> None:
        table = self._table(layout)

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
        described = sql.func.pragma_table_info(self._table(layout).name).table_valued("name")
        return {str(row["name"]) for row in await self._read(sql.select(described.c.name))}

    async def get(self, layout: Layout, key: Key) -> Row | None:
        rows = await self._read(self._table(layout).select().where(*self._matching(layout, key)))
        return rows[0] if rows else None

    async def select(self, layout: Layout, prefix: Key) -> AsyncIterator[list[Row]]:
        table = self._table(layout)
        order = [table.c[name] for name in layout.key]
        first_page = table.select().where(*self._matching(layout, prefix)).order_by(*order).limit(_PAGE_ROWS)
        rows = await self._read(first_page)
        yield rows
        while len(rows) == _PAGE_ROWS:
            last = [sql.literal(rows[-1][column.name], column.type) for column in order]
            rows = await self._read(first_page.where(sql.tuple_(*order) > sql.tuple_(*last)))
            yield rows

    async def insert(self, layout: Layout, row: Row) -> bool:
        table = self._table(layout)
        statement = table.insert().prefix_with("OR IGNORE").values(row)
        if time.monotonic() - self._purged_at.get(table.name, 0) > _PURGE_SECONDS:
            await self._purge(table)
        # The row in the way may have expired since the last purge.
        in_the_way = [table.c[name] == row[name] for name in layout.key]
        return await self._write(statement) or (await self._purge(table, *in_the_way) and await self._write(statement))

    async def load(self, layout: Layout, rows: Sequence[Row]) -> None:
        table = self._table(layout)

        def insert_all(connection: sql.Connection) -> None:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # One wait for the disk, not one for each row.
            try:
                connection.execute(table.insert().prefix_with("OR IGNORE"), rows)
                connection.exec_driver_sql("COMMIT")
            finally:
                connection.connection.rollback()

        if rows:
            await self._purge(table)
            await self._run(insert_all)

    async def replace(self, layout: Layout, row: Row, *, if_revision: str) -> bool:
        table = self._table(layout)
        matching = self._matching(layout, tuple(row[name] for name in layout.key))
        return await self._write(table.update().where(*matching, table.c[REVISION] == if_revision).values(row))

    async def delete(self, layout: Layout, key: Key, *, if_revision: str) -> bool:
        table = self._table(layout)
        return await self._write(table.delete().where(*self._matching(layout, key), table.c[REVISION] == if_revision))

    async def close(self) -> None:
        def disconnect() -> None:
            if self._connection:
                self._connection.close()
            self._engine.dispose()

        await asyncio.get_running_loop().run_in_executor(self._thread, disconnect)
        self._thread.shutdown()

    def _table(self, layout: Layout) -> sql.Table:
        if layout not in self._tables:
            self._tables[layout] = sql.Table(
                f"{layout.keyspace}_{layout.name}",
                sql.MetaData(),
                *(sql.Column(name, _TYPES[kind]) for name, kind in layout.columns.items()),
                sql.PrimaryKeyConstraint(*layout.key),
            )
        return self._tables[layout]

    def _matching(self, layout: Layout, prefix: Key) -> list[sql.ColumnElement[bool]]:
        columns = self._table(layout).c
        unexpired = columns[KEEP_UNTIL].is_(None) | (columns[KEEP_UNTIL] > utc_now())
        return [unexpired, *(columns[name] == part for name, part in zip(layout.key, prefix, strict=False))]

    async def _purge(self, table: sql.Table, *only: sql.ColumnElement[bool]) -> bool:
        if not only:
            self._purged_at[table.name] = time.monotonic()
        return await self._write(table.delete().where(table.c[KEEP_UNTIL] <= utc_now(), *only))

    async def _read(self, query: sql.Select[Any]) -> list[Row]:
        return await self._run(lambda connection: [dict(row) for row in connection.execute(query).mappings()])

    async def _write(self, statement: sql.Executable) -> bool:
        return await self._run(lambda connection: connection.execute(statement).rowcount > 0)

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
