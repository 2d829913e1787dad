"""Tests of `fnplane backup` and `fnplane restore`, on the embedded backends and on Cassandra and Vault."""

import asyncio
import json
import os
import pty
import secrets
import shutil
import sqlite3
import subprocess
import zlib
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fnplane import catalog
from fnplane.backup import sealed
from fnplane.backup.content import manifest_of
from fnplane_api.store import Version
from fnplane_core.store import Keyspace, Migration, Schema
from fnplane_core.store.record import Codec
from fnplane_core.store.sqlite import SqliteStore
from tests.e2e.commands import FNPLANE, Up, complaint, environment, fnplane
from tests.e2e.plane import CONTAINER, Function, bearer, ok
from tests.e2e.played import ACCOUNT, PlayedCluster
from tests.e2e.registries import add, login
from tests.waiting import DEADLINE, until

pytestmark = pytest.mark.slow

PASSPHRASE = "correct horse battery"
SECRET = "the-model-registry-password"
PULL_LOGIN = login(f"puller:{SECRET}")
MANY = 12_000
FIRST_FORMAT = Path(__file__).parents[2] / "releases" / "format-1.backup"
"""A backup written by the first release, with one function and its secret. Never regenerate this file."""


def backup(file, *options, **settings):
    return fnplane("backup", file, *options, **{"passphrase": PASSPHRASE} | settings)


def restore(file, *options, **settings):
    return fnplane("restore", file, *options, **{"passphrase": PASSPHRASE} | settings)


def succeeded(result):
    """Assert that a command exited with code 0 and nothing on stderr, and return its stdout."""
    assert (result.returncode, result.stderr) == (0, ""), result
    return result.stdout


def query(data_dir, statement):
    """Run an SQL statement on a data directory's SQLite store, commit, and return the rows."""
    with closing(sqlite3.connect(data_dir / "store.db", timeout=DEADLINE)) as database, database:
        return database.execute(statement).fetchall()


def contents(data_dir):
    """Return the rows of every service table and the values in the vault file of a data directory."""
    names = query(data_dir, "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '%schema_version'")
    tables = {name: set(query(data_dir, f"SELECT * FROM {name}")) for (name,) in names}
    return tables, {name: entry["value"] for name, entry in json.loads((data_dir / "keys.json").read_text()).items()}


def frames_of(file):
    """Decrypt a backup file, and return its frames. The first frame is the manifest."""
    with sealed.reading(file, lambda: PASSPHRASE) as frames:
        return list(frames)


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """The data of a control plane that was killed while a function was running, and a backup taken afterwards."""
    directory = tmp_path_factory.mktemp("origin")
    with Up(directory) as up:
        key = up.plane.key("invoke_function")["value"]
        function = up.plane.probe(secrets=[{"name": "PASSWORD", "value": SECRET}]).deploy()
        (instance,) = function.instances()
        add(up.plane, "registry.example", value=f"puller:{SECRET}")
        (local,) = ok(up.plane.http.get(f"/v1/accounts/{ACCOUNT}/clusters"))
        reservation = {"gpuType": "CPU", "reservedGpuCount": 2}
        ok(up.plane.http.post(f"/v1/accounts/{ACCOUNT}/clusters/{local['clusterId']}/reservations", json=reservation))
    file = directory / "plane.backup"
    succeeded(backup(file, "--data-dir", up.data_dir))
    private = [SECRET, PULL_LOGIN, key, (up.data_dir / "bootstrap-secret").read_text().strip()]
    for keyring in contents(up.data_dir)[1].values():
        private += [each["jwk"].get("d") or each["jwk"]["k"] for each in json.loads(keyring)]
    return SimpleNamespace(
        data_dir=up.data_dir,
        file=file,
        key=key,
        token=up.plane.token,
        function=function,
        instance=instance,
        private=private,
    )


@pytest.fixture
def copy(origin, tmp_path):
    """A copy of the `origin` fixture's data directory, which the test may damage."""
    (directory := tmp_path / "copy").mkdir()
    for path in [*origin.data_dir.glob("store.db*"), origin.data_dir / "keys.json"]:
        shutil.copy(path, directory)
    return directory


@pytest.fixture
def remote(cassandra_server, vault_server):
    """The settings for an empty Cassandra keyspace prefix and Vault prefix of the test's own."""
    prefix = f"t{secrets.token_hex(4)}_"
    return {
        "store": cassandra_server.url,
        "store_keyspace_prefix": prefix,
        "vault": vault_server.url,
        "vault_prefix": prefix,
        "VAULT_TOKEN": vault_server.token,
    }


