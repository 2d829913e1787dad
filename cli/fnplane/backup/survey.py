"""Finds out which tables and vault entries an installation has, without changing anything."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from fnplane import catalog
from fnplane_core.errors import Misconfigured
from fnplane_core.store import Record, Store
from fnplane_core.store.keyspace import SchemaVersion
from fnplane_core.store.port import REVISION, Key, Layout, Row
from fnplane_core.store.record import Codec, R
from fnplane_core.vault import Vault


@dataclass(frozen=True)
class Survey:
    """The schema versions and tables of a store, and the entries of its vault."""

    versions: dict[str, SchemaVersion]
    layouts: list[Layout]
    """The tables, with the columns that exist in the store. An older release's store has fewer than this code."""
    keys: dict[str, str]


async def survey(store: Store, vault: Vault) -> Survey:
    """List what the store and vault hold. Raise `Misconfigured` if a newer release has upgraded the store."""
    versions, layouts = {}, []
    for service in catalog.STORING:
        schema = catalog.schema_of(service)
        for stored in await records(store, service, SchemaVersion):
            if stored.version > schema.version:
                raise _too_new(service)
            versions[service] = stored
        layouts += [layout for record in schema.records if (layout := await as_stored(store, service, record))]
    return Survey(versions, layouts, await entries(vault))


async def entries(vault: Vault) -> dict[str, str]:
    return {name: entry.value for name in await vault.names() if (entry := await vault.read(name))}


async def records(store: Store, service: str, record: type[R]) -> list[R]:
    return [each async for each in scan(store, service, record)]


async def scan(store: Store, service: str, record: type[R]) -> AsyncIterator[R]:
    """Yield every record of a type without migrating the store. Yield nothing if the table does not exist."""
    if layout := await as_stored(store, service, record):
        codec = Codec(service, record)
        async for row in rows(store, layout):
            yield codec.decode(row)


async def rows(store: Store, layout: Layout) -> AsyncIterator[Row]:
    async for page in store.select(layout, ()):
        for row in page:
            yield row


def stamp(layout: Layout, row: Row) -> Key:
    """Return a key that identifies one revision of one row. Every write creates a new revision."""
    return (f"{layout.keyspace}.{layout.name}", row[REVISION], *(row[name] for name in layout.key))


async def as_stored(store: Store, service: str, record: type[Record]) -> Layout | None:
    """Return a record's table layout, limited to the columns that exist, or None if the table does not exist.

    Raise `Misconfigured` if the table has a column that this release does not know.
    """
    layout = Codec(service, record).layout
    stored = await store.columns(layout)
    if stored - layout.columns.keys():
        raise _too_new(service)
    columns = {name: kind for name, kind in layout.columns.items() if name in stored}
    return replace(layout, columns=columns) if columns else None


def _too_new(service: str) -> Misconfigured:
    return Misconfigured(f"The store of {service} was upgraded by a newer fnplane. Use that release.")
