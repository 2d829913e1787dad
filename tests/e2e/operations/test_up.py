"""Tests of starting, stopping and killing `fnplane up`."""

import re
import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing

import pytest

from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from tests.support.commands import Up, error_line, fnplane
from tests.support.plane import bearer, ok, processes_in, refused
from tests.support.waiting import until


@pytest.fixture
def up(tmp_path):
    with Up(tmp_path, "--fake-gpus", "H100=2") as up:
        yield up


def test_open_admin_allows_the_local_user_and_refuses_web_pages_and_proxies(up):
    http, host = up.plane.anonymous, f"api-keys.localhost:{up.settings['port']}"
    assert "you and root need no credential" in up.output
    issued = http.post("/v1/admin/keys", headers={"host": host})
    assert '"value":"' in issued.text
    listed = http.get("/v2/nvcf/functions", headers={"host": "api.localhost"} | bearer(issued.json()["value"]))
    assert ok(listed) == {"functions": []}
    ok(http.post("/v1/admin/keys", json={}, headers={"host": host, "origin": f"http://{host}"}))
    owner = {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": "me"}
    ok(http.get("/v1/keys", headers=owner))
    for headers, reason in [
        ({"origin": "https://page.example"}, "foreign Origin"),
        ({"origin": "http://localhost:3000"}, "foreign Origin"),
        ({"origin": "null"}, "foreign Origin"),
        ({"host": "rebound.example"}, "only a local Host"),
        ({"host": "api-keys.localhost.example"}, "only a local Host"),
        ({"x-forwarded-for": "127.0.0.1"}, "forwarded requests"),
        ({"forwarded": "for=127.0.0.1"}, "forwarded requests"),
    ]:
        refused(http.post("/v1/admin/keys", headers=headers), 403, reason)
        refused(http.get("/v1/keys", headers=owner | headers), 403, reason)


def test_without_open_admin_only_the_bootstrap_secret_makes_an_admin(tmp_path):
    with Up(tmp_path, open_admin=False) as up:
        refused(up.plane.anonymous.post("/v1/admin/keys"), 401, "bootstrap secret")
        refused(up.plane.http.post("/v1/admin/keys"), 401, "Send the bootstrap secret")
        refused(up.plane.anonymous.get("/v1/services"), 401, "Send an API key or a token")
        ok(up.plane.http.get("/v1/services"))


def test_hosts_and_paths_lead_to_their_services(up):
    http = up.plane.anonymous
    assert ok(http.get("/health")) == {"status": "UP"}
    for label, service in [("api", "api"), ("api-keys", "apikeys"), ("sis", "icms"), ("invocation", "invocation")]:
        host = {"host": f"{label}.localhost:8080"}
        info = ok(http.get("/info", headers=host))
        assert (info["service"], info.keys()) == (f"fnplane-{service}", {"service", "version", "commit"})
        assert ok(http.get("/health", headers=host))["status"] == ("OK" if service == "invocation" else "UP")
        ok(http.get("/ready", headers=host))
        refused(http.get("/metrics", headers=host), 401, "Send an API key or a token")
        assert "fnplane_http_request_seconds" in up.plane.http.get("/metrics", headers=host).text
        assert "/info" in ok(http.get("/v3/openapi", headers=host))["paths"]


def test_a_kill_loses_nothing_and_no_instance_is_orphaned_or_doubled(up):
    plane = up.plane
    key = plane.key("invoke_function")["value"]
    kept = plane.probe().deploy(gpu="H100", instanceType="NCP.GPU.H100_1x", minInstances=2, maxInstances=2)
    booting = plane.probe(environment={"BOOT_GATE": "1"}).deploy("DEPLOYING")
    dies_meanwhile = plane.probe().deploy()
    leaving = plane.probe(environment={"SLOW_TO_DIE": "1"}).deploy()
    leaving.undeploy()
    until(lambda: booting.pids() and leaving.journal("terminated"))
    pids, instances, deployment = kept.pids(), kept.instances(), kept.deployment()
    just_deployed = plane.probe()
    ok(just_deployed.try_deploy())

    up.kill()
    processes_in(dies_meanwhile.directory)[0].kill()
    up.start()

    assert kept.call(headers=bearer(key)).json()["pid"] in pids
    assert (kept.pids(), kept.instances(), kept.deployment()) == (pids, instances, deployment)
    booting.touch("boot")
    leaving.touch("die")
    until(lambda: dies_meanwhile.events("Failed"))
    for function in (booting, dies_meanwhile, just_deployed):
        ok(function.until_status("ACTIVE").call())
        assert len(function.instances()) == len(function.pids()) == 1
    assert len(booting.journal("booted")) == len(just_deployed.journal("booted")) == 1
    until(lambda: not leaving.instances())
    up.stop()
    assert processes_in(up.directory) == []
    assert not any(key.encode() in path.read_bytes() for path in up.data_dir.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_stop_finishes_calls_and_the_next_start_brings_instances_back(up):
    function = up.plane.probe().deploy()
    call = function.call_soon("/hold")
    until(lambda: function.journal("began"))
    up.process.terminate()
    up.until_output_matches("Stopping")
    function.touch("go")
    ok(call.result())
    up.until_stopped()
    assert processes_in(up.directory) == []
    up.start()
    ok(function.call())
    assert function.events("Failed") == []


@pytest.mark.slow
def test_kept_instances_are_adopted(tmp_path):
    with Up(tmp_path, "--keep-instances") as up:
        function = up.plane.probe().deploy()
        pids = function.pids()
        up.stop()
        up.start()
        assert {function.call().json()["pid"]} == pids == function.pids()
        up.stop()
        function.touch("sick")
        up.start()
        function.until_status("DEGRADING")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed.")
@pytest.mark.slow
def test_the_demo_prints_commands_that_work_and_is_reused(tmp_path):
    with Up(tmp_path, "--demo") as up:
        for _ in range(2):
            script = up.until_output_matches(r"(?s)Hello, world!.*(export NVCF_TOKEN.*curl.*)\n\n")[1]
            assert "Hello, world!" in subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout
            assert len(ok(up.plane.http.get("/v2/nvcf/functions"))["functions"]) == 1
            up.stop()
            up.start()
        up.stop()


def test_a_full_queue_refuses_at_once(tmp_path):
    with Up(tmp_path, max_queued_calls=2, max_queued_bytes=10_000) as up:
        function = up.plane.probe(environment={"BOOT_GATE": "1"}).deploy(minInstances=0)
        refused(function.call(content=bytes(10_000)), 429, "FNPLANE_MAX_QUEUED_BYTES")
        calls = [function.call_soon() for _ in range(3)]
        (rejected,) = until(lambda: [call.result() for call in calls if call.done()])
        refused(rejected, 429, "FNPLANE_MAX_QUEUED_CALLS")
        assert "retry-after" in rejected.headers
        function.touch("boot")
        assert sorted(call.result().status_code for call in calls) == [200, 200, 429]


@pytest.mark.slow
def test_unavailable_port_or_directory_stops_start_up_with_one_error_line(up, tmp_path):
    assert "in use by another fnplane" in error_line(fnplane("up", "--data-dir", up.data_dir, "--port", 0))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = error_line(fnplane("up", "--data-dir", tmp_path / "other", "--port", port))
    assert re.search(f"port {port}: Address already in use", line)
    (tmp_path / "file").touch()
    assert "cannot be written" in error_line(fnplane("up", "--data-dir", tmp_path / "file" / "data", "--port", 0))
    ok(up.plane.anonymous.get("/health"))


@pytest.mark.parametrize(
    ("arguments", "settings", "fragment"),
    [
        (["--fake-gpus", "H100"], {}, "--fake-gpus"),
        (["--host", "0.0.0.0"], {}, "--allow-plaintext"),
        (["--host", "0.0.0.0", "--allow-plaintext", "--demo"], {}, "--allow-process"),
        (["--gpus", "99"], {}, "--gpus"),
        ([], {"max_body_bytes": "lots"}, "FNPLANE_MAX_BODY_BYTES"),
        ([], {"max_queued_calls": 0}, "FNPLANE_MAX_QUEUED_CALLS"),
        ([], {"bootstrap_secret": "hunter2"}, "FNPLANE_BOOTSTRAP_SECRET"),
    ],
)
def test_invalid_setting_is_refused_with_its_name(tmp_path, arguments, settings, fragment):
    line = error_line(fnplane("up", "--data-dir", tmp_path, "--port", 0, *arguments, **settings))
    assert fragment in line
    assert "hunter2" not in line


@pytest.mark.slow
def test_a_store_that_is_too_new_or_damaged_is_refused_and_left_alone(up):
    up.stop()
    path = up.data_dir / "store.db"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE api_schema_version SET version = 99, oldest_code = 99")
    assert "newer fnplane" in error_line(fnplane("up", "--data-dir", up.data_dir, "--port", 0))
    path.write_bytes(b"not a database" * 100)
    assert "store.db" in error_line(fnplane("up", "--data-dir", up.data_dir, "--port", 0))
    assert path.read_bytes() == b"not a database" * 100


@pytest.mark.slow
def test_a_wrong_master_key_stops_start_up_and_the_right_one_still_works(up):
    function = up.plane.probe(secrets=[{"name": "A", "value": "hunter2"}]).deploy()
    up.stop()
    assert not any(b"hunter2" in path.read_bytes() for path in up.directory.rglob("*") if path.is_file())
    keys = up.data_dir / "keys.json"
    aside = keys.rename(up.directory / "aside.json")
    assert "master key" in error_line(fnplane("up", "--data-dir", up.data_dir, "--port", 0))
    assert "master key" in error_line(fnplane("up", "--data-dir", up.data_dir, "--port", 0, vault=f"file://{keys}"))
    assert not keys.exists()
    aside.rename(keys)
    up.start()
    assert ok(function.call())["secrets"] == {"A": "hunter2"}