@pytest.fixture(params=["embedded", pytest.param("remote_backends", marks=pytest.mark.real)])
def target(request):
    """The backend settings to restore into. The test runs twice: embedded, and on Cassandra and Vault."""
    return request.getfixturevalue("remote_backends") if request.param == "remote_backends" else {}


def assert_all_works(up, origin):
    function = Function(up.plane, origin.function.registered, origin.function.directory)
    try:
        until(lambda: [it for it in function.instances("RUNNING") if it["instanceId"] != origin.instance["instanceId"]])
        assert ok(function.call(headers=bearer(origin.key)))["secrets"] == {"PASSWORD": SECRET}
        ok(up.plane.anonymous.get(function.path, headers=bearer(origin.token)))
        assert len(function.instances()) == 1
        (reservation,) = ok(up.plane.http.get(f"/v1/accounts/{ACCOUNT}/reservations"))["reservations"]
        assert reservation["availableGpuCount"] == 1
        cluster = PlayedCluster(up.plane)
        _, assignment = cluster.run()
        pulls = ok(cluster.read(assignment, "pull", assignment["launch"]["pullSecretsPath"]))
        assert list(pulls["data"]["data"].values()) == [PULL_LOGIN]
    finally:
        up.stop()


def assert_nothing_private(origin, dump):
    assert origin.function.id.replace("-", "") in dump.replace("-", "")
    assert [text for text in origin.private if text in dump or text.encode().hex() in dump.lower()] == []


def test_a_restored_plane_replaces_its_instance_and_serves_the_old_key_and_secret(origin, tmp_path):
    assert "Restored" in succeeded(restore(origin.file, "--data-dir", tmp_path / "data"))
    assert contents(tmp_path / "data") == contents(origin.data_dir)
    with Up(tmp_path) as up:
        assert_all_works(up, origin)


@pytest.mark.real
def test_a_plane_moves_to_cassandra_and_vault_and_back(origin, remote, cassandra_server, tmp_path):
    assert "store is empty" in complaint(backup(tmp_path / "none.backup", **remote))
    for _ in range(2):
        succeeded(restore(origin.file, **remote))
    succeeded(backup(tmp_path / "same.backup", **remote))
    succeeded(restore(tmp_path / "same.backup", "--data-dir", tmp_path / "same"))
    # Restoring a backup that is not a snapshot adds write intents, which publish the registry credentials again.
    query(tmp_path / "same", "DELETE FROM api_registry_in_doubt")
    assert contents(tmp_path / "same") == contents(origin.data_dir)

    with Up(tmp_path, **remote) as up:
        assert "in use" in complaint(restore(origin.file, "--data-dir", up.data_dir, **remote))
        assert_all_works(up, origin)
    assert "other data" in complaint(restore(origin.file, **remote))
    tables = [
        f"{table['keyspace_name']}.{table['table_name']}"
        for table in cassandra_server.execute("SELECT keyspace_name, table_name FROM system_schema.tables")
        if table["keyspace_name"].startswith(remote["store_keyspace_prefix"])
    ]
    assert_nothing_private(origin, repr([cassandra_server.execute(f"SELECT * FROM {table}") for table in tables]))

    (home := tmp_path / "home").mkdir()
    succeeded(backup(tmp_path / "back.backup", **remote))
    succeeded(restore(tmp_path / "back.backup", "--data-dir", home / "data"))
    with Up(home) as up:
        assert_all_works(up, origin)


def test_neither_the_store_nor_its_backup_holds_a_secret_or_a_key_in_clear(origin):
    assert_nothing_private(origin, repr(contents(origin.data_dir)[0]))
    assert_nothing_private(origin, b"".join(frames_of(origin.file)[1:]).decode())
    assert origin.file.stat().st_mode & 0o777 == 0o600
    raw = origin.file.read_bytes()
    readable = [raw]
    for start in range(len(raw)):
        with suppress(zlib.error):
            readable.append(zlib.decompressobj(-zlib.MAX_WBITS).decompress(raw[start:]))
    for text in [*origin.private, origin.function.id]:
        assert not any(text.encode() in part for part in readable)


