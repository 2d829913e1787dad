"""Defines `Note`, a sample record for tests of the SQLite store, and finds notes in the database's raw files."""

import re

from fnplane_core.store import Migration, Record, Schema
from tests.support.live_files import contents


class Note(Record):
    table_name = "note"
    partition_key = ("id",)

    id: str
    text: str = ""


SCHEMA = Schema("tests", (Migration(1, adds=(Note,)),))


def notes_on_disk(store):
    """Return each number N for which the text `<note N>` appears anywhere in the store's raw files."""
    raw = b"".join(contents(store.path.parent, "store.db*"))
    return {int(number) for number in re.findall(rb"<note (\d+)>", raw)}
