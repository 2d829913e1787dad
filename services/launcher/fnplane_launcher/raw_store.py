"""Reads a store's tables as they are, without migrating them, even if an older release wrote them."""

from collections.abc import AsyncIterator
from dataclasses import replace

from fnplane_contracts.errors import Misconfigured
from fnplane_core.store import Record, Store
from fnplane_core.store.interface import Row, TableLayout
from fnplane_core.store.record import R, RecordCodec


async def read_records(store: Store, service: str, record: type[R]) -> list[R]:
    return [item async for item in scan_records(store, service, record)]


async def scan_records(store: Store, service: str, record: type[R]) -> AsyncIterator[R]:
    """Yield every stored record of the class `record`, without running the store's schema migrations.

    Yield nothing if that class's table does not exist. Raise `Misconfigured` if the table has a column that this
    release of fnplane does not know.
    """
    if layout := await stored_layout(store, service, record):
        codec = RecordCodec(service, record)
        async for row in scan_rows(store, layout):
            yield codec.decode(row)


async def scan_rows(store: Store, layout: TableLayout) -> AsyncIterator[Row]:
    async for page in store.select(layout, ()):
        for row in page:
            yield row


async def stored_layout(store: Store, service: str, record: type[Record]) -> TableLayout | None:
    """Return the table layout for a record class, with only the columns that exist in the store.

    Return None if the table does not exist. Raise `Misconfigured` if the table has a column that this release does not
    know.
    """
    layout = RecordCodec(service, record).layout
    stored = await store.columns(layout)
    if stored - layout.columns.keys():
        raise newer_schema_error(service)
    columns = {name: kind for name, kind in layout.columns.items() if name in stored}
    return replace(layout, columns=columns) if columns else None


def newer_schema_error(service: str) -> Misconfigured:
    return Misconfigured(f"The store of {service} was upgraded by a newer fnplane. Use that release.")
