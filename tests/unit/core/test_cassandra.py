"""Tests of Cassandra-specific behaviour that the store's contract tests do not cover."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest

from fnplane_contracts.errors import Invalid, Misconfigured, Unavailable
from fnplane_core.clock import utc_now
from fnplane_core.store import Keyspace, Migration, Record, Schema, cassandra
from fnplane_core.store.cassandra import CassandraStore
from fnplane_core.store.cassandra_session import CassandraAddress, CassandraSession, StatementRejected
from fnplane_launcher.backends import SERVICE_TIMEOUT
from tests.support.servers import free_port, make_certificates
from tests.support.servers.cassandra_proxy import CassandraProxy
from tests.support.waiting import DEADLINE, eventually

pytestmark = pytest.mark.real

MAX_FAILURE_SECONDS = 15


class Note(Record):
    table_name = "note"
    partition_key = ("owner",)
    clustering_key = ("number",)

    owner: str
    number: int = 1
    text: str | None = None


class Newer:
    class Note(Note):
        stars: int | None = None


OLD = Schema("tests", (Migration(1, adds=(Note,)),))
NEW = Schema("tests", (*OLD.migrations, Migration(2, adds=(Newer.Note,))))


@pytest.fixture
async def connect(cassandra_server, prefix):
    """A callable that opens the table of the sample record `Note`.

    Each call makes a new store with its own connection, as a separate process would.
    """
    async with AsyncExitStack() as stores:

        def connect(url=cassandra_server.url, *, schema=OLD, timeout=DEADLINE, **options):
            store = CassandraStore(url, timeout=timeout, keyspace_prefix=prefix, **options)
            stores.push_async_callback(store.close)
            return Keyspace(store, schema).table(schema.records[-1])

        yield connect


@pytest.fixture
async def proxy(cassandra_server):
    async with CassandraProxy(cassandra_server.port) as relay:
        relay.url = cassandra_server.url.replace(str(cassandra_server.port), str(relay.port))
        yield relay


@asynccontextmanager
async def open_session(url):
    session = CassandraSession(CassandraAddress.parse(url), None, None, timeout=DEADLINE)
    try:
        yield session
    finally:
        await session.close()


async def is_available(notes):
    try:
        await notes.get("a", 1)
    except Unavailable:
        return False
    return True


async def assert_all_fail_promptly(*calls):
    started = time.monotonic()
    failures = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(failure, Unavailable) for failure in failures), failures
    assert time.monotonic() - started < MAX_FAILURE_SECONDS


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:hunter2@localhost",
        "me:hunter2@localhost",
        "cassandra://",
        "cassandra://me:hunter2",
        "cassandra://me:hunter2@",
        "cassandra://hunter2@localhost",
        "cassandra://me:hunter2@localhost:99999",
        "cassandra://me:hunter2@localhost,",
        "cassandra://me:hunter2@localhost/keyspace",
        "cassandra://me:hunter2@[::1",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(Misconfigured, match="must look like") as refusal:
        CassandraStore(url, timeout=DEADLINE)
    assert "hunter2" not in str(refusal.value)
    assert refusal.value.__context__ is None


async def test_a_list_of_12000_rows_comes_back_whole(connect, cassandra_server, prefix):
    notes = connect()
    await notes.insert(Note(owner="other"))
    insert = f"INSERT INTO {prefix}tests.note (owner, number, revision) VALUES ('a', {{}}, 'r');"
    batches = ("".join(map(insert.format, range(start, start + 1000))) for start in range(0, 12_000, 1000))
    cassandra_server.execute(*(f"BEGIN UNLOGGED BATCH {batch} APPLY BATCH" for batch in batches))
    assert [note.number for note in await notes.list("a")] == list(range(12_000))
    assert len({(note.owner, note.number) async for note in notes.scan()}) == 12_001


async def test_a_burst_of_large_rows_is_stored(connect):
    notes = connect()
    assert all(await asyncio.gather(*(notes.insert(Note(owner=str(n), text="x" * 2**20)) for n in range(16))))


async def test_a_key_that_cassandra_cannot_hold_is_absent_and_refused(connect):
    notes = connect()
    for owner in ["", "x" * 70_000]:
        assert await notes.get(owner, 1) is None
        with pytest.raises(Invalid):
            await notes.insert(Note(owner=owner))


async def test_processes_migrate_and_write_at_the_same_time(connect):
    def append(note):
        return note.changed(text=note.text + "x") if note else Newer.Note(owner="a", text="x")

    replicas = [connect(schema=NEW) for _ in range(4)]
    await asyncio.gather(*(notes.update(("a", 1), append) for notes in replicas for _ in range(3)))
    assert (await replicas[0].get("a", 1)).text == "x" * 12


async def test_a_query_of_a_table_that_is_being_created_is_rejected_and_not_an_outage(cassandra_server, prefix):
    async def query_until_it_works(table):
        while True:
            with suppress(StatementRejected):
                return await session.run(f"SELECT id FROM {table} WHERE token(id) = 0")

    async with open_session(cassandra_server.url) as session:
        replication = "{'class': 'SimpleStrategy', 'replication_factor': 1}"
        await session.run(f"CREATE KEYSPACE {prefix}race WITH replication = {replication}", changes_schema=True)
        for table in (f"{prefix}race.t{number}" for number in range(20)):
            creation = session.run(f"CREATE TABLE {table} (id int PRIMARY KEY)", changes_schema=True)
            await asyncio.gather(creation, *(query_until_it_works(table) for _ in range(4)))
        assert len((await session.read(f"DESCRIBE KEYSPACE {prefix}race", ())).rows) == 21


async def test_the_keyspace_gets_the_replication_setting(connect, cassandra_server, prefix):
    replication = {"class": "NetworkTopologyStrategy", "datacenter1": 1}
    assert await connect(replication=replication, datacenter="datacenter1").insert(Note(owner="a"))
    (row,) = cassandra_server.execute(f"SELECT * FROM system_schema.keyspaces WHERE keyspace_name = '{prefix}tests'")
    assert row["replication"]["datacenter1"] == "1"
    with pytest.raises(Unavailable, match="datacenter"):
        await connect(datacenter="elsewhere").get("a", 1)


async def test_old_code_sets_and_clears_the_expiry_of_unknown_columns(connect, cassandra_server, prefix):
    old, new = connect(), connect(schema=NEW)
    await old.get("a", 1)
    await new.insert(Newer.Note(owner="kept", stars=5, keep_until=utc_now() + timedelta(days=1)))
    await new.insert(Newer.Note(owner="doomed", stars=5))
    await old.update(("kept", 1), lambda note: note.changed(keep_until=None))
    await old.update(("doomed", 1), lambda note: note.changed(keep_until=utc_now() + timedelta(seconds=1)))

    cells = f"SELECT owner, stars, TTL(stars) AS ttl FROM {prefix}tests.note"
    await eventually(lambda: cassandra_server.execute(cells) == [{"owner": "kept", "stars": 5, "ttl": None}])


async def test_insert_over_a_just_expired_row_inherits_no_columns(connect):
    old, new = connect(), connect(schema=NEW)
    await old.get("a", 1)
    expired = await new.insert(Newer.Note(owner="a", text="old", stars=5, keep_until=utc_now()))
    assert not await new.delete(expired)
    assert await old.insert(Note(owner="a"))
    note = await new.get("a", 1)
    assert (note.text, note.stars, note.keep_until) == (None, None, None)


@pytest.mark.parametrize("year", [2037, 2040, 2200])
async def test_a_distant_expiry_is_kept(connect, year):
    notes = connect()
    note = await notes.insert(Note(owner="a", text="", keep_until=datetime(year, 1, 1, tzinfo=UTC)))
    assert await notes.get("a", 1) == note
    assert await notes.delete(note)


async def test_a_read_that_cassandra_times_out_is_repeated(proxy, connect):
    notes = connect(proxy.url)
    note = await notes.insert(Note(owner="slow to read"))
    proxy.time_out_read(b"slow to read")
    assert await notes.get("slow to read", 1) == note
    assert proxy.faults == 1


@pytest.fixture
def long_retries(monkeypatch):
    """Give the retry of a timed-out write enough time on a busy machine."""
    monkeypatch.setattr(cassandra, "_WRITE_RETRY_SECONDS", 10 * cassandra._WRITE_RETRY_SECONDS)


@pytest.mark.usefixtures("long_retries")
@pytest.mark.parametrize("lose", [CassandraProxy.lose_request, CassandraProxy.lose_response])
async def test_a_write_that_timed_out_is_resolved(proxy, connect, lose):
    notes = connect(proxy.url, timeout=SERVICE_TIMEOUT)
    note = await connect().insert(Note(owner="a"))
    lose(proxy, b"in doubt")
    stored = await notes.replace(note.changed(text="in doubt"))
    assert proxy.faults == 1
    assert stored
    assert await notes.get("a", 1) == stored


@pytest.mark.usefixtures("long_retries")
@pytest.mark.parametrize(
    ("rivals_before", "rivals_after", "outcome"), [(0, 1, "made"), (1, 0, "lost"), (0, 2, "has changed since")]
)
async def test_timed_out_write_is_never_misreported_under_contention(
    proxy, connect, rivals_before, rivals_after, outcome
):
    notes, other_writer = connect(proxy.url, timeout=SERVICE_TIMEOUT), connect()
    note = await other_writer.insert(Note(owner="a", text=""))

    async def overwrite(times):
        for _ in range(times):
            await other_writer.update(("a", 1), lambda note: note.changed(text=note.text + "!"))

    await overwrite(rivals_before)
    proxy.lose_response(b"in doubt", then=lambda: overwrite(rivals_after))
    try:
        reported = "made" if await notes.replace(note.changed(text="in doubt")) else "lost"
    except Unavailable as error:
        reported = str(error)
    assert proxy.faults == 1
    assert outcome in reported


async def test_a_role_with_only_its_own_keyspace_logs_in_by_password(connect, cassandra_server, prefix):
    cassandra_server.execute(
        f"CREATE ROLE {prefix} WITH LOGIN = true AND PASSWORD = 'p@ss:w/rd,%'",
        f"CREATE KEYSPACE {prefix}tests WITH replication = {{'class': 'SimpleStrategy', 'replication_factor': 1}}",
        f"GRANT ALL ON KEYSPACE {prefix}tests TO {prefix}",
    )
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{cassandra_server.port}"
    notes = connect(f"cassandra://{prefix}:p%40ss%3Aw%2Frd%2C%25@{hosts}")
    assert await notes.insert(Note(owner="a", keep_until=utc_now() + timedelta(days=1)))
    assert await notes.update(("a", 1), lambda note: note.changed(keep_until=None))


async def test_a_migration_waits_until_a_new_permission_takes_effect(connect, cassandra_server, prefix):
    """A process is denied in this way if it uses a table just as another process with the same role creates it."""
    await connect().get("a", 1)
    cassandra_server.execute(f"CREATE ROLE {prefix} WITH LOGIN = true AND PASSWORD = 'secret'")
    url = f"cassandra://{prefix}:secret@127.0.0.1:{cassandra_server.port}"
    async with open_session(url) as session:
        with pytest.raises(Unavailable, match="no SELECT permission"):  # Cassandra caches this denial.
            await session.run(f"SELECT * FROM {prefix}tests.schema_version")
    cassandra_server.execute(f"GRANT ALL ON KEYSPACE {prefix}tests TO {prefix}")
    assert await connect(url).insert(Note(owner="a"))


async def test_a_wrong_password_is_named_but_not_shown(connect, cassandra_server, caplog):
    with pytest.raises(Unavailable, match="password are incorrect") as failure:
        await connect(f"cassandra://cassandra:hunter2@127.0.0.1:{cassandra_server.port}").get("a", 1)
    assert "hunter2" not in str(failure.value) + caplog.text


async def test_tls_verifies_the_authority_and_the_name(connect, cassandra_server, tmp_path):
    by_name, trusted = cassandra_server.url.replace("127.0.0.1", "localhost"), cassandra_server.certificates
    notes = connect(by_name, tls=trusted.client_context())
    note = await notes.insert(Note(owner="a", text="x" * 200_000))
    assert await notes.get("a", 1) == note
    with pytest.raises(Unavailable, match="certificate verify failed"):
        await connect(by_name, tls=make_certificates(tmp_path).client_context()).get("a", 1)
    with pytest.raises(Unavailable, match="mismatch"):
        await connect(tls=trusted.client_context()).get("a", 1)


async def test_frozen_server_fails_waiting_calls_promptly_and_the_store_recovers(connect, cassandra_server):
    notes, late = connect(timeout=SERVICE_TIMEOUT), connect(timeout=SERVICE_TIMEOUT)
    await notes.insert(Note(owner="a"))
    cassandra_server.pause()
    try:
        writes = (notes.insert(Note(owner="a", number=n)) for n in range(20))
        await assert_all_fail_promptly(late.get("a", 1), *writes, *(notes.get("a", 1) for _ in range(3000)))
    finally:
        cassandra_server.resume()
    await eventually(lambda: is_available(notes))
    await eventually(lambda: is_available(late))


async def test_a_long_timeout_outlasts_a_frozen_server(connect, cassandra_server):
    notes, late = connect(), connect()
    note = await notes.insert(Note(owner="a"))
    await notes.get("a", 1)
    cassandra_server.pause()
    try:
        # The list needs a statement to be prepared, and `late` needs a connection.
        calls = asyncio.gather(notes.get("a", 1), notes.insert(Note(owner="b")), notes.list("a"), late.get("a", 1))
        finished, _ = await asyncio.wait([calls], timeout=16)  # Longer than each of the driver's own limits.
    finally:
        cassandra_server.resume()
    read, inserted, listed, read_late = await calls
    assert not finished
    assert (read, inserted.owner, listed, read_late) == (note, "b", [note], note)


@pytest.mark.restarts_cassandra
async def test_write_survives_a_crash_and_the_store_recovers(connect, cassandra_server):
    notes, late = connect(timeout=SERVICE_TIMEOUT), connect(timeout=SERVICE_TIMEOUT)
    await notes.get("a", 1)  # The first use creates the table.
    cassandra_server.save_schema()
    note = await notes.insert(Note(owner="a"))
    cassandra_server.stop()
    try:
        await assert_all_fail_promptly(notes.get("a", 1), notes.insert(Note(owner="b")), late.get("a", 1))
    finally:
        await asyncio.to_thread(cassandra_server.start)
    await eventually(lambda: is_available(notes))
    await eventually(lambda: is_available(late))
    assert await late.get("a", 1) == note
    assert await notes.replace(note)
