"""Checks that the store's tables change only through a migration, and that no column is removed or changed.

`schemas/` has a file for each service, which lists the columns at every version of that service's schema.
"""

import json
from pathlib import Path

import pytest

from fnplane_core.store.record import RecordCodec
from fnplane_launcher import catalog

PINNED = {path.stem: json.loads(path.read_text()) for path in Path(__file__).with_name("schemas").glob("*.json")}


def tables_of(schema):
    layouts = [RecordCodec(schema.service, record).layout for record in schema.records]
    return {
        layout.name: {
            "key": f"{' '.join(layout.partition_key)} / {' '.join(layout.clustering_key)}".strip(),
            **{f"column {name}": kind.name for name, kind in layout.columns.items()},
        }
        for layout in layouts
    }


@pytest.mark.parametrize("service", catalog.STATEFUL_SERVICES)
def test_columns_change_only_with_a_migration_and_none_is_taken_away(service):
    schema = catalog.schema_of(service)
    tables = tables_of(schema)
    assert tables == PINNED[service].get(str(schema.version)), f"Add a migration, and pin it in schemas/{service}.json."
    for earlier in PINNED[service].values():
        for name, table in earlier.items():
            assert tables[name].items() >= table.items()
