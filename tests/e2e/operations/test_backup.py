"""Tests of `fnplane backup` and `fnplane restore`, on the embedded backends and on Cassandra and Vault."""

import asyncio
import json
import os
import pty
import secrets
import shutil
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fnplane.admin.backup import encrypted_file
from fnplane.admin.backup.frames import read_manifest
from fnplane_api.versions.store import FunctionVersion
from fnplane_core.store import Keyspace, Migration, Schema
from fnplane_core.store.record import RecordCodec
from fnplane_core.store.sqlite import SqliteStore
from fnplane_launcher import catalog
from fnplane_launcher.backends import SERVICE_TIMEOUT
from tests.support.backups import PASSPHRASE, backup, frames_of, query_store, restore, succeeded
from tests.support.commands import FNPLANE, Up, environment, error_line, fnplane
from tests.support.fake_agent import ACCOUNT, FakeCluster
from tests.support.plane import CONTAINER, Function, bearer, ok
from tests.support.registries import add_credential, encode_credentials
from tests.support.secret_checks import set_secrets
from tests.support.waiting import DEADLINE, throughout, until

pytestmark = pytest.mark.slow
SECRET = "the-model-registry-password"
PULL_LOGIN = encode_credentials(f"puller:{SECRET}")
VERSION_COUNT = 12_000
FIRST_FORMAT = Path(__file__).parents[2] / "releases" / "format-1.backup"
"""A backup file that the first release wrote, with one function and its secret.

It proves that old backups can still be restored, so never regenerate it.
"""


def contents(data_dir):
    """Return what a control plane's data directory holds: its database rows, and its vault file's values."""
    names = query_store(
        data_dir, "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '%schema_version'"
    )
    tables = {name: set(query_store(data_dir, f"SELECT * FROM {name}")) for (name,) in names}
    return tables, {name: entry["value"] for name, entry in json.loads((data_dir / "keys.json").read_text()).items()}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """The source for restore tests: a control plane's data directory, and a backup of that directory.

    The control plane was killed while a function was running, and the backup was taken afterwards.
    """
    directory = tmp_path_factory.mktemp("origin")
    with Up(directory) as up:
        key = up.plane.key("invoke_function")["value"]
        function = up.plane.probe(secrets=[{"name": "PASSWORD", "value": "replaced"}])
        ok(set_secrets(function, PASSWORD=SECRET), 204)
        (instance,) = function.deploy().instances()
        add_credential(up.plane, "registry.example", value=f"puller:{SECRET}")
        (local,) = ok(up.plane.http.get(f"/v1/accounts/{ACCOUNT}/clusters"))
        reservation = {"gpuType": "CPU", "reservedGpuCount": 2}
        ok(up.plane.http.post(f"/v1/accounts/{ACCOUNT}/clusters/{local['clusterId']}/reservations", json=reservation))
    file = directory / "plane.backup"
    succeeded(backup(file, "--data-dir", up.data_dir))
    sensitive = [SECRET, PULL_LOGIN, key, (up.data_dir / "bootstrap-secret").read_text().strip()]
    for keyring in contents(up.data_dir)[1].values():
        sensitive += [each["jwk"].get("d") or each["jwk"]["k"] for each in json.loads(keyring)]
    return SimpleNamespace(
        data_dir=up.data_dir,
        file=file,
        key=key,
        token=up.plane.token,
        function=function,
        instance=instance,
        private=sensitive,
    )


@pytest.fixture
def data_dir_copy(origin, tmp_path):
    """A data directory with a copy of the store and keys of the control plane that these tests back up.

    A test may damage the copy.
    """
    (directory := tmp_path / "copy").mkdir()
    for path in [*origin.data_dir.glob("store.db*"), origin.data_dir / "keys.json"]:
        shutil.copy(path, directory)
    return directory


