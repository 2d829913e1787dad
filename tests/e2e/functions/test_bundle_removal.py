"""Tests of when bundles are removed, and of how an upload repairs a blob that was lost."""

import threading
import time
from contextlib import contextmanager

import pytest

from fnplane_contracts.bundles import sha256_of
from tests.support.backups import query_store
from tests.support.bundles import BUNDLES, Bundle, blobs_of
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster
from tests.support.plane import CONTAINER, ok, refused
from tests.support.tasks import TASKS
from tests.support.teams import Team, ids_of
from tests.support.waiting import until

FUNCTIONS = "/v2/nvcf/functions"


def register(team, bundle):
    """Upload a bundle, register a function that names it, and return the version's path."""
    return "/v2/nvcf/" + ids_of(ok(team.ask("POST", FUNCTIONS, CONTAINER | bundle.upload(team).program()))["function"])


def digests(team):
    return {bundle["digest"] for bundle in ok(team.get(BUNDLES))["bundles"]}


def blob_with(up, team, content):
    (path,) = (path for path in blobs_of(up, team.id) if path.read_bytes() == content)
    return path


@pytest.mark.also_distributed
def test_a_bundle_goes_with_its_last_version_or_task_and_shared_chunks_stay(plane):
    team = Team(plane)
    old, new = (Bundle({"weights": "shared", "main.py": code}) for code in ("old", "new"))
    cluster = FakeCluster(plane, authorizedNCAIds=[team.id])
    where = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}
    first, second, newest = register(team, old), register(team, old), register(team, new)
    task = ok(team.ask("POST", TASKS, {"name": "job", "gpuSpecification": where} | old.program()))["task"]
    (listed,) = (it for it in ok(team.get(BUNDLES))["bundles"] if it["digest"] == old.digest)
    assert (len(listed["versionIds"]), listed["taskIds"], listed["files"], listed["size"]) == (2, [task["id"]], 2, 9)

    for version in (first, second):
        ok(team.send("DELETE", version), 204)
        assert ok(team.send("DELETE", BUNDLES)) == {"digests": [], "freedBytes": 0}
        old.assert_stored(team)
    ok(team.send("DELETE", f"{TASKS}/{task['id']}"), 204)
    until(lambda: ok(team.get(BUNDLES))["usedBytes"] == len(new.manifest) + len("shared" + "new"))
    refused(team.get(old.path), 404, "There is no bundle")
    new.assert_stored(team)

    ok(team.send("DELETE", newest), 204)
    until(lambda: ok(team.get(BUNDLES))["usedBytes"] == 0)


def test_pruning_frees_what_the_listing_calls_unused_and_nothing_else_frees_a_recent_upload(plane, embedded):
    team = Team(plane, maxFunctionsAllowed=2)
    used, unused, unfinished = (Bundle({"weights": "shared", "main.py": code}) for code in ("a", "bb", "ccc"))
    register(team, used)
    deleted = register(team, Bundle({"main.py": "deleted"}))
    assert team.ask("POST", FUNCTIONS, CONTAINER | unused.upload(team).program()).is_client_error
    ok(unfinished.begin(team))
    ok(team.send("DELETE", deleted), 204)
    until(lambda: len(blobs_of(embedded, team.id)) == 6)
    assert digests(team) == {used.digest, unused.digest, unfinished.digest}

    freed = len(unused.manifest + b"bb" + unfinished.manifest)
    assert ok(team.get(BUNDLES))["unusedBytes"] == freed
    pruned = ok(team.send("DELETE", BUNDLES))
    assert (set(pruned["digests"]), pruned["freedBytes"]) == ({unused.digest, unfinished.digest}, freed)
    assert {path.read_bytes() for path in blobs_of(embedded, team.id)} == {used.manifest, b"shared", b"a"}
    until(lambda: "prune_bundles" in [entry["operation"] for entry in team.audit()["entries"]])


@pytest.mark.parametrize("damage", [None, b"", b"WEIGHTS"], ids=["lost", "truncated", "altered"])
def test_uploading_again_repairs_a_chunk_and_a_manifest(plane, embedded, damage):
    team, bundle, chunk = Team(plane), Bundle({"main.py": "serve()", "model": "weights"}), sha256_of(b"weights")
    register(team, bundle)
    for content in (b"weights", bundle.manifest):
        path = blob_with(embedded, team, content)
        path.unlink() if damage is None else path.write_bytes(damage)
    assert team.get(f"{bundle.path}/chunks/{chunk}").content != b"weights"
    refused(team.get(f"{bundle.path}/chunks/{chunk}"), 404, "Upload the folder again")

    assert ok(bundle.begin(team))["missingChunks"] == [chunk]
    refused(team.ask("POST", FUNCTIONS, CONTAINER | bundle.program()), 400, "has not finished")
    bundle.upload(team).assert_stored(team)
    blobs = blobs_of(embedded, team.id)
    ok(bundle.put_chunk(team, chunk), 204)
    assert (len(blobs), blobs_of(embedded, team.id)) == (3, blobs)


