"""Tests of SQLite-specific behaviour that the store's contract tests do not cover."""

import random
import sqlite3
import time
from contextlib import aclosing, closing
from datetime import timedelta

import pytest

from fnplane_core.clock import utc_now
from fnplane_core.store import Keyspace, Schema
from fnplane_core.store.expiry import ExpiryClock
from fnplane_core.store.record import RecordCodec
from fnplane_core.store.sqlite import SqliteStore
from tests.support.sqlite_notes import SCHEMA, Note, notes_on_disk
from tests.support.waiting import eventually

DAY = 86400


@pytest.fixture
async def store(tmp_path):
    store = SqliteStore(tmp_path / "store.db", purge_seconds=0.05)
    yield store
    await store.close()


async def test_expired_row_is_purged_even_if_its_table_is_never_opened(store):
    earlier = SqliteStore(store.path)
    notes = Keyspace(earlier, SCHEMA).table(Note)
    await notes.insert(Note(id="1", text="<note 1>" * 5000, keep_until=utc_now() + timedelta(seconds=0.3)))
    await notes.insert(Note(id="2", text="<note 2>", keep_until=utc_now() + timedelta(hours=1)))
    await notes.insert(Note(id="3", text="<note 3>"))
    await earlier.close()
    assert notes_on_disk(store) == {1, 2, 3}
    await Keyspace(store, Schema("others", SCHEMA.migrations)).migrate()
    await eventually(lambda: notes_on_disk(store) == {2, 3})


async def test_deleted_row_leaves_no_copy_in_the_files(store):
    await Keyspace(store, SCHEMA).migrate()
    rng, layout, live = random.Random(0), RecordCodec("tests", Note).layout, []
    await store._run_on_driver(lambda database: database.execute("PRAGMA synchronous = OFF"))
    for number in range(1500):
        text = f"<note {number}>" + "x" * rng.randint(10, 900)
        await store.insert(layout, {"id": str(number), "text": text, "revision": "r", "keep_until": None})
        live.append(number)
        if rng.random() < 0.7:
            assert await store.delete(layout, (str(live.pop(rng.randrange(len(live)))),), if_revision="r")
    await eventually(lambda: notes_on_disk(store) == set(live))


async def test_snapshot_is_consistent_and_blocks_no_writer(store):
    notes = Keyspace(store, SCHEMA).table(Note)
    first = await notes.insert(Note(id="1", text="<note 1>"))
    async with store.snapshot() as snapshot:
        await notes.delete(first)
        await notes.insert(Note(id="2", text="<note 2>"))
        async with aclosing(Keyspace(snapshot, SCHEMA, migrated=True).table(Note).scan()) as rows:
            assert [note async for note in rows] == [first]
    await eventually(lambda: notes_on_disk(store) == {2})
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
