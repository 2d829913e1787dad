"""Tests of SQLite-specific behaviour that the store's contract tests do not cover."""

import random
import re
import sqlite3
import time
from contextlib import aclosing, closing
from datetime import timedelta

import pytest

from fnplane_core.clock import utc_now
from fnplane_core.store import Keyspace, Migration, Record, Schema
from fnplane_core.store.expiry import ExpiryClock
from fnplane_core.store.record import Codec
from fnplane_core.store.sqlite import SqliteStore
from tests.waiting import eventually

DAY = 86400


class Note(Record):
    partition_key = ("id",)

    id: str
    text: str = ""


SCHEMA = Schema("tests", (Migration(1, adds=(Note,)),))


@pytest.fixture
async def store(tmp_path):
    store = SqliteStore(tmp_path / "store.db", purge_seconds=0.05)
    yield store
    await store.close()


def readable(store):
    """Return the numbers of the notes whose text appears anywhere in the store's raw files."""
    raw = b"".join(path.read_bytes() for path in store.path.parent.glob("store.db*"))
    return {int(number) for number in re.findall(rb"<note (\d+)>", raw)}


async def test_an_expired_row_leaves_the_files_though_nobody_opens_its_table(store):
    earlier = SqliteStore(store.path)
    notes = Keyspace(earlier, SCHEMA).table(Note)
    await notes.insert(Note(id="1", text="<note 1>" * 5000, keep_until=utc_now() + timedelta(seconds=0.3)))
    await notes.insert(Note(id="2", text="<note 2>", keep_until=utc_now() + timedelta(hours=1)))
    await notes.insert(Note(id="3", text="<note 3>"))
    await earlier.close()
    assert readable(store) == {1, 2, 3}
    await Keyspace(store, Schema("others", SCHEMA.migrations)).migrate()
    await eventually(lambda: readable(store) == {2, 3})


async def test_no_copy_of_a_deleted_row_stays_where_sqlite_has_moved_it_from(store):
    await Keyspace(store, SCHEMA).migrate()
    chance, layout, live = random.Random(0), Codec("tests", Note).layout, []
    await store._run_on_driver(lambda database: database.execute("PRAGMA synchronous = OFF"))
    for number in range(1500):
        text = f"<note {number}>" + "x" * chance.randint(10, 900)
        await store.insert(layout, {"id": str(number), "text": text, "revision": "r", "keep_until": None})
        live.append(number)
        if chance.random() < 0.7:
            assert await store.delete(layout, (str(live.pop(chance.randrange(len(live)))),), if_revision="r")
    await eventually(lambda: readable(store) == set(live))


async def test_a_snapshot_shows_one_moment_and_holds_up_no_writer(store):
    notes = Keyspace(store, SCHEMA).table(Note)
    first = await notes.insert(Note(id="1", text="<note 1>"))
    async with store.snapshot() as snapshot:
        await notes.delete(first)
        await notes.insert(Note(id="2", text="<note 2>"))
        async with aclosing(Keyspace(snapshot, SCHEMA, migrated=True).table(Note).scan()) as seen:
            assert [note async for note in seen] == [first]
    await eventually(lambda: readable(store) == {2})
    with closing(sqlite3.connect(store.path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_expiry_follows_a_forward_step_after_a_day_and_a_backward_one_at_once():
    start, uptime, step = round(time.time()), 0, 0
    clock = ExpiryClock(lambda: start + uptime + step, lambda: uptime)

    def ahead_by():
        return clock.now().timestamp() - start - uptime

    uptime, step = 10, 400 * DAY
    assert ahead_by() == 0
    assert clock.for_reuse().timestamp() == start + uptime + DAY
    uptime, step = DAY - 10, 0
    assert ahead_by() == 0
    uptime, step = DAY, 600
    assert ahead_by() == 0
    assert clock.for_reuse().timestamp() == start + uptime + 600
    uptime = 2 * DAY
    assert ahead_by() == 600
    step = -600
    assert ahead_by() == -600
