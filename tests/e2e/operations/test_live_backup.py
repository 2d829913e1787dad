"""Tests of backups taken while a control plane is serving, and of how a restore treats work that was in progress."""

import json
import random
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from fnplane.admin.backup import encrypted_file
from tests.support.assets import ASSETS, create_asset, download_url
from tests.support.backups import PASSPHRASE, backup, frames_of, query_store, restore, succeeded
from tests.support.bundles import BUNDLES, Bundle
from tests.support.commands import FNPLANE, Up, environment, error_line
from tests.support.fake_agent import FakeCluster
from tests.support.plane import CONTAINER, Function, ok, refused
from tests.support.registries import CREDENTIALS, add_credential, encode_credentials
from tests.support.secret_checks import set_secrets
from tests.support.sharing import share
from tests.support.tasks import Task
from tests.support.teams import CALLER_SCOPES, Team
from tests.support.waiting import DEADLINE, until

pytestmark = pytest.mark.slow

MIB = 1 << 20
WEIGHTS = random.Random(0).randbytes(2 * MIB)
SAVES_WEIGHTS = f"import random; (results / 'weights').write_bytes(random.Random(0).randbytes({len(WEIGHTS)}))"
MODEL = Bundle({"main.py": "serve()", "weights": random.Random(1).randbytes(9 * MIB)})


def numbered_bundle(number):
    return Bundle({"main.py": "serve()", "number": str(number)})


def finished_task(plane, program=SAVES_WEIGHTS):
    task = Task.process(plane, program, resultHandlingStrategy="UPLOAD")
    task.until("COMPLETED")
    until(task.results)
    return task


def task_on(plane, task):
    """Return a copy of a test's `Task` client that sends its requests to another control plane."""
    moved = object.__new__(Task)
    vars(moved).update(vars(task), http=plane.http)
    return moved


def files_of(task):
    return {name: data for result in task.results() for name, data in task.download(result).items()}


def content_of(plane, asset):
    return ok(plane.anonymous.get(download_url(plane, asset)))


def populate(plane):
    """Create the resources to back up, and return them.

    They are a fake cluster, an asset, a registry credential, and three tasks: one finished, one running, and one queued
    that has a bundle.
    """
    cluster = FakeCluster(plane)
    cluster.offer(bundlePython="3.12")
    where = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}
    seeded = SimpleNamespace(
        cluster=cluster,
        running=Task.process(plane, "mark('starts'); report(1); wait('never')"),
        queued=Task(plane, MODEL.upload(plane.http).program() | {"gpuSpecification": where}),
        done=finished_task(plane),
        asset=create_asset(plane, b"content 0"),
        credential=add_credential(plane, "registry.example"),
    )
    seeded.running.until("RUNNING")
    until(lambda: cluster.assignments("PENDING"))
    return seeded


@contextmanager
def steady_writes(plane, seeded):
    """Keep creating, changing and deleting resources while the block runs.

    The resources are functions with secrets and bundles, an asset and a registry credential. Each is stored in more
    than one place, so a backup that is taken meanwhile could capture half of a change.
    """
    made, stop = [], threading.Event()

    def function(number):
        program = numbered_bundle(number).upload(plane.http).program(f"serve {number}")
        made.append(plane.register(CONTAINER | program | {"secrets": [{"name": "KEY", "value": str(number)}]}))
        ok(set_secrets(made[-1], KEY=str(number + 1)), 204)
        if len(made) > 3:
            ok(plane.http.delete(made.pop(0).path), 204)
            ok(plane.http.delete(BUNDLES))

    def asset(number):
        ok(plane.anonymous.put(seeded.asset["uploadUrl"], content=b"content %d" % number))

    def credential(number):
        secret = {"name": "main", "value": encode_credentials(f"me:{number}")}
        ok(plane.http.patch(f"{CREDENTIALS}/{seeded.credential}", json={"secret": secret}))

    def repeat(write):
        number = 0
        while not stop.wait(0.02):
            write(number := number + 1)
        return number

    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(repeat, write) for write in (function, asset, credential)]
        try:
            until(lambda: len(made) >= 3)
            yield
        finally:
            stop.set()
    assert all(writer.result() for writer in writers)


def named_by(restored):
    """Assert that a restore succeeded, and return the ids of the versions and tasks that it found without a bundle."""
    assert restored.returncode == 0, restored
    return set(re.findall(r"(?:Version|Task) (\S+) .* without its whole bundle", restored.stderr))


