"""Finds out which tables and vault entries an installation has, without changing anything."""

from dataclasses import dataclass

from fnplane_core.store import Store
from fnplane_core.store.interface import REVISION, Key, Row, TableLayout
from fnplane_core.store.keyspace import SchemaVersion
from fnplane_core.vault import Vault
from fnplane_launcher import catalog
from fnplane_launcher.raw_store import newer_schema_error, read_records, stored_layout


@dataclass(frozen=True)
class Inventory:
    """The schema versions and tables of a store, and the entries of its vault."""

    versions: dict[str, SchemaVersion]
    layouts: list[TableLayout]
    """The store's tables, each with only the columns that exist in the store.

    A store that an older release wrote may lack columns that this release defines.
    """
    vault_entries: dict[str, str]


async def take_inventory(store: Store, vault: Vault) -> Inventory:
    """Return the store's schema versions and tables (without their rows), and the vault's entries.

    Raise `Misconfigured` if a newer release has upgraded the store.
    """
    versions, layouts = {}, []
    for service in catalog.STATEFUL_SERVICES:
        schema = catalog.schema_of(service)
        for stored in await read_records(store, service, SchemaVersion):
            if stored.version > schema.version:
                raise newer_schema_error(service)
            versions[service] = stored
        layouts += [layout for record in schema.records if (layout := await stored_layout(store, service, record))]
    return Inventory(versions, layouts, await read_vault_entries(vault))


async def read_vault_entries(vault: Vault) -> dict[str, str]:
    return {name: entry.value for name in await vault.names() if (entry := await vault.read(name))}


def row_identity(layout: TableLayout, row: Row) -> Key:
    """Return a key that identifies one revision of one row. Every write creates a new revision."""
    return (f"{layout.keyspace}.{layout.name}", row[REVISION], *(row[name] for name in layout.key))
