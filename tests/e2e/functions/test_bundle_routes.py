"""Tests of uploading bundles: bad input, the separation of accounts and clusters, and the storage quota."""

import json
import random

import pytest

from fnplane_api.bundles.quota import MAX_UNFINISHED
from fnplane_contracts.bundles import CHUNK_BYTES, LOCK_FILE, MAX_ENTRIES, MAX_MANIFEST_BYTES, sha256_of
from tests.support.bundles import BUNDLES, Bundle, blobs_of
from tests.support.fake_agent import FakeCluster
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.tasks import TASKS
from tests.support.teams import Team
from tests.support.waiting import until

FUNCTIONS = "/v2/nvcf/functions"
HASH = "a" * 64


@pytest.fixture
def team(plane):
    return Team(plane)


def declare(client, manifest):
    """Begin an upload with a manifest that is given as bytes or as a JSON value."""
    content = manifest if isinstance(manifest, bytes) else json.dumps(manifest, separators=(",", ":")).encode()
    return client.request("PUT", f"{BUNDLES}/{sha256_of(content)}", content=content)


def files(*paths, size=0, chunks=()):
    return {"files": [{"path": path, "size": size, "chunks": list(chunks)} for path in paths]}


def links(**targets):
    return {"links": [{"path": path, "target": target} for path, target in targets.items()]}


def try_register(team, bundle, **environment):
    return team.ask("POST", FUNCTIONS, CONTAINER | bundle.program(**environment))


def try_launch(team, bundle, **environment):
    cluster = FakeCluster(team.plane, authorizedNCAIds=[team.id])
    where = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}
    return team.ask("POST", TASKS, {"name": "job", "gpuSpecification": where} | bundle.program(**environment))


def assert_stores_nothing(team, embedded):
    assert ok(team.get(BUNDLES))["bundles"] == []
    assert blobs_of(embedded, team.id) == []


def test_a_path_or_link_that_leaves_the_bundle_is_refused_by_name(team, embedded):
    for path in ("../up", "/etc/passwd", "a/../../up", "a/../b", "a//b", "./a", "a/", "..", ".", ""):
        for manifest in (files(path), links(**{path: "a"}), {"directories": [path]}):
            refused(declare(team, manifest), 400, f"The path {path!r} is not a plain relative path")
    for path in ("a\0b", "a\nb", "a\x7f"):
        refused(declare(team, files(path)), 400, f"The path {path!r} has a control character")
    for path in ("n" * 256, "é" * 128, "d/" * 64 + "a", "directory/" * 60 + "n" * 250 + "/" + "n" * 250):
        refused(declare(team, files(path)), 400, f"The path {path[:200]!r} is too long or too deep")
    for path, target in [("a", ".."), ("a", "../b"), ("a", "/etc"), ("a", "//etc"), ("d/a", "../.."), ("a", "d/../..")]:
        refused(declare(team, links(**{path: target})), 400, f"The link {path} points to {target!r}, which is outside")
    for manifest, reason in [
        (links(a="b", b="c", c="../out"), "The link c points to"),
        # Each of these targets stays inside when read as text, but climbs out of another link.
        (links(here=".", out="here/.."), "The link out must point to a plain relative path"),
        (links(**{"d/e/top": "../..", "out": "d/e/top/../x"}), "The link out must point to a plain relative path"),
        (links(**{"here": ".", "here/out": ".."}), "here is a file or a link, but other paths use it as a directory"),
        (links(a="d") | files("a/file"), "a is a file or a link"),
        (links(a="d") | {"directories": ["a/sub"]}, "a is a file or a link"),
        (files("a", "a/b/c"), "a is a file or a link"),
        (links(a="b") | files("a"), "The path a is listed twice"),
        (links(a=""), "The link a must point to"),
        (links(a="b\0"), "The link a must point to"),
    ]:
        refused(declare(team, manifest), 400, reason)
    assert_stores_nothing(team, embedded)
    inside = Bundle({"d/é file": "x", "..a": ""}, links={"a": "b", "b": "d", "d/top": ".."}, directories=["empty"])
    inside.upload(team).assert_stored(team)