def assert_restored(plane, seeded, without_bundle):
    MODEL.assert_stored(plane.http)
    assert seeded.queued.id not in without_bundle
    assert files_of(task_on(plane, seeded.done)) == {"weights": WEIGHTS}
    assert content_of(plane, seeded.asset).startswith(b"content ")
    seeded.cluster.plane = plane
    assert seeded.cluster.assignments("PENDING") == []
    for task in (seeded.running, seeded.queued):
        assert "restored from a backup" in task_on(plane, task).error()
    task_on(plane, seeded.running).until_no_instances()
    assert seeded.running.marks("starts") == 1

    versions = ok(plane.http.get("/v2/nvcf/functions"))["functions"]
    assert versions
    for version in versions:
        function, bundle = Function(plane, version, None), numbered_bundle(version["containerArgs"].split()[1])
        if function.version_id in without_bundle:
            refused(plane.http.post("/v2/nvcf/functions", json=CONTAINER | bundle.program()), 400, "bundle.digest")
            bundle.upload(plane.http)
        bundle.assert_stored(plane.http)
        ok(function.try_deploy(gpu=seeded.cluster.gpu, instanceType=f"T.{seeded.cluster.gpu}_1x"))
        (assignment,) = until(lambda: seeded.cluster.assignments("PENDING"))
        launch = assignment["launch"]
        assert ok(seeded.cluster.read(assignment, "secrets", launch["secretsPath"]))["data"]["data"]["KEY"].isdigit()
        assert ok(seeded.cluster.read(assignment, "pull", launch["pullSecretsPath"]))["data"]["data"]
        function.undeploy()
        seeded.cluster.report(assignment, "ENDED")
        until(lambda: not seeded.cluster.assignments("PENDING"))


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A running control plane, and a backup that was taken of it during continuous writes."""
    directory = tmp_path_factory.mktemp("origin")
    with Up(directory) as up:
        seeded, file = populate(up.plane), directory / "plane.backup"
        with steady_writes(up.plane, seeded):
            succeeded(backup(file, "--data-dir", up.data_dir))
        yield SimpleNamespace(up=up, seeded=seeded, file=file)


def test_backup_taken_during_writes_restores_completely_and_reruns_no_task(origin, target_backends, tmp_path):
    for _ in range(2):
        without_bundle = named_by(restore(origin.file, "--data-dir", tmp_path / "data", **target_backends))
    with Up(tmp_path, **target_backends) as up:
        assert_restored(up.plane, origin.seeded, without_bundle)


@pytest.mark.real
def test_backup_taken_from_cassandra_during_writes_restores_completely(remote_backends, tmp_path):
    file = tmp_path / "plane.backup"
    with Up(tmp_path, **remote_backends) as up:
        seeded = populate(up.plane)
        with steady_writes(up.plane, seeded):
            succeeded(backup(file, "--data-dir", up.data_dir, **remote_backends))
    (home := tmp_path / "home").mkdir()
    without_bundle = named_by(restore(file, "--data-dir", home / "data"))
    with Up(home) as up:
        assert_restored(up.plane, seeded, without_bundle)


def test_files_deleted_during_a_piped_backup_leave_no_row_behind(origin, tmp_path):
    plane = origin.up.plane
    *kept, deleted = sorted([finished_task(plane), finished_task(plane)], key=lambda task: task.id)
    replaced, removed = create_asset(plane, b"before"), create_asset(plane, b"removed")
    pruned = Bundle({"main.py": "pruned()"}).upload(plane.http)
    outdated = plane.register(CONTAINER | pruned.program())
    options = {"env": environment(passphrase=PASSPHRASE), "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*FNPLANE, "backup", "-", "--data-dir", origin.up.data_dir], **options) as backup_process:
        raw = backup_process.stdout.read(
            MIB
        )  # The backup now blocks on the pipe, partway through the first task's file.
        ok(plane.anonymous.put(replaced["uploadUrl"], content=b"after"))
        ok(plane.http.delete(f"{ASSETS}/{removed['assetId']}"), 204)
        ok(plane.http.delete(deleted.path), 204)
        until(lambda: not (origin.up.data_dir / "blobs/tasks" / deleted.id).exists())
        ok(plane.http.delete(outdated.path), 204)
        until(lambda: plane.http.get(pruned.path).status_code == 404)
        ok(plane.http.delete(BUNDLES))  # This waits for the collector, which removes the blobs after the row.
        later = plane.register(CONTAINER)
        raw += backup_process.stdout.read()
        assert (backup_process.wait(DEADLINE), backup_process.stderr.read()[:5]) == (0, b"Wrote")

    command = [*FNPLANE, "restore", "-", "--data-dir", tmp_path / "data"]
    assert b"damaged" in subprocess.run(command, input=raw[: 3 * MIB], **options).stderr
    assert not (tmp_path / "data").exists()
    warning, _ = subprocess.run(command, input=raw, check=True, **options).stderr.decode().splitlines()
    assert f"Version {outdated.version_id} of function echo in account nvcf-default was restored without" in warning
    with Up(tmp_path) as up:
        assert files_of(task_on(up.plane, kept[0])) == {"weights": WEIGHTS}
        MODEL.assert_stored(up.plane.http)
        assert content_of(up.plane, replaced) == b"after"
        refused(up.plane.http.get(f"{ASSETS}/{removed['assetId']}"), 404, "There is no asset")
        refused(up.plane.http.get(later.path), 404, "has no version")
        until(lambda: up.plane.http.get(deleted.path).status_code == 404)


def test_a_restore_names_what_has_lost_a_chunk_and_an_upload_repairs_it(tmp_path):
    whole, broken = numbered_bundle(1), numbered_bundle("lost")
    with Up(tmp_path) as up:
        kept, version = (up.plane.register(CONTAINER | it.upload(up.plane.http).program()) for it in (whole, broken))
        task = Task(up.plane, broken.program())
    (lost,) = (path for path in (up.data_dir / "blobs/bundles").glob("*/*") if path.read_bytes() == b"lost")
    lost.unlink()
    assert (
        "1 files that the store names were missing" in backup(tmp_path / "a.backup", "--data-dir", up.data_dir).stderr
    )
    (home := tmp_path / "home").mkdir()
    for _ in range(2):
        assert named_by(restore(tmp_path / "a.backup", "--data-dir", home / "data")) == {version.version_id, task.id}
    with Up(home) as up:
        listed = ok(up.plane.http.get(BUNDLES))["bundles"]
        assert {it["versionIds"][0]: it["isComplete"] for it in listed} == {
            kept.version_id: True,
            version.version_id: False,
        }
        assert len(ok(broken.begin(up.plane.http))["missingChunks"]) == 1
        broken.upload(up.plane.http).assert_stored(up.plane.http)


def test_a_backup_without_the_files_that_the_store_names_is_refused(origin, tmp_path):
    result = backup(tmp_path / "new.backup", "--data-dir", origin.up.data_dir, "--blobs", tmp_path / "elsewhere")
    assert "FNPLANE_BLOBS" in error_line(result)
    assert list(tmp_path.iterdir()) == []


def test_rows_that_were_read_at_different_moments_are_repaired(origin, tmp_path):
    plane, cluster = origin.up.plane, FakeCluster(origin.up.plane, capacity=3)
    (unlisted, _), (unclaimed, lost), (undeployed, _) = (cluster.run() for _ in range(3))
    team, revoked = Team(plane, scopes=CALLER_SCOPES), plane.key("invoke_function")
    share(unlisted, team.id)
    succeeded(backup(tmp_path / "whole.backup", "--data-dir", origin.up.data_dir))
    succeeded(restore(tmp_path / "whole.backup", "--data-dir", torn := tmp_path / "torn"))
    for statement in (
        "DELETE FROM api_rollout",
        "DELETE FROM api_function_owner",
        "DELETE FROM api_sharing_lead",
        "DELETE FROM icms_cluster_name",
        f"DELETE FROM tasks_errand WHERE task_id = '{origin.seeded.done.id.replace('-', '')}'",
        f"DELETE FROM apikeys_key_digest WHERE owner_id = '{revoked['headers']['Key-Owner-Id']}'",
        f"DELETE FROM api_version WHERE id = '{undeployed.version_id.replace('-', '')}'",
        f"""UPDATE icms_ledger SET claims = json_remove(claims, '$."{lost["instanceId"]}"')""",
    ):
        query_store(torn, statement)
    succeeded(backup(tmp_path / "torn.backup", "--data-dir", torn))
    manifest, *rest = frames_of(tmp_path / "torn.backup")
    with encrypted_file.open_writer(tmp_path / "ring.backup", PASSPHRASE) as write:
        for frame in [json.dumps(json.loads(manifest) | {"is_snapshot": False}).encode(), *rest]:
            write(frame, compress=False)
    succeeded(restore(tmp_path / "ring.backup", "--data-dir", tmp_path / "data"))
    shutil.rmtree(torn)

    def states():
        return {it["launch"]["versionId"]: it["state"] for it in cluster.assignments()}

    with Up(tmp_path) as up:
        cluster.plane = unlisted.plane = up.plane
        expected = {
            unlisted.version_id: "RUNNING",
            unclaimed.version_id: "PENDING",
            undeployed.version_id: "TERMINATING",
        }
        until(lambda: states() == expected)
        shared = ok(up.plane.http.get("/v2/nvcf/functions", headers=team.headers))["functions"]
        assert [it["id"] for it in shared] == [unlisted.id]
        unlisted.undeploy()
        until(lambda: states()[unlisted.version_id] == "TERMINATING")
        refused(up.plane.http.post("/v1/accounts/lab/clusters", json=cluster.registration), 400, "already exists")
        assert up.plane.http.get(f"/v1/keys/{revoked['id']}", headers=revoked["headers"]).status_code == 404
        until(lambda: not (up.data_dir / "blobs/tasks" / origin.seeded.done.id).exists())
