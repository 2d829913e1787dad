"""Tests of `fnplane up` on a data directory in which a file is missing or empty."""

import secrets
import shutil
from contextlib import asynccontextmanager

import pytest

from fnplane import catalog
from fnplane.intact import require_intact
from fnplane_core.clock import utc_now
from fnplane_core.errors import Misconfigured, Unavailable
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import KeyFile
from fnplane_ess.envelope import Envelope
from tests.e2e.commands import Up, complaint, fnplane
from tests.e2e.plane import ok
from tests.e2e.test_backup import query
from tests.releases.record import RELEASES
from tests.waiting import until


@asynccontextmanager
async def store_in(directory):
    store = SqliteStore(directory / "store.db")
    try:
        yield store
    finally:
        await store.close()


async def check(directory):
    async with store_in(directory) as store:
        await require_intact(directory, store, KeyFile(directory / "keys.json"))


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(RELEASES / "0.1.0/data.tar.xz", tmp_path / "data", filter="tar")
    return tmp_path / "data"


@pytest.mark.slow
def test_up_refuses_a_directory_without_its_store_and_leaves_its_instances_running(tmp_path):
    with Up(tmp_path, "--keep-instances") as up:
        function = up.plane.probe().deploy()
        pids = function.pids()
        up.stop()
        store = up.data_dir / "store.db"
        store.rename(tmp_path / "aside")
        assert f"{store} is missing" in complaint(fnplane("up", "--data-dir", up.data_dir, "--port", 0))
        assert not store.exists()
        (tmp_path / "aside").rename(store)
        up.start()
        until(lambda: function.instances("RUNNING"))
        ok(function.call())
        assert function.pids() == pids


@pytest.mark.parametrize("name", ["store.db", "keys.json"])
async def test_a_missing_or_emptied_file_of_the_first_release_is_named(released, name):
    await check(released)
    (released / name).unlink()
    with pytest.raises(Misconfigured, match=f"{name} is missing"):
        await check(released)
    (released / name).write_text("")
    with pytest.raises((Misconfigured, Unavailable), match=f"{name} is (empty|damaged)"):
        await check(released)


async def test_a_store_that_was_made_anew_is_still_refused(released):
    (released / "store.db").unlink()
    (released / "url").unlink()
    async with store_in(released) as store:
        await Keyspace(store, catalog.schema_of("ess")).migrate()
    with pytest.raises(Misconfigured, match=r"store\.db is empty"):
        await check(released)


async def test_a_first_start_may_have_been_killed_at_any_step(tmp_path):
    for name in ("code", "instances", "models"):  # The CLI or an agent may have created these already.
        (tmp_path / name).mkdir()
    for name in ("lock", "bootstrap-secret", "session-secret", "store.db"):
        await check(tmp_path)
        (tmp_path / name).touch()
    await check(tmp_path)
    async with store_in(tmp_path) as store:
        await (keyspace := Keyspace(store, catalog.schema_of("ess"))).migrate()
        await check(tmp_path)
        await Envelope(keyspace, KeyFile(tmp_path / "keys.json"), utc_now).check()
    await check(tmp_path)
    query(tmp_path, "DELETE FROM ess_data_key")  # The master key is created before any data key.
    await check(tmp_path)


@pytest.mark.real
def test_a_used_directory_can_move_to_cassandra(released, cassandra_server, tmp_path):
    (released / "store.db").unlink()
    with Up(tmp_path, "--store", cassandra_server.url, store_keyspace_prefix=f"t{secrets.token_hex(4)}_") as up:
        assert ok(up.plane.http.get("/v2/nvcf/functions")) == {"functions": []}