def assert_restored_data_works(up, origin):
    function = Function(up.plane, origin.function.registered, origin.function.directory)
    try:
        until(lambda: [it for it in function.instances("RUNNING") if it["instanceId"] != origin.instance["instanceId"]])
        assert ok(function.call(headers=bearer(origin.key)))["secrets"] == {"PASSWORD": SECRET}
        ok(up.plane.anonymous.get(function.path, headers=bearer(origin.token)))
        assert len(function.instances()) == 1
        (reservation,) = ok(up.plane.http.get(f"/v1/accounts/{ACCOUNT}/reservations"))["reservations"]
        assert reservation["availableGpuCount"] == 1
        cluster = FakeCluster(up.plane)
        _, assignment = cluster.run()
        pulls = ok(cluster.read(assignment, "pull", assignment["launch"]["pullSecretsPath"]))
        assert list(pulls["data"]["data"].values()) == [PULL_LOGIN]
        stale = up.plane.probe(version_of=function, secrets=[{"name": "PASSWORD", "value": "replaced"}])
        assert ok(stale.deploy().pexec())["secrets"] == {"PASSWORD": SECRET}
        ok(up.plane.http.delete(stale.path), 204)
        until(lambda: not stale.pids())
    finally:
        up.stop()


def assert_no_secrets_in(origin, dump):
    assert origin.function.id.replace("-", "") in dump.replace("-", "")
    assert [text for text in origin.private if text in dump or text.encode().hex() in dump.lower()] == []


def test_restored_control_plane_replaces_its_instance_and_accepts_the_old_key_and_secret(origin, tmp_path):
    assert "Restored" in succeeded(restore(origin.file, "--data-dir", tmp_path / "data"))
    assert contents(tmp_path / "data") == contents(origin.data_dir)
    with Up(tmp_path) as up:
        assert_restored_data_works(up, origin)


@pytest.mark.real
def test_data_moves_to_cassandra_and_vault_and_back(origin, remote_backends, cassandra_server, tmp_path):
    assert "store is empty" in error_line(backup(tmp_path / "none.backup", **remote_backends))
    for _ in range(2):
        succeeded(restore(origin.file, **remote_backends))
    succeeded(backup(tmp_path / "same.backup", **remote_backends))
    succeeded(restore(tmp_path / "same.backup", "--data-dir", tmp_path / "same"))
    # Restoring a backup that is not a snapshot adds write intents, which have `api` check the secrets again.
    for table in ("api_registry_in_doubt", "api_secrets_in_doubt"):
        query_store(tmp_path / "same", f"DELETE FROM {table}")
    assert contents(tmp_path / "same") == contents(origin.data_dir)

    with Up(tmp_path, **remote_backends) as up:
        assert "in use" in error_line(restore(origin.file, "--data-dir", up.data_dir, **remote_backends))
        assert_restored_data_works(up, origin)
    assert "other data" in error_line(restore(origin.file, **remote_backends))
    tables = [
        f"{table['keyspace_name']}.{table['table_name']}"
        for table in cassandra_server.execute("SELECT keyspace_name, table_name FROM system_schema.tables")
        if table["keyspace_name"].startswith(remote_backends["store_keyspace_prefix"])
    ]
    assert_no_secrets_in(origin, repr([cassandra_server.execute(f"SELECT * FROM {table}") for table in tables]))

    (home := tmp_path / "home").mkdir()
    succeeded(backup(tmp_path / "back.backup", **remote_backends))
    succeeded(restore(tmp_path / "back.backup", "--data-dir", home / "data"))
    with Up(home) as up:
        assert_restored_data_works(up, origin)


@pytest.mark.real
@pytest.mark.parametrize("stalled", ["cassandra_server", "vault_server"])
def test_commands_wait_longer_than_services_for_a_stalled_server(request, remote_backends, tmp_path, stalled):
    server = request.getfixturevalue(stalled)
    other_store = remote_backends | {"store_keyspace_prefix": remote_backends["store_keyspace_prefix"] + "other_"}
    with ThreadPoolExecutor() as threads:
        server.pause()
        try:
            migration = threads.submit(fnplane, "migrate", "ess", **other_store)
            backing_up = threads.submit(backup, tmp_path / "none.backup", **remote_backends)
            throughout(2 * SERVICE_TIMEOUT + 2, lambda: not backing_up.done())
        finally:
            server.resume()
    assert "ess: the store has schema" in succeeded(migration.result())
    assert "store is empty" in error_line(backing_up.result())