def test_a_malformed_or_oversized_manifest_is_refused_with_the_cause(team, embedded):
    tebibyte = 2**40
    for manifest, reason in [
        (b"", "malformed: body"),
        (b"\xff\xfe{}", "malformed: body"),
        (b"[]", "malformed: body"),
        (b'{"files":' + b"[" * 5000, "malformed: body"),
        (files("\ud800"), "malformed"),
        (files("a", size=-1), "files.0.size"),
        (files("a", size=10**100), "files.0.size"),
        (files("a", size=1, chunks=["../../store.db"]), "files.0.chunks.0"),
        (files("a", size=1, chunks=[HASH.upper()]), "files.0.chunks.0"),
        (files("a", size=1), "a must have one chunk for each"),
        (files("a", size=CHUNK_BYTES, chunks=[HASH, HASH]), "a must have one chunk for each"),
        (files("a", size=CHUNK_BYTES + 1, chunks=[HASH, HASH]), "a has a chunk whose hash is also listed with another"),
        (files(*map(str, range(MAX_ENTRIES))) | links(a="0"), "has 20,001 files, and may have at most 20,000"),
        (files(*(f"{number}" + "/d" * 60 for number in range(400))), "more than 20,000 directories"),
        (files("a", "b", size=tebibyte // 2 + 1), f"has {tebibyte + 2:,} bytes, and may have at most {tebibyte:,}"),
        (b'{"files":[' + b"{}," * 200_000 + b"{}]}", "files.0.path"),
        (b'{"unknown":[' + b"[]," * 1_000_000 + b"[]]}", "lists too much"),
    ]:
        refused(declare(team, manifest), 400, reason)
    refused(declare(team, b"{}".ljust(MAX_MANIFEST_BYTES + 1)), 413, "larger than 16,777,216 bytes")
    assert_stores_nothing(team, embedded)
    assert ok(declare(team, files(*map(str, range(MAX_ENTRIES)))))["isComplete"]


def test_content_with_another_hash_is_refused_by_name(team, embedded):
    bundle = Bundle({"main.py": "serve()", "data/weights.bin": "0123456789"})
    refused(team.send("PUT", bundle.path, content=bundle.manifest + b" "), 400, f"match the digest {bundle.digest}")
    assert_stores_nothing(team, embedded)

    ok(bundle.begin(team))
    weights = sha256_of(b"0123456789")
    for content in (b"0123456780", b"012345678", b"", b"0123456789\n", bytes(2**20), iter([b"0123456789", b"0"])):
        refused(bundle.put_chunk(team, weights, content), 400, "data/weights.bin: the uploaded bytes do not match")
    refused(bundle.put_chunk(team, sha256_of(b"unlisted"), b"unlisted"), 404, "has no chunk")
    assert set(ok(bundle.finish(team))["missingChunks"]) == set(bundle.chunks)
    assert len(blobs_of(embedded, team.id)) == 1

    # A false size neither matches the stored chunk, nor lets the real content in.
    bundle.upload(team)
    for size in (9, 11):
        manifest = json.dumps(files("false", size=size, chunks=[weights])).encode()
        assert ok(declare(team, manifest))["missingChunks"] == [weights]
        path = f"{BUNDLES}/{sha256_of(manifest)}/chunks/{weights}"
        refused(team.send("PUT", path, content=b"0123456789"), 400, "false: the uploaded bytes do not match")
    bundle.assert_stored(team)


def test_another_account_can_neither_fetch_a_chunk_nor_learn_that_it_exists(plane, team):
    stored, unknown = Bundle({"a": "a secret"}).upload(team), Bundle({"a": "not here"})

    def what_a_stranger_sees(bundle):
        stranger, (chunk,) = Team(plane), bundle.chunks
        own = Bundle({"a": "its own"}).upload(stranger)
        probes = [
            lambda: stranger.get(bundle.path),
            lambda: stranger.get(f"{bundle.path}/chunks/{chunk}"),
            lambda: stranger.get(f"{own.path}/chunks/{chunk}"),
            lambda: bundle.finish(stranger),
            lambda: try_register(stranger, bundle),
            lambda: try_launch(stranger, bundle),
            lambda: bundle.begin(stranger),
        ]
        # The second round comes after the stranger has declared the same manifest.
        responses = [probe() for probe in probes * 2]
        assert ok(responses[-1]) == {"isComplete": False, "missingChunks": [chunk]}
        used = ok(stranger.get(BUNDLES))["usedBytes"]
        texts = [it.text.replace(chunk, "CHUNK").replace(bundle.digest, "DIGEST") for it in responses]
        return [it.status_code for it in responses], texts, used

    seen = what_a_stranger_sees(stored)
    assert seen == what_a_stranger_sees(unknown)
    assert seen[0] == [404, 404, 404, 404, 400, 400, 200, 200, 404, 404, 200, 400, 400, 200]


@pytest.mark.also_distributed
def test_a_cluster_reads_only_the_bundles_of_its_own_instances(plane):
    weights = random.randbytes(2**20)
    bundle, other = Bundle({"weights": weights}).upload(plane.http), Bundle({"a": "other"}).upload(plane.http)
    cluster, stranger, chunk = FakeCluster(plane), FakeCluster(plane), sha256_of(weights)
    cluster.offer(bundlePython="3.12")
    _, plain = cluster.run()
    function, assignment = cluster.run(bundle.program())
    path = f"/instances/{assignment['instanceId']}/bundle"

    assert ok(cluster.ask("GET", path)) == bundle.manifest
    for _ in range(20):  # This is more than a cluster may read at once.
        assert ok(cluster.ask("GET", f"{path}/chunks/{chunk}")) == weights
    assert ok(cluster.ask("GET", path, cluster.worker_token(assignment["instanceId"]))) == bundle.manifest
    refused(cluster.ask("GET", f"{path}/chunks/{sha256_of(b'other')}"), 404, "has no chunk")
    refused(cluster.ask("GET", f"/instances/{plain['instanceId']}/bundle"), 404, "has no bundle")
    for each in (path, f"{path}/chunks/{chunk}"):
        refused(stranger.ask("GET", each), 404, "has no instance")
        assert cluster.ask("GET", each, stranger.token()).status_code == 401
        assert cluster.ask("GET", each, cluster.worker_token(plain["instanceId"])).status_code == 401
    assert plane.anonymous.get(other.path, headers=bearer(cluster.token())).status_code == 401

    function.undeploy()
    cluster.report(assignment, "ENDED")
    until(lambda: cluster.ask("GET", path).status_code == 404)


def test_an_agent_that_cannot_run_bundles_is_given_none(plane):
    cluster, bundle = FakeCluster(plane), Bundle({"main.py": "serve()"}).upload(plane.http)
    function = cluster.deploy(bundle.program())
    until(lambda: "too old to run a bundle" in function.health_error())
    assert cluster.assignments() == []
    placement = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x"}
    refused(plane.http.post("/v2/nvcf/runtime-choices", json={"placement": placement}), 400, "too old")


def test_a_workload_that_an_older_replica_sent_without_its_bundle_is_sent_again(plane):
    cluster, bundle = FakeCluster(plane), Bundle({"main.py": "serve()"}).upload(plane.http)
    cluster.offer(bundlePython="3.12")
    function, _ = cluster.run(bundle.program())
    path, icms = f"/internal/v1/versions/{function.version_id}/workloads", {"host": "sis.localhost"}

    def workload():
        return ok(plane.http.get(path, headers=icms))["workloads"][0]

    id, spec = workload()["id"], workload()["spec"]
    del spec["launch"]["bundle"]
    ok(plane.http.put(f"{path}/{id}", json=spec | {"generation": spec["generation"] + 1}, headers=icms), 204)
    assert until(lambda: workload()["spec"]["launch"].get("bundle"))["digest"] == bundle.digest


def test_an_interrupted_upload_cannot_be_used_and_resumes_with_the_rest(plane, team, embedded):
    bundle = Bundle({"main.py": "serve()", "copy.py": "serve()", "weights": random.randbytes(CHUNK_BYTES + 5)})
    sent, cut_off, *unsent = sorted(bundle.chunks, key=lambda chunk: len(bundle.chunks[chunk]) != 7)
    assert len(ok(bundle.begin(team))["missingChunks"]) == 3
    ok(bundle.put_chunk(team, sent), 204)
    with plane.connect() as connection:
        head = f"PUT {bundle.path}/chunks/{cut_off} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {CHUNK_BYTES}\r\n"
        connection.sendall(f"{head}authorization: Bearer {team.key['value']}\r\n\r\n".encode() + bytes(100_000))
        until(lambda: len(blobs_of(embedded, team.id)) == 3)
    until(lambda: len(blobs_of(embedded, team.id)) == 2)

    for status in (bundle.finish(team), bundle.begin(team)):
        assert ok(status) == {"isComplete": False, "missingChunks": [cut_off, *unsent]}
        for attempt in (try_register, try_launch):
            refused(attempt(team, bundle), 400, f"the upload of {bundle.digest} has not finished")
    assert (ok(team.get(FUNCTIONS, params={"visibility": "private"}))["functions"], ok(team.get(TASKS))["tasks"]) == (
        [],
        [],
    )

    bundle.upload(team).assert_stored(team)
    for attempt in (try_register, try_launch):
        ok(attempt(team, bundle))
    changed = Bundle({"main.py": "serve(2)", "moved": bundle.chunks[cut_off] + bundle.chunks[unsent[0]]})
    assert ok(changed.begin(team))["missingChunks"] == [sha256_of(b"serve(2)")]


def test_an_environment_must_match_its_bundle_and_its_secrets(team):
    bundle, login = Bundle({LOCK_FILE: "pins"}).upload(team), {"host": "index.example", "password": "${TOKEN}"}
    for attempt in (try_register, try_launch):
        refused(attempt(team, bundle, python="3.12", lock=HASH), 400, f"has no {LOCK_FILE} with this hash")
        refused(attempt(team, bundle, python="3.12", logins=[login]), 400, "index.example needs the secret TOKEN")
        ok(attempt(team, bundle, python="3.12", lock=sha256_of(b"pins")))


def test_the_quota_counts_shared_content_once_and_unfinished_uploads_in_full(plane):
    team = Team(plane, maxStorageBytesAllowed=25_000)
    first = Bundle({"a": "a" * 10_000, "main.py": "1"}).upload(team)
    second = Bundle({"a": "a" * 10_000, "b": "b" * 10_000})
    ok(second.begin(team))
    used = 20_001 + len(first.manifest) + len(second.manifest)
    assert [ok(team.get(BUNDLES))[field] for field in ("usedBytes", "limitBytes")] == [used, 25_000]

    third = Bundle({"c": "c" * 10_000})
    for _ in range(2):
        refused(third.begin(team), 413, "its quota (maxStorageBytesAllowed) is 25,000")
        refused(third.put_chunk(team, *third.chunks), 404, "There is no bundle")
    assert ok(team.get(BUNDLES))["usedBytes"] == used

    team.limit(maxStorageBytesAllowed=2_000)
    for needs_no_more in (first, second, Bundle({"renamed": "a" * 10_000})):
        needs_no_more.upload(team)
    refused(Bundle({"d": "d"}).begin(team), 413, "quota")
    refused(declare(team, b"{}".ljust(2_000)), 413, "quota")
    ok(team.send("DELETE", BUNDLES))
    Bundle({"d": "d"}).upload(team)


@pytest.mark.also_distributed
def test_concurrent_uploads_cannot_exceed_the_quota(plane):
    team = Team(plane, maxStorageBytesAllowed=25_000)
    bundles = [Bundle({"a": letter * 10_000}) for letter in "abcd"] * 3

    def try_upload(bundle):
        statuses = [bundle.begin(team).status_code, bundle.put_chunk(team, *bundle.chunks).status_code]
        assert statuses[0] in (200, 404, 413)
        return bundle.digest if statuses[1] == 204 else None

    assert len(set(plane.threads.map(try_upload, bundles)) - {None}) <= 2
    assert ok(team.get(BUNDLES))["usedBytes"] <= 25_000


def test_the_number_of_unfinished_uploads_is_limited(team):
    for number in range(MAX_UNFINISHED):
        ok(Bundle({"a": str(number)}).begin(team))
    refused(Bundle({"a": "one more"}).begin(team), 400, "32 unfinished uploads")
    Bundle({"a": "0"}).upload(team)
    ok(Bundle({"a": "one more"}).begin(team))


def test_a_restricted_key_can_upload_but_can_neither_list_nor_prune(team):
    function_id = ok(team.try_register())["function"]["id"]
    key, bundle = team.another_key("register_function", resources=[("function", f"{function_id}/*")]), Bundle({})
    ok(team.send("PUT", bundle.path, key, content=bundle.manifest))
    ok(team.send("POST", f"{FUNCTIONS}/{function_id}/versions", key, json=CONTAINER | bundle.program()))
    for method in ("GET", "DELETE"):
        refused(team.send(method, BUNDLES, key), 403, "covers only some")
    refused(team.send("GET", bundle.path, team.another_key("invoke_function", "list_functions")), 403, "scope")
    refused(try_register(team, bundle, image="process://"), 403, "run_process")