async def add_versions(data_dir, count):
    store, codec = SqliteStore(data_dir / "store.db"), Codec("api", Version)
    (first,) = [it async for it in Keyspace(store, catalog.schema_of("api")).table(Version).scan()]
    plain = first.changed(deployment=None, status="INACTIVE", secret_names=[])
    added = [plain.changed(function_id=uuid4(), id=uuid4(), revision=secrets.token_hex(12)) for _ in range(count)]
    await store.load(codec.layout, [codec.encode(version) for version in added])
    await store.close()
    return sorted(str(version.id) for version in [first, *added])


def test_a_long_list_comes_back_whole(copy, target, tmp_path):
    ids = asyncio.run(add_versions(copy, MANY - 1))
    succeeded(backup(tmp_path / "long.backup", "--data-dir", copy))
    succeeded(restore(tmp_path / "long.backup", "--data-dir", tmp_path / "data", **target))
    with Up(tmp_path, **target) as up:
        listed = ok(up.plane.http.get("/v2/nvcf/functions"))["functions"]
        up.stop()
    assert sorted(function["versionId"] for function in listed) == ids


def test_a_backup_in_the_first_format_still_restores(tmp_path):
    succeeded(restore(FIRST_FORMAT, "--data-dir", tmp_path / "data"))
    with Up(tmp_path) as up:
        (function,) = ok(up.plane.http.get("/v2/nvcf/functions"))["functions"]
        assert function["containerImage"] == CONTAINER["containerImage"]
        assert "in use by another fnplane" in complaint(restore(FIRST_FORMAT, "--data-dir", up.data_dir))


async def test_an_older_store_is_copied_as_it_is_and_migrated_after_its_restore(copy, tmp_path):
    query(copy, "ALTER TABLE api_version DROP COLUMN secrets_revision")
    query(copy, "DROP TABLE api_secrets_in_doubt")
    query(copy, "UPDATE api_schema_version SET version = 0")
    before = contents(copy)
    succeeded(backup(tmp_path / "old.backup", "--data-dir", copy))
    assert contents(copy) == before
    (data_dir := tmp_path / "data").mkdir()
    succeeded(fnplane("migrate", "--data-dir", data_dir))
    succeeded(restore(tmp_path / "old.backup", "--data-dir", data_dir))
    backfilled = []

    async def backfill(keyspace):
        backfilled.extend([version async for version in keyspace.table(Version).scan()])

    store = SqliteStore(data_dir / "store.db")
    await Keyspace(store, Schema("api", (Migration(1, adds=(Version,), backfill=backfill),))).migrate()
    await store.close()
    assert len(backfilled) == 1


def test_an_interrupted_restore_keeps_services_out_until_it_is_run_again(origin, tmp_path):
    succeeded(fnplane("migrate", "--data-dir", tmp_path))
    query(tmp_path, "CREATE TRIGGER fault BEFORE INSERT ON api_version BEGIN SELECT RAISE(ABORT, 'disk full'); END")
    assert "disk full" in complaint(restore(origin.file, "--data-dir", tmp_path))
    assert query(tmp_path, "SELECT * FROM apikeys_api_key")
    query(tmp_path, "DROP TRIGGER fault")
    assert "partly restored" in complaint(fnplane("up", "--data-dir", tmp_path, "--port", 0))
    assert "partly restored" in complaint(backup(tmp_path / "new.backup", "--data-dir", tmp_path))
    succeeded(restore(origin.file, "--data-dir", tmp_path))
    assert contents(tmp_path) == contents(origin.data_dir)
    succeeded(fnplane("migrate", "--data-dir", tmp_path))


def without_last_frame(raw):
    return raw[: -(4 + len(zlib.compress(b"")) + 16)]