def test_neither_the_store_nor_its_backup_holds_a_secret_or_a_key_in_clear(origin):
    assert_no_secrets_in(origin, repr(contents(origin.data_dir)[0]))
    assert_no_secrets_in(origin, b"".join(frames_of(origin.file)[1:]).decode())
    assert origin.file.stat().st_mode & 0o777 == 0o600
    raw = origin.file.read_bytes()
    readable = [raw]
    for start in range(len(raw)):
        with suppress(zlib.error):
            readable.append(zlib.decompressobj(-zlib.MAX_WBITS).decompress(raw[start:]))
    for text in [*origin.private, origin.function.id]:
        assert not any(text.encode() in part for part in readable)


async def add_versions(data_dir, count):
    store, codec = SqliteStore(data_dir / "store.db"), RecordCodec("api", FunctionVersion)
    (first,) = [it async for it in Keyspace(store, catalog.schema_of("api")).table(FunctionVersion).scan()]
    plain = first.changed(deployment=None, status="INACTIVE", secret_names=[])
    added = [plain.changed(function_id=uuid4(), id=uuid4(), revision=secrets.token_hex(12)) for _ in range(count)]
    await store.load(codec.layout, [codec.encode(version) for version in added])
    await store.close()
    return sorted(str(version.id) for version in [first, *added])


def test_large_table_is_restored_completely(data_dir_copy, target_backends, tmp_path):
    ids = asyncio.run(add_versions(data_dir_copy, VERSION_COUNT - 1))
    succeeded(backup(tmp_path / "long.backup", "--data-dir", data_dir_copy))
    succeeded(restore(tmp_path / "long.backup", "--data-dir", tmp_path / "data", **target_backends))
    with Up(tmp_path, **target_backends) as up:
        listed = ok(up.plane.http.get("/v2/nvcf/functions"))["functions"]
        up.stop()
    assert sorted(function["versionId"] for function in listed) == ids


def test_a_backup_in_the_first_format_still_restores(tmp_path):
    succeeded(restore(FIRST_FORMAT, "--data-dir", tmp_path / "data"))
    with Up(tmp_path) as up:
        (function,) = ok(up.plane.http.get("/v2/nvcf/functions"))["functions"]
        assert function["containerImage"] == CONTAINER["containerImage"]
        assert "in use by another fnplane" in error_line(restore(FIRST_FORMAT, "--data-dir", up.data_dir))


async def test_an_older_store_is_copied_as_it_is_and_migrated_after_its_restore(data_dir_copy, tmp_path):
    query_store(data_dir_copy, "ALTER TABLE api_version DROP COLUMN secrets_revision")
    query_store(data_dir_copy, "DROP TABLE api_secrets_in_doubt")
    query_store(data_dir_copy, "UPDATE api_schema_version SET version = 0")
    before = contents(data_dir_copy)
    succeeded(backup(tmp_path / "old.backup", "--data-dir", data_dir_copy))
    assert contents(data_dir_copy) == before
    (data_dir := tmp_path / "data").mkdir()
    succeeded(fnplane("migrate", "--data-dir", data_dir))
    succeeded(restore(tmp_path / "old.backup", "--data-dir", data_dir))
    backfilled = []

    async def backfill(keyspace):
        backfilled.extend([version async for version in keyspace.table(FunctionVersion).scan()])

    store = SqliteStore(data_dir / "store.db")
    await Keyspace(store, Schema("api", (Migration(1, adds=(FunctionVersion,), backfill=backfill),))).migrate()
    await store.close()
    assert len(backfilled) == 1


def test_interrupted_restore_blocks_start_up_until_it_is_run_again(origin, tmp_path):
    succeeded(fnplane("migrate", "--data-dir", tmp_path))
    query_store(
        tmp_path, "CREATE TRIGGER fault BEFORE INSERT ON api_version BEGIN SELECT RAISE(ABORT, 'disk full'); END"
    )
    assert "disk full" in error_line(restore(origin.file, "--data-dir", tmp_path))
    assert query_store(tmp_path, "SELECT * FROM apikeys_api_key")
    query_store(tmp_path, "DROP TRIGGER fault")
    assert "partly restored" in error_line(fnplane("up", "--data-dir", tmp_path, "--port", 0))
    assert "partly restored" in error_line(backup(tmp_path / "new.backup", "--data-dir", tmp_path))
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
def test_restoring_a_damaged_or_unknown_file_changes_nothing(origin, tmp_path, corrupt, fragment):
    (file := tmp_path / "spoilt.backup").write_bytes(corrupt(origin.file.read_bytes()))
    assert fragment in error_line(restore(file, "--data-dir", tmp_path / "data"))
    assert not (tmp_path / "data").exists()


