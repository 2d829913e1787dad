"""The embedded store: one SQLite file, in which each table's name is prefixed with its service's name."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import sqlalchemy as sql
from sqlalchemy.exc import DatabaseError

from fnplane_contracts.errors import Unavailable
from fnplane_core.clock import as_stored, utc_now
from fnplane_core.files import check_disk_space
from fnplane_core.loops import repeat
from fnplane_core.store import sqlite_purge
from fnplane_core.store.expiry import ExpiryClock
from fnplane_core.store.interface import KEEP_UNTIL, REVISION, ColumnType, Key, Row, TableLayout

T = TypeVar("T")

_PURGE_SECONDS = 20
_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",  # An acknowledged write survives a power cut.
    "fullfsync = ON",  # The same guarantee on macOS.
    "secure_delete = ON",
    "temp_store = MEMORY",  # Reads then need no free disk space.
)


class _UtcTime(sql.TypeDecorator[datetime]):
    impl = sql.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sql.Dialect) -> datetime | None:
        return value and as_stored(value)

    def process_result_value(self, value: datetime | None, dialect: sql.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


_TYPES: dict[ColumnType, sql.types.TypeEngine[Any]] = {
    ColumnType.TEXT: sql.Text(),
    ColumnType.INTEGER: sql.BigInteger(),
    ColumnType.FLOAT: sql.Double(),
    ColumnType.BOOLEAN: sql.Boolean(),
    ColumnType.BYTES: sql.LargeBinary(),
    ColumnType.UUID: sql.Uuid(),
    ColumnType.TIME: _UtcTime(),
}


class _Statements:
    """The SQL statements of one table. Each is built once, on first use, as that takes longer than running it.

    The statements have placeholders for a row's key, whose values come from `_key_parameters`.
    """

    def __init__(self, layout: TableLayout) -> None:
        self._layout = layout
        self._selects: dict[int, sql.Select[Any]] = {}

    @cached_property
    def table(self) -> sql.Table:
        return sql.Table(
            _table_name(self._layout),
            sql.MetaData(),
            *(sql.Column(name, _TYPES[kind]) for name, kind in self._layout.columns.items()),
            sql.PrimaryKeyConstraint(*self._layout.key),
        )

    def select(self, count: int) -> sql.Select[Any]:
        """Return the SELECT statement that filters on the first `count` columns of the primary key."""
        if count not in self._selects:
            page = self.table.select().where(*self._matching(count)).order_by(*self.table.primary_key)
            self._selects[count] = page.limit(self._layout.page_rows(self._layout.key[:count]))
        return self._selects[count]

    @cached_property
    def insert(self) -> sql.Insert:
        return self.table.insert().prefix_with("OR IGNORE")

    @cached_property
    def update(self) -> sql.Update:
        return self.table.update().where(*self._unchanged())

    @cached_property
    def delete(self) -> sql.Delete:
        return self.table.delete().where(*self._unchanged())

    def _matching(self, count: int) -> list[sql.ColumnElement[bool]]:
        columns, key = self.table.c, self._layout.key[:count]
        unexpired = columns[KEEP_UNTIL].is_(None) | (columns[KEEP_UNTIL] > sql.bindparam("_now"))
        return [unexpired, *(columns[name] == sql.bindparam(f"_key_{n}") for n, name in enumerate(key))]

    def _unchanged(self) -> list[sql.ColumnElement[bool]]:
        return [*self._matching(len(self._layout.key)), self.table.c[REVISION] == sql.bindparam("_revision")]


def _table_name(layout: TableLayout) -> str:
    return f"{layout.keyspace}_{layout.name}"


def _create_or_extend(connection: sqlite3.Connection, layout: TableLayout, dialect: sql.Dialect) -> None:
    """Create a table, or add its missing columns. SQLAlchemy's reflection would take several times as long."""
    name, key = _table_name(layout), ", ".join(f'"{column}"' for column in layout.key)
    columns = {
        column: f'"{column}" {_TYPES[kind].compile(dialect)}{" NOT NULL" if column in layout.key else ""}'
        for column, kind in layout.columns.items()
    }
    connection.execute(f'CREATE TABLE IF NOT EXISTS "{name}" ({", ".join(columns.values())}, PRIMARY KEY ({key}))')
    present = {row[0] for row in connection.execute("SELECT name FROM pragma_table_info(?)", [name])}
    for column, definition in columns.items():
        if column not in present:
            connection.execute(f'ALTER TABLE "{name}" ADD COLUMN {definition}')


def _key_parameters(prefix: Key) -> Row:
    return {"_now": utc_now(), **{f"_key_{n}": part for n, part in enumerate(prefix)}}


