"""Tests of `fnplane up` on a data directory in which a file is missing or empty."""

import secrets
import shutil
from contextlib import asynccontextmanager

import pytest

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.clock import utc_now
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.vault.keyfile import FileVault
from fnplane_ess.envelope import EnvelopeCipher
from fnplane_launcher import catalog
from fnplane_launcher.control_plane.integrity import require_intact
from tests.support.backups import query_store
from tests.support.commands import Up, error_line, fnplane
from tests.support.plane import ok
from tests.support.waiting import until


@asynccontextmanager
async def store_in(directory):
    store = SqliteStore(directory / "store.db")
    try:
        yield store
    finally:
        await store.close()


async def check(directory):
    async with store_in(directory) as store:
        await require_intact(directory, store, FileVault(directory / "keys.json"))


@pytest.fixture
def first_release_data(tmp_path, pytestconfig):
    shutil.unpack_archive(pytestconfig.rootpath / "tests/releases/0.1.0/data.tar.xz", tmp_path / "data", filter="tar")
    return tmp_path / "data"


@pytest.mark.slow
def test_up_refuses_a_directory_without_its_store_and_leaves_its_instances_running(tmp_path):
    with Up(tmp_path, "--keep-instances") as up:
        function = up.plane.probe().deploy()
        pids = function.pids()
        up.stop()
        store = up.data_dir / "store.db"
        store.rename(tmp_path / "aside")
        assert f"{store} is missing" in error_line(fnplane("up", "--data-dir", up.data_dir, "--port", 0))
        assert not store.exists()
        (tmp_path / "aside").rename(store)
        up.start()
        until(lambda: function.instances("RUNNING"))
        ok(function.call())
        assert function.pids() == pids


@pytest.mark.parametrize("name", ["store.db", "keys.json"])
async def test_missing_or_empty_file_in_a_first_release_directory_is_reported(first_release_data, name):
    await check(first_release_data)
    (first_release_data / name).unlink()
    with pytest.raises(Misconfigured, match=f"{name} is missing"):
        await check(first_release_data)
    (first_release_data / name).write_text("")
    with pytest.raises((Misconfigured, Unavailable), match=f"{name} is (empty|damaged)"):
        await check(first_release_data)


async def test_recreated_empty_store_is_refused(first_release_data):
    (first_release_data / "store.db").unlink()
    (first_release_data / "url").unlink()
    async with store_in(first_release_data) as store:
        await Keyspace(store, catalog.schema_of("ess")).migrate()
    with pytest.raises(Misconfigured, match=r"store\.db is empty"):
        await check(first_release_data)


async def test_directory_is_accepted_after_a_first_start_was_killed_at_any_step(tmp_path):
    for name in ("code", "instances", "models"):  # The CLI or an agent may have created these already.
        (tmp_path / name).mkdir()
    for name in ("lock", "bootstrap-secret", "session-secret", "store.db"):
        await check(tmp_path)
        (tmp_path / name).touch()
    await check(tmp_path)
    async with store_in(tmp_path) as store:
        await (keyspace := Keyspace(store, catalog.schema_of("ess"))).migrate()
        await check(tmp_path)
        await EnvelopeCipher(keyspace, FileVault(tmp_path / "keys.json"), utc_now).check()
    await check(tmp_path)
    query_store(tmp_path, "DELETE FROM ess_data_key")  # The master key is created before any data key.
    await check(tmp_path)


@pytest.mark.real
def test_a_used_directory_can_move_to_cassandra(first_release_data, cassandra_server, tmp_path):
    (first_release_data / "store.db").unlink()
    with Up(tmp_path, "--store", cassandra_server.url, store_keyspace_prefix=f"t{secrets.token_hex(4)}_") as up:
        assert ok(up.plane.http.get("/v2/nvcf/functions")) == {"functions": []}