@pytest.mark.parametrize(
    ("corrupt", "fragment"),
    [
        pytest.param(lambda raw: raw[: len(raw) // 2], "damaged", id="halved"),
        pytest.param(without_last_frame, "damaged", id="cut between frames"),
        pytest.param(lambda raw: raw[:-60] + bytes([raw[-60] ^ 1]) + raw[-59:], "damaged", id="one bit"),
        pytest.param(lambda raw: raw + b"\n", "damaged", id="longer"),
        pytest.param(lambda raw: b"", "not a backup", id="empty"),
        pytest.param(lambda raw: raw.replace(b"backup 2", b"backup 3", 1), "newer fnplane", id="newer format"),
    ],
)
def test_a_file_that_is_not_right_changes_nothing(origin, tmp_path, corrupt, fragment):
    (file := tmp_path / "spoilt.backup").write_bytes(corrupt(origin.file.read_bytes()))
    assert fragment in complaint(restore(file, "--data-dir", tmp_path / "data"))
    assert not (tmp_path / "data").exists()


def test_a_wrong_passphrase_a_missing_file_or_a_newer_schema_changes_nothing(origin, tmp_path):
    manifest, *pages = frames_of(origin.file)
    newer = json.loads(manifest)
    newer["schemas"]["api"]["version"] = 99
    with sealed.writing(tmp_path / "newer.backup", PASSPHRASE) as write:
        for frame in [json.dumps(newer).encode(), *pages]:
            write(frame)
    options = ("--data-dir", tmp_path / "data")
    assert "newer fnplane" in complaint(restore(tmp_path / "newer.backup", *options))
    assert "passphrase does not open" in complaint(restore(origin.file, *options, passphrase="incorrect horse"))
    assert "No such file" in complaint(restore(tmp_path / "missing.backup", *options))
    assert not (tmp_path / "data").exists()


def test_a_target_with_other_data_or_other_keys_is_left_alone(origin, copy):
    query(copy, "UPDATE api_version SET revision = 'changed since'")
    before = contents(copy)
    assert "other data, in api.version" in complaint(restore(origin.file, "--data-dir", copy))
    assert contents(copy) == before
    for path in copy.glob("store.db*"):
        path.unlink()
    assert "other keys" in complaint(restore(FIRST_FORMAT, "--data-dir", copy))
    assert not (copy / "store.db").exists()
    assert (copy / "keys.json").read_text() == (origin.data_dir / "keys.json").read_text()


def test_there_is_no_backup_of_nothing(tmp_path):
    file, data_dir = tmp_path / "new.backup", tmp_path / "data"
    assert "no data directory" in complaint(backup(file, "--data-dir", data_dir))
    data_dir.mkdir()
    assert "store is empty" in complaint(backup(file, "--data-dir", data_dir))
    assert not (data_dir / "store.db").exists()
    assert list(tmp_path.iterdir()) == [data_dir]


def test_a_backup_overwrites_nothing_and_needs_a_place(copy, tmp_path):
    (file := tmp_path / "precious").write_text("mine")
    assert "already exists" in complaint(backup(file, "--data-dir", copy))
    assert file.read_text() == "mine"
    assert "cannot be written" in complaint(backup(tmp_path / "nowhere" / "new.backup", "--data-dir", copy))


def test_a_foreign_vault_or_a_newer_store_is_not_backed_up(copy, tmp_path):
    file, foreign = tmp_path / "new.backup", tmp_path / "foreign.json"
    keys = manifest_of(frames_of(FIRST_FORMAT)).vault
    foreign.write_text(json.dumps({name: {"value": value, "version": 1} for name, value in keys.items()}))
    assert "master key" in complaint(backup(file, "--data-dir", copy, "--vault", f"file://{foreign}"))
    query(copy, "ALTER TABLE api_version ADD COLUMN novelty TEXT")
    assert "newer fnplane" in complaint(backup(file, "--data-dir", copy))
    query(copy, "ALTER TABLE api_version DROP COLUMN novelty")
    query(copy, "UPDATE api_schema_version SET version = 99")
    assert "newer fnplane" in complaint(backup(file, "--data-dir", copy))
    assert not file.exists()


def test_the_passphrase_is_a_setting_or_is_typed_twice_on_a_terminal(copy, tmp_path):
    file = tmp_path / "new.backup"
    assert "at least 8" in complaint(backup(file, "--data-dir", copy, passphrase="short"))
    command = [*FNPLANE, "backup", file, "--data-dir", copy]
    options = {"env": environment(), "text": True, "start_new_session": True}
    unattended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **options)
    assert "FNPLANE_PASSPHRASE" in complaint(unattended)

    keyboard, terminal = pty.openpty()
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, **options) as process:
        os.close(terminal)
        try:
            shown = b""
            for prompt, typed in [(b"Passphrase", PASSPHRASE), (b"Again", PASSPHRASE), (b"Wrote", "")]:
                while prompt not in shown:
                    shown += os.read(keyboard, 1000)
                os.write(keyboard, f"{typed}\n".encode() if typed else b"")
            assert process.wait(DEADLINE) == 0
        finally:
            process.kill()
            os.close(keyboard)
    assert PASSPHRASE.encode() not in shown
    assert frames_of(file)
