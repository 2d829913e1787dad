"""Contract tests that every implementation of the store must pass."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import UUID, uuid4

import pytest

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.errors import Misconfigured
from fnplane_core.clock import utc_now
from fnplane_core.loops import retry_while_unavailable
from fnplane_core.store import Keyspace, Migration, Record, Schema
from fnplane_core.store.record import RecordCodec
from tests.support.waiting import eventually


class Colour(CaseInsensitiveEnum):
    RED = "RED"


class Label(ExtensibleModel):
    short_text: str


class Note(Record):
    table_name = "note"
    partition_key = ("owner",)
    clustering_key = ("book", "number")

    owner: str
    book: str = "diary"
    number: int = 1
    text: str | None = None


class Sample(Record):
    table_name = "sample"
    partition_key = ("id", "order")

    id: UUID
    order: int
    ratio: float
    flag: bool
    blob: bytes
    time: datetime
    colour: Colour
    labels: list[Label]
    missing: Label | None = None


class Newer:
    class Note(Note):
        stars: int = 0


FIRST = Migration(1, adds=(Note, Sample))


def keyspace(store, *later):
    return Keyspace(store, Schema("tests", (FIRST, *later)))


@pytest.fixture
def notes(store):
    return keyspace(store).table(Note)


async def test_every_kind_of_column_comes_back_as_it_went_in(store):
    samples = keyspace(store).table(Sample)
    stored = await samples.insert(
        Sample(
            id=uuid4(),
            order=-(2**63),
            ratio=0.1,
            flag=False,
            blob=b"\0\xff",
            time=datetime(2026, 3, 1, 10, 0, 0, 123000, UTC),
            colour=Colour.RED,
            labels=[Label(short_text="'; DROP TABLE x; -- \0 ☃")],
        )
    )
    assert await samples.get(stored.id, stored.order) == stored


async def test_an_absent_row_is_none(notes):
    assert await notes.get("nobody", "diary", 1) is None
    assert await notes.list("nobody") == []


async def test_one_of_many_racing_inserts_wins(notes):
    outcomes = await asyncio.gather(*(notes.insert(Note(owner="a", text=str(n))) for n in range(8)))
    (winner,) = filter(None, outcomes)
    assert await notes.get("a", "diary", 1) == winner


async def test_a_stale_record_can_neither_replace_nor_delete(notes):
    first = await notes.insert(Note(owner="a", text="first"))
    second = await notes.replace(first.changed(text="second"))
    assert await notes.replace(first.changed(text="stale")) is None
    assert not await notes.delete(first)
    assert await notes.get("a", "diary", 1) == second
    assert await notes.delete(second)
    assert await notes.get("a", "diary", 1) is None


async def test_replacing_does_not_bring_back_a_deleted_row(notes):
    note = await notes.insert(Note(owner="a"))
    await notes.discard("a", "diary", 1)
    assert await notes.replace(note) is None
    assert await notes.list("a") == []


async def test_a_revision_does_not_repeat_after_a_delete(notes):
    before = await notes.insert(Note(owner="a"))
    await notes.delete(before)
    await notes.insert(Note(owner="a"))
    assert await notes.replace(before.changed(text="stale")) is None


async def test_a_field_can_be_cleared(notes):
    note = await notes.insert(Note(owner="a", text="something"))
    await notes.replace(note.changed(text=None))
    assert (await notes.get("a", "diary", 1)).text is None


async def test_racing_updates_lose_nothing(notes):
    def append(note):
        return note.changed(text=note.text + "x") if note else Note(owner="a", text="x")

    await asyncio.gather(*(notes.update(("a", "diary", 1), append) for _ in range(10)))
    assert (await notes.get("a", "diary", 1)).text == "x" * 10


async def test_a_partition_lists_in_order_and_narrows_by_prefix(notes):
    for owner, book, number in [("a", "y", 2), ("a", "x", 10), ("b", "x", 1), ("a", "x", 9)]:
        await notes.insert(Note(owner=owner, book=book, number=number))
    assert [(note.book, note.number) for note in await notes.list("a")] == [("x", 9), ("x", 10), ("y", 2)]
    assert [note.number for note in await notes.list("a", "x")] == [9, 10]
    with pytest.raises(TypeError, match="partition key"):
        await notes.list()


async def test_lists_and_scans_longer_than_a_page_come_back_whole(notes):
    await notes.insert(Note(owner="other"))
    for number in range(2100):
        await notes.insert(Note(owner="a", number=number))
    assert [note.number for note in await notes.list("a")] == list(range(2100))
    assert len({(note.owner, note.number) async for note in notes.scan()}) == 2101


async def test_an_expired_row_is_absent_and_its_key_is_free(notes):
    note = await notes.insert(Note(owner="a", text="old", keep_until=utc_now() + timedelta(seconds=1)))

    async def gone():
        return await notes.get("a", "diary", 1) is None

    await eventually(gone)
    assert await notes.list("a") == []
    assert await notes.replace(note.changed(keep_until=None)) is None
    assert await notes.insert(Note(owner="a"))
    assert (await notes.get("a", "diary", 1)).text is None


async def test_expiry_can_be_set_and_cleared_by_a_later_write(notes):
    await notes.list("kept")  # The first use creates the tables, which can take longer than the expiry.
    soon = utc_now() + timedelta(seconds=3)
    kept = await notes.insert(Note(owner="kept", text="still here", keep_until=soon))
    assert await notes.replace(kept.changed(keep_until=None))
    doomed = await notes.insert(Note(owner="doomed"))
    assert await notes.replace(doomed.changed(keep_until=soon))

    async def gone():
        return not await notes.list("doomed")

    await eventually(gone)
    assert (await notes.get("kept", "diary", 1)).text == "still here"
    assert await notes.insert(Note(owner="doomed"))


async def test_old_and_new_code_share_a_migrated_table(store, notes):
    await notes.insert(Note(owner="a", text="from before"))
    newer = keyspace(store, Migration(2, adds=(Newer.Note,))).table(Newer.Note)
    note = await newer.get("a", "diary", 1)
    assert (note.text, note.stars) == ("from before", 0)
    await newer.replace(note.changed(stars=5))

    restarted_old = keyspace(store).table(Note)
    await restarted_old.update(("a", "diary", 1), lambda note: note.changed(text="by old code"))
    note = await newer.get("a", "diary", 1)
    assert (note.text, note.stars) == ("by old code", 5)


async def test_a_backfill_runs_once(store, notes):
    await notes.insert(Note(owner="a"))

    async def add_a_star(keyspace):
        table = keyspace.table(Newer.Note)
        async for note in table.scan():
            await table.replace(note.changed(stars=note.stars + 1))

    for _ in range(2):
        newer = keyspace(store, Migration(2, adds=(Newer.Note,), backfill=add_a_star))
        assert (await newer.table(Newer.Note).get("a", "diary", 1)).stars == 1


async def test_code_older_than_the_store_allows_is_refused(store):
    await keyspace(store, Migration(2, adds=(Newer.Note,), oldest_code=2)).migrate()
    with pytest.raises(Misconfigured, match="schema 2 or later, and this has 1"):
        await keyspace(store).migrate()


async def test_replicas_can_migrate_at_the_same_time(store):
    replicas = [keyspace(store).table(Note) for _ in range(3)]
    # Cassandra fails a query of a table that it is still opening, so each replica retries while the store is
    # unavailable.
    first_uses = [partial(table.insert, Note(owner="a", number=n)) for n, table in enumerate(replicas)]
    await asyncio.gather(*(retry_while_unavailable("Migrating", use, unless=asyncio.Event()) for use in first_uses))
    assert len(await replicas[0].list("a")) == 3


async def test_columns_reports_the_actual_table_and_creates_nothing(store):
    older, newer = RecordCodec("tests", Note).layout, RecordCodec("tests", Newer.Note).layout
    assert await store.columns(older) == set()
    await store.ensure(older)
    assert await store.columns(newer) == set(older.columns)
    assert await store.columns(RecordCodec("tests", Sample).layout) == set()
    await store.ensure(newer)
    assert await store.columns(older) == set(newer.columns)


async def test_loading_fills_free_keys_and_leaves_taken_ones(store, notes):
    taken = await notes.insert(Note(owner="a", number=70, text="first"))
    expiry = (utc_now() + timedelta(days=1)).replace(microsecond=0)
    loaded = [
        Note(owner=owner, number=number, revision=f"{owner}{number}", keep_until=expiry if number % 2 else None)
        for owner, count in [("a", 120), ("b", 1)]
        for number in range(count)
    ]
    codec = RecordCodec("tests", Note)
    await store.load(codec.layout, [])
    await store.load(codec.layout, [codec.encode(note) for note in loaded])
    assert await notes.list("a") + await notes.list("b") == [*loaded[:70], taken, *loaded[71:]]
    assert await notes.replace(loaded[0].changed(text="later"))
