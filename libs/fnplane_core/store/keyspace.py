"""A keyspace, which is one service's set of tables, and the migrations that create them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fnplane_contracts.errors import Misconfigured
from fnplane_core.store.interface import Store
from fnplane_core.store.record import R, Record, codec_of
from fnplane_core.store.table import Table


@dataclass(frozen=True)
class Migration:
    """One step in the history of a service's database schema.

    A migration only adds tables and columns, so the previous release keeps working. It must be safe to repeat.
    """

    number: int
    adds: tuple[type[Record], ...]
    """The record types whose tables this migration creates, or adds columns to."""
    oldest_code: int = 1
    """The lowest schema version that a release must support to use the store after this migration.

    A release whose own schema version is lower refuses to use the store.
    """
    backfill: Callable[["Keyspace"], Awaitable[None]] | None = None
    """A function that fills in existing rows, after the tables have been created or extended."""


@dataclass(frozen=True)
class Schema:
    """A service's name and its migrations, in order."""

    service: str
    migrations: tuple[Migration, ...]

    @property
    def version(self) -> int:
        return self.migrations[-1].number

    @property
    def records(self) -> list[type[Record]]:
        return list(dict.fromkeys(record for migration in self.migrations for record in migration.adds))


class SchemaVersion(Record):
    """The stored schema version of one service's keyspace."""

    table_name = "schema_version"
    partition_key = ("service",)

    service: str
    version: int = 0
    oldest_code: int = 0
    restoring: bool = False
    """Whether a backup is being restored.

    While this is true, the service refuses to use its tables, because they may be incomplete.
    """


class Keyspace:
    """Provides one service's tables.

    The first use of any table migrates the store, so a service can start before its store is up.
    """

    def __init__(self, store: Store, schema: Schema, *, migrated: bool = False) -> None:
        self._store = store
        self._schema = schema
        self._migrated = migrated
        self._migrating = asyncio.Lock()
        self._versions = self.table(SchemaVersion)

    def table(self, record: type[R]) -> Table[R]:
        return Table(self._store, codec_of(self._schema.service, record), self.migrate)

    async def migrate(self) -> None:
        """Apply any pending migrations. After the first success, this does nothing."""
        if self._migrated:
            return
        async with self._migrating:
            if not self._migrated:
                await Keyspace(self._store, self._schema, migrated=True)._apply_pending_migrations()
                self._migrated = True

    async def check(self) -> None:
        """Raise `Unavailable` if the store is down. Any pending migrations are applied first.

        Raise `Misconfigured` if the store's schema is too new for this release, or if a backup is only partly restored
        into it.
        """
        await self._usable_version()

    async def _usable_version(self) -> int:
        service = self._schema.service
        stored = await self._versions.get(service) or SchemaVersion(service=service)
        if stored.restoring:
            raise Misconfigured(f"The store of {service} is only partly restored. Run `fnplane restore` to its end.")
        if stored.oldest_code > self._schema.version:
            raise Misconfigured(
                f"The store of {service} was upgraded by a newer fnplane: it needs code with schema "
                f"{stored.oldest_code} or later, and this has {self._schema.version}."
            )
        return stored.version

    async def _apply_pending_migrations(self) -> None:
        await self._ensure(SchemaVersion)
        version = await self._usable_version()
        pending = [migration for migration in self._schema.migrations if migration.number > version]
        applied: list[Migration] = []
        # Migrations without a backfill between them are applied together, which saves a new store most of its writes.
        for migration in pending:
            applied.append(migration)
            if migration.backfill or migration is pending[-1]:
                await self._apply(applied)
                applied.clear()

    async def _apply(self, migrations: list[Migration]) -> None:
        """Apply consecutive migrations, of which only the last may have a backfill."""
        await self._ensure(*dict.fromkeys(record for migration in migrations for record in migration.adds))
        if backfill := migrations[-1].backfill:
            await backfill(self)

        def advance(stored: SchemaVersion | None) -> SchemaVersion:
            stored = stored or SchemaVersion(service=self._schema.service)
            return stored.changed(
                version=max(stored.version, migrations[-1].number),
                oldest_code=max(stored.oldest_code, *(migration.oldest_code for migration in migrations)),
            )

        await self._versions.update((self._schema.service,), advance)

    async def _ensure(self, *records: type[Record]) -> None:
        await self._store.ensure(*(codec_of(self._schema.service, record).layout for record in records))