@pytest.mark.slow
def test_a_sweep_removes_abandoned_uploads_and_a_lost_manifest_protects_only_older_chunks(tmp_path):
    lost, abandoned, later = (Bundle({"main.py": code}) for code in ("lost", "abandoned", "later"))
    with Up(tmp_path) as up:
        team, other = Team(up.plane), Team(up.plane)
        register(team, lost)
        second = int(time.time())
        abandoned.upload(other)
        until(lambda: time.time() > second + 1)
        later.upload(team)
        up.kill()
        blob_with(up, team, lost.manifest).unlink()
        folder = blobs_of(up, other.id)[0].parent
        for stray in ("1000-old", "1000-old.part", recent := f"{second}-recent", "operator's notes"):
            (folder / stray).touch()
        query_store(up.data_dir, "UPDATE api_bundle SET grace_ends_at = created_at")
        up.start()
        until(lambda: {path.name for path in blobs_of(up, other.id)} == {recent, "operator's notes"})
        until(lambda: len(blobs_of(up, team.id)) == 1)
        assert digests(team) == {lost.digest}
        assert ok(lost.begin(team)) == {"isComplete": True, "missingChunks": []}
        lost.assert_stored(team)
        up.stop()


@pytest.mark.also_distributed
def test_a_deleted_accounts_bundles_do_not_pass_to_the_next_account_with_its_id(plane, request, plane_kind):
    team, bundle = Team(plane), Bundle({"main.py": "a secret"})
    bundle.upload(team)
    ok(Bundle({"main.py": "unfinished"}).begin(team))
    if plane_kind == "embedded":
        (blobs_of(request.getfixturevalue("embedded"), team.id)[0].parent / "left-by-a-crash").touch()
    assert plane.http.delete(team.path).is_success
    if plane_kind == "embedded":
        assert blobs_of(request.getfixturevalue("embedded"), team.id) == []

    successor = Team(plane, team.id)
    until(lambda: successor.get(BUNDLES).is_success)
    assert ok(successor.get(BUNDLES))["usedBytes"] == 0
    refused(successor.get(bundle.path), 404, "There is no bundle")
    assert ok(bundle.begin(successor))["missingChunks"] == [*bundle.chunks]


@contextmanager
def pruning(team):
    """Prune an account again and again while the block runs."""
    stop = threading.Event()

    def prune():
        while not stop.wait(0.02):
            ok(team.send("DELETE", BUNDLES))

    pruner = team.plane.threads.submit(prune)
    try:
        yield
    finally:
        stop.set()
        pruner.result()


@pytest.mark.also_distributed
def test_a_version_that_is_registered_while_others_prune_has_its_whole_bundle(plane):
    team = Team(plane)

    def try_deploy(bundle):
        """Return the path of a new version, or None if pruning removed the bundle first."""
        for chunk in bundle.begin(team).json().get("missingChunks", ()):
            assert bundle.put_chunk(team, chunk).status_code in (204, 404)
        assert bundle.finish(team).status_code in (200, 404)
        response = team.ask("POST", FUNCTIONS, CONTAINER | bundle.program())
        if response.is_success:
            bundle.assert_stored(team)
            return "/v2/nvcf/" + ids_of(response.json()["function"])
        refused(response, 400, "bundle.digest")
        return None

    def deploy_and_delete(number):
        # Each bundle needs the shared chunk just as the collector finds that nothing else does.
        if version := try_deploy(Bundle({"weights": "shared", "empty": ""}, directories=[str(number % 3)])):
            ok(team.send("DELETE", version), 204)

    with pruning(team):
        list(plane.threads.map(lambda first: [deploy_and_delete(first + it) for it in range(10)], range(2)))
    assert try_deploy(Bundle({"weights": "shared"}))
    team.clear()
    until(lambda: ok(team.send("DELETE", BUNDLES)) and ok(team.get(BUNDLES))["usedBytes"] == 0)