class SqliteStore:
    """A `Store` in a SQLite file. All statements run on one thread.

    An asyncio task removes expired rows in the background, and erases what deleted rows leave in the file. That task
    starts with the first call of `ensure`, the method that creates tables. So a process that only reads the file never
    runs it.
    """

    def __init__(self, path: Path, *, purge_seconds: float = _PURGE_SECONDS) -> None:
        self.path = path
        self._engine = sql.create_engine(
            sql.URL.create("sqlite", database=str(path)),
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            connect_args={"timeout": sqlite_purge.BUSY_SECONDS},
        )
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._connection: sql.Connection | None = None
        self._statements: dict[TableLayout, _Statements] = {}
        self._expiry = ExpiryClock()
        self._scrubber = sqlite_purge.Scrubber(path)
        self._purge_seconds = purge_seconds
        self._purging: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator["SqliteStore"]:
        """Yield a read-only view of the store as it is now, which later writes do not affect."""

        def begin(connection: sql.Connection) -> None:
            connection.exec_driver_sql("BEGIN")
            connection.exec_driver_sql("SELECT count(*) FROM sqlite_master").all()  # The first read fixes the snapshot.

        reader = SqliteStore(self.path)
        try:
            if self.path.exists():
                await reader._run(begin)
            yield reader
        finally:
            await reader.close()

    async def ensure(self, *layouts: TableLayout) -> None:
        def create_or_extend(connection: sqlite3.Connection) -> None:
            # Another process may be doing the same. One transaction also syncs the disk once, not for each table.
            connection.execute("BEGIN IMMEDIATE")
            try:
                for layout in layouts:
                    _create_or_extend(connection, layout, self._engine.dialect)
                connection.execute("COMMIT")
            finally:
                connection.rollback()

        await self._run_on_driver(create_or_extend)
        self._purging = self._purging or asyncio.create_task(self._keep_purging())

    async def columns(self, layout: TableLayout) -> set[str]:
        if not self.path.exists():  # Connecting would create the file.
            return set()
        table_info = sql.func.pragma_table_info(_table_name(layout)).table_valued("name")
        return {str(row["name"]) for row in await self._read(sql.select(table_info.c.name), {})}

    async def get(self, layout: TableLayout, key: Key) -> Row | None:
        rows = await self._read(self._statements_for(layout).select(len(key)), _key_parameters(key))
        return rows[0] if rows else None

    async def select(self, layout: TableLayout, prefix: Key) -> AsyncIterator[list[Row]]:
        table = self._statements_for(layout).table
        order, first_page = [table.c[name] for name in layout.key], self._statements_for(layout).select(len(prefix))
        rows = await self._read(first_page, _key_parameters(prefix))
        yield rows
        while len(rows) == layout.page_rows(prefix):
            last = [sql.literal(rows[-1][column.name], column.type) for column in order]
            rows = await self._read(first_page.where(sql.tuple_(*order) > sql.tuple_(*last)), _key_parameters(prefix))
            yield rows

    async def insert(self, layout: TableLayout, row: Row) -> bool:
        statements = self._statements_for(layout)
        table, insert = statements.table, statements.insert
        if await self._write(insert, row):
            return True
        # The row that holds the key may have expired since the last purge.
        same_key = [table.c[name] == row[name] for name in layout.key]
        expired = table.c[KEEP_UNTIL] <= self._expiry.for_reuse()
        return await self._delete(table.delete().where(expired, *same_key), {}) and await self._write(insert, row)

    async def load(self, layout: TableLayout, rows: Sequence[Row]) -> None:
        statements = self._statements_for(layout)

        def insert_all(connection: sql.Connection) -> None:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # One transaction syncs the disk once, not for each row.
            try:
                connection.execute(statements.insert, rows)
                connection.exec_driver_sql("COMMIT")
            finally:
                connection.connection.rollback()

        if rows:
            await self._purge_table(statements.table.name)
            await self._run(insert_all)

    async def replace(self, layout: TableLayout, row: Row, *, if_revision: str) -> bool:
        key = tuple(row[name] for name in layout.key)
        return await self._write(
            self._statements_for(layout).update, row | _key_parameters(key) | {"_revision": if_revision}
        )

    async def delete(self, layout: TableLayout, key: Key, *, if_revision: str) -> bool:
        return await self._delete(
            self._statements_for(layout).delete, _key_parameters(key) | {"_revision": if_revision}
        )

    async def close(self) -> None:
        def disconnect() -> None:
            if self._connection:
                self._connection.close()
            self._engine.dispose()

        if self._purging:
            self._purging.cancel()
            await asyncio.wait([self._purging])
        await asyncio.get_running_loop().run_in_executor(self._thread, disconnect)
        self._thread.shutdown()

    def _statements_for(self, layout: TableLayout) -> _Statements:
        if layout not in self._statements:
            self._statements[layout] = _Statements(layout)
        return self._statements[layout]

    async def _keep_purging(self) -> None:
        await asyncio.sleep(self._purge_seconds)  # A machine that has just booted may be about to correct its clock.
        await repeat("Purging the store", self._purge, every=self._purge_seconds)

    async def _purge(self) -> None:
        try:
            for table in await self._run_on_driver(sqlite_purge.expiring_tables):
                await self._purge_table(table)
        finally:  # On a full disk, emptying the write-ahead log may be what frees space.
            await self._run_on_driver(self._scrubber.scrub)

    async def _purge_table(self, name: str) -> None:
        while await self._run_on_driver(partial(sqlite_purge.delete_expired, table=name, now=self._expiry.now())):
            self._scrubber.rows_were_deleted = True

    async def _delete(self, statement: sql.Delete, values: Row) -> bool:
        if deleted := await self._write(statement, values):
            self._scrubber.rows_were_deleted = True
        return deleted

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
            raise Unavailable(await self._describe_error(error.orig)) from error
        except sqlite3.DatabaseError as error:
            raise Unavailable(await self._describe_error(error)) from error

    async def _run_on_driver(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._run(lambda it: work(cast(sqlite3.Connection, it.connection.driver_connection)))

    async def _describe_error(self, error: BaseException | None) -> str:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            return f"The disk that holds the store {self.path.name} is full."
        # SQLite reports a lack of inodes, or a quota, as a file that it cannot open or as an I/O error.
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR) and self.path.parent.is_dir():
            try:
                await check_disk_space(self.path.parent)
            except Unavailable as disk_error:
                return str(disk_error)
        return f"The store {self.path.name} cannot be used: {error}."

    def _connect(self) -> sql.Connection:
        if self._connection is None:
            connection = self._engine.connect()
            try:
                for pragma in _PRAGMAS:
                    connection.exec_driver_sql(f"PRAGMA {pragma}")
            except DatabaseError:
                connection.invalidate()  # The pool is small, and the next operation tries again.
                connection.close()
                raise
            self._connection = connection
        return self._connection