def test_a_wrong_passphrase_a_missing_file_or_a_newer_schema_changes_nothing(origin, tmp_path):
    manifest, *pages = frames_of(origin.file)
    newer = json.loads(manifest)
    newer["schemas"]["api"]["version"] = 99
    with encrypted_file.open_writer(tmp_path / "newer.backup", PASSPHRASE) as write:
        for frame in [json.dumps(newer).encode(), *pages]:
            write(frame)
    options = ("--data-dir", tmp_path / "data")
    assert "newer fnplane" in error_line(restore(tmp_path / "newer.backup", *options))
    assert "passphrase does not open" in error_line(restore(origin.file, *options, passphrase="incorrect horse"))
    assert "No such file" in error_line(restore(tmp_path / "missing.backup", *options))
    assert not (tmp_path / "data").exists()


def test_a_target_with_other_data_or_other_keys_is_left_alone(origin, data_dir_copy):
    query_store(data_dir_copy, "UPDATE api_version SET revision = 'changed since'")
    before = contents(data_dir_copy)
    assert "other data, in api.version" in error_line(restore(origin.file, "--data-dir", data_dir_copy))
    assert contents(data_dir_copy) == before
    for path in data_dir_copy.glob("store.db*"):
        path.unlink()
    assert "other keys" in error_line(restore(FIRST_FORMAT, "--data-dir", data_dir_copy))
    assert not (data_dir_copy / "store.db").exists()
    assert (data_dir_copy / "keys.json").read_text() == (origin.data_dir / "keys.json").read_text()


def test_backup_of_a_missing_or_empty_store_is_refused(tmp_path):
    file, data_dir = tmp_path / "new.backup", tmp_path / "data"
    assert "no data directory" in error_line(backup(file, "--data-dir", data_dir))
    data_dir.mkdir()
    assert "store is empty" in error_line(backup(file, "--data-dir", data_dir))
    assert not (data_dir / "store.db").exists()
    assert list(tmp_path.iterdir()) == [data_dir]


def test_backup_refuses_an_existing_file_or_an_unwritable_path(data_dir_copy, tmp_path):
    (file := tmp_path / "precious").write_text("mine")
    assert "already exists" in error_line(backup(file, "--data-dir", data_dir_copy))
    assert file.read_text() == "mine"
    assert "cannot be written" in error_line(backup(tmp_path / "nowhere" / "new.backup", "--data-dir", data_dir_copy))


def test_a_foreign_vault_or_a_newer_store_is_not_backed_up(data_dir_copy, tmp_path):
    file, foreign = tmp_path / "new.backup", tmp_path / "foreign.json"
    keys = read_manifest(frames_of(FIRST_FORMAT)).vault
    foreign.write_text(json.dumps({name: {"value": value, "version": 1} for name, value in keys.items()}))
    assert "master key" in error_line(backup(file, "--data-dir", data_dir_copy, "--vault", f"file://{foreign}"))
    query_store(data_dir_copy, "ALTER TABLE api_version ADD COLUMN novelty TEXT")
    assert "newer fnplane" in error_line(backup(file, "--data-dir", data_dir_copy))
    query_store(data_dir_copy, "ALTER TABLE api_version DROP COLUMN novelty")
    query_store(data_dir_copy, "UPDATE api_schema_version SET version = 99")
    assert "newer fnplane" in error_line(backup(file, "--data-dir", data_dir_copy))
    assert not file.exists()


def test_the_passphrase_is_a_setting_or_is_typed_twice_on_a_terminal(data_dir_copy, tmp_path):
    file = tmp_path / "new.backup"
    assert "at least 8" in error_line(backup(file, "--data-dir", data_dir_copy, passphrase="short"))
    command = [*FNPLANE, "backup", file, "--data-dir", data_dir_copy]
    options = {"env": environment(), "text": True, "start_new_session": True}
    unattended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **options)
    assert "FNPLANE_PASSPHRASE" in error_line(unattended)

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
