"""Tests of a function's summary. Each compares it with what a real call then gets."""

import shlex
import socket
import sys
from collections import Counter

import pytest

from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.summaries import SUMMARIES, summary, until_summary
from tests.support.teams import Team
from tests.support.waiting import throughout, until

L40S = {"gpu": "L40S", "instanceType": "NCP.GPU.L40S_1x"}


def shares(function):
    return {it["versionId"]: it["share"] for it in summary(function)["versions"]}


def split(function, weights):
    body = {"weights": {version.version_id: weight for version, weight in weights.items()}}
    ok(function.plane.http.put(f"/v2/nvcf/traffic/functions/{function.id}", json=body))


def served_by(function, calls):
    return Counter(ok(function.call())["environment"]["NVCF_FUNCTION_VERSION_ID"] for _ in range(calls))


@pytest.mark.also_distributed
def test_summary_follows_a_function_from_undeployed_to_idle_starting_and_serving(plane):
    function = plane.probe(environment={"BOOT_GATE": "1"})
    assert until_summary(function, "NOT_DEPLOYED", "REFUSED")["versions"] == []
    refused(function.call(), 404, "is not deployed")

    function.deploy(minInstances=0)
    until_summary(function, "IDLE", "QUEUED", "A call starts an instance")
    waiting = function.call_soon()
    starting = until_summary(function, "STARTING", "QUEUED", "nothing listens at http://127.0.0.1:")
    assert starting["versions"][0]["instances"] == {"ready": 0, "starting": 1, "unhealthy": 0}
    assert not waiting.done()

    function.touch("boot")
    ok(waiting.result())
    active = until_summary(function, "ACTIVE", "SERVED")
    assert (active["message"], shares(function)) == ("Calls are served.", {function.version_id: 100})
    assert active in ok(plane.http.get(SUMMARIES))["summaries"]


@pytest.mark.slow
def test_failed_start_shows_at_zero_until_a_start_succeeds(plane):
    function = plane.probe(files=["broken"]).deploy(minInstances=0, scaleToZeroAfter="PT1S")
    refused(function.call(), 503, "exited with code 1")
    until(lambda: function.events("ScaledDown") and not function.instances())
    at_zero = until_summary(
        function, "START_FAILED", "QUEUED", "Its last start failed. The function exited with code 1"
    )
    assert at_zero["versions"][0]["status"] == "ACTIVE"
    assert "weights are missing" not in str(at_zero)

    refused(function.call(), 503, "exited with code 1")
    until(lambda: len(function.events("ScaledDown")) == 2 and not function.instances())
    (function.directory / "broken").unlink()
    assert summary(function)["state"] == "START_FAILED"
    until(lambda: function.call().status_code == 200)
    until_summary(function, "IDLE", "QUEUED")


@pytest.mark.slow
def test_start_that_timed_out_shows_its_last_health_check_at_zero(plane):
    function = plane.probe(files=["sick"]).deploy(minInstances=0, scaleToZeroAfter="PT1S", startupTimeout="PT1S")
    refused(function.call(), 503, "startupTimeout")
    until(lambda: function.events("ScaledDown") and not function.instances())
    until_summary(function, "START_FAILED", "QUEUED", "startupTimeout of PT1S: ")
    assert "http://127.0.0.1:" in summary(function)["message"]


def test_failed_deployment_is_explained_only_to_its_owner(plane):
    function = plane.probe(files=["broken"]).deploy("ERROR")
    until_summary(function, "START_FAILED", "REFUSED", "Its deployment failed. The function exited with code 1")
    refused(function.call(), 404, "it is ERROR")

    guest = Team(plane)
    refused(guest.get(f"{SUMMARIES}/{function.id}"), 404, "There is no function")
    private = plane.probe(version_of=function).deploy(minInstances=0)
    split(function, {function: 60, private: 40})
    parties = {"authorizedParties": [{"ncaId": guest.id}]}
    ok(plane.http.post(f"/v2/nvcf/authorizations/{function.ids}", json=parties))
    seen = summary(function, guest.headers)
    assert (seen["state"], seen["call"]) == ("UNAVAILABLE", "REFUSED")
    assert [sorted(it) for it in seen["versions"]] == [["call", "message", "share", "state", "status", "versionId"]]
    assert not any(text in str(seen) for text in ("exited", private.version_id[:8]))
    assert seen in ok(guest.get(SUMMARIES))["summaries"]
    refused(function.call(headers=guest.headers), 404, "it is ERROR")
    assert "exited" not in str(summary(function, bearer(plane.key("list_functions")["value"])))


@pytest.mark.also_distributed
def test_shares_are_those_that_calls_get(plane):
    old = plane.probe().deploy()
    new = plane.probe(version_of=old, environment={"BOOT_GATE": "1"}).deploy(minInstances=0)
    split(old, {old: 30, new: 70})
    assert shares(old) == {old.version_id: 100, new.version_id: 0}
    assert [it["weight"] for it in summary(old)["versions"]] == [70, 30]
    assert served_by(old, 30) == {old.version_id: 30}

    new.touch("boot")
    until(lambda: shares(old) == {old.version_id: 30, new.version_id: 70})
    until(lambda: len(served_by(old, 20)) == 2)

    new.undeploy()
    until_summary(old, "DEGRADING", "SERVED", f"Version {new.version_id[:8]}: It is not deployed.")
    assert shares(old) == {old.version_id: 100, new.version_id: 0}
    until(lambda: served_by(old, 20) == {old.version_id: 20})


def test_rollout_in_progress_is_named_only_to_the_owner(plane):
    function, guest = plane.probe(environment={"BOOT_GATE": "1"}), Team(plane)
    parties = {"authorizedParties": [{"ncaId": guest.id}]}
    ok(plane.http.post(f"/v2/nvcf/authorizations/{function.ids}", json=parties))
    request = {"functionId": function.id, "versionId": function.version_id}
    rollout = ok(plane.http.post("/v2/nvcf/rollouts", json=request), 202)["rollout"]
    assert summary(function)["rollout"].items() >= {"id": rollout["id"], "status": "RUNNING"}.items()
    assert "rollout" not in summary(function, guest.headers)
    until(lambda: "nothing listens at http://127.0.0.1:" in summary(function)["rollout"].get("waitingFor", ""))
    function.touch("boot")
    until(lambda: "rollout" not in summary(function))


def test_all_weight_on_an_undeployed_version_is_no_route(plane):
    weighted = plane.probe().deploy(minInstances=0)
    other = plane.probe(version_of=weighted).deploy(minInstances=0)
    split(weighted, {weighted: 100})
    weighted.undeploy()
    found = until_summary(weighted, "NO_ROUTE", "REFUSED", "gives no weight to a deployed version")
    assert [(it["state"], it["share"]) for it in found["versions"]] == [("IDLE", 0), ("NOT_DEPLOYED", 0)]
    until(lambda: "gives no weight to a deployed version" in weighted.call().text)
    ok(other.pexec())


def test_busy_gpus_show_before_and_while_a_call_waits(plane):
    holder = plane.probe().deploy(**L40S)
    function = plane.probe().deploy(**L40S, minInstances=0)
    until_summary(function, "WAITING_FOR_GPUS", "QUEUED", "cluster local has 0 free")
    waiting = function.call_soon()
    until(lambda: function.events("Unplaced"))
    until_summary(function, "WAITING_FOR_GPUS", "QUEUED", "cluster local has 0 free")
    assert not waiting.done()
    holder.undeploy()
    ok(waiting.result())


def test_gpu_limit_shows_before_a_call_waits(plane):
    team, cluster = Team(plane, maxGpusAllowed=0), FakeCluster(plane, ncaId="lab", authorizedNCAIds=["*"])
    ids = team.register()
    specification = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x", "minInstances": 0, "maxInstances": 1}
    ok(team.ask("POST", f"/v2/nvcf/deployments/{ids}", {"deploymentSpecifications": [specification]}))
    until(lambda: "holds 0 of the 0 GPUs" in ok(team.get(SUMMARIES))["summaries"][0]["message"])
    plane.threads.submit(team.ask, "POST", f"/v2/nvcf/pexec/{ids}", {})
    until(lambda: "Unplaced" in team.get(f"/v2/nvcf/events/{ids}").text)
    (found,) = ok(team.get(SUMMARIES))["summaries"]
    assert (found["state"], found["call"]) == ("WAITING_FOR_GPUS", "QUEUED")
    ok(team.ask("DELETE", f"/v2/nvcf/deployments/{ids}"))
    assert plane.http.delete(cluster.path).is_success


def test_function_at_zero_whose_cluster_is_deleted_has_no_cluster(plane):
    cluster = FakeCluster(plane)
    function = cluster.deploy(minInstances=0)
    until_summary(function, "IDLE", "QUEUED")
    assert plane.http.delete(cluster.path).is_success
    until_summary(function, "NO_CLUSTER", "REFUSED", "No cluster offers")
    refused(function.call(), 503, "No cluster offers")
    until_summary(function, "NO_CLUSTER", "REFUSED", "No cluster offers")


@pytest.mark.slow
def test_silent_cluster_is_named(tmp_path):
    with Up(tmp_path, cluster_silence="PT6S") as up:
        cluster = FakeCluster(up.plane)
        running, _ = cluster.run()
        idle = cluster.deploy(minInstances=0)
        until(lambda: cluster.assignments() and running.deployment()["functionStatus"] == "ACTIVE")
        until_summary(running, "CLUSTER_SILENT", "UNKNOWN", f"Cluster {cluster.name} has gone silent")
        until_summary(idle, "CLUSTER_SILENT", "QUEUED", f"cluster {cluster.name} is not connected")
        for function in (running, idle):
            function.call_soon()
            function.until_queued(1)
        cluster.offer()
        until(lambda: cluster.assignments() and summary(running)["state"] == "ACTIVE")


@pytest.mark.slow
def test_unhealthy_instance_shows_its_last_health_check(plane):
    function = plane.probe().deploy()
    function.touch("sick")
    until_summary(function, "UNHEALTHY", "QUEUED", "answered 503, not 200")
    waiting = function.call_soon()
    function.until_queued(1)
    (function.directory / "sick").unlink()
    ok(waiting.result())


def python(program, host="127.0.0.1"):
    preamble = f"import os, socket, time; address = ({host!r}, int(os.environ['PORT']))"
    return shlex.join([sys.executable, "-S", "-c", f"{preamble}; {program}"])


def test_failing_health_checks_show_their_address_and_result_once(plane):
    web_server = python("from http.server import *; HTTPServer(address, SimpleHTTPRequestHandler).serve_forever()")
    mute = python("server = socket.create_server(address); time.sleep(600)")
    health = {"protocol": "HTTP", "uri": "/ready", "port": 8000, "timeout": "PT0.5S", "expectedStatusCode": 200}
    cases = {
        "/ready answered 404, not 200. Check that the server has this path": {"containerArgs": web_server},
        "/ready answered 503, not 200.": {"files": ["sick"]},
        "/ready timed out after 0.5 s.": {"containerArgs": mute},
        "nothing listens at http://127.0.0.1:": {"environment": {"BOOT_GATE": "1"}},
    }
    functions = {text: plane.probe(health=health, **fields) for text, fields in cases.items()}
    for function in functions.values():
        ok(function.try_deploy())
    for text, function in functions.items():
        assert "http://127.0.0.1:" in until_summary(function, "STARTING", "REFUSED", text)["message"]
        refused(function.call(), 404, "it is DEPLOYING")
    counts = [len(function.events("ProbeFailed")) for function in functions.values()]
    throughout(2, lambda: [len(function.events("ProbeFailed")) for function in functions.values()] == counts)


def test_server_that_listens_only_on_ipv6_is_told_so(plane):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6 loopback address.")
    program = "server = socket.create_server(address, family=socket.AF_INET6); time.sleep(600)"
    function = plane.probe(containerArgs=python(program, "::1"))
    ok(function.try_deploy())
    until_summary(function, "STARTING", "REFUSED", "which is IPv6 only. It must listen on 127.0.0.1.")


def test_progress_of_a_start_shows_until_the_health_check_has_a_result(plane):
    cluster = FakeCluster(plane)
    function = cluster.deploy(CONTAINER)
    (assignment,) = until(cluster.assignments)

    def report(reason, message):
        event = {"key": message, "time": "2020-01-01T00:00:00Z", "reason": reason, "message": message}
        ok(cluster.ask("POST", f"/instances/{assignment['instanceId']}/events", json={"events": [event]}), 204)
        return summary(function)["message"]

    assert report("Pulling", "Pulling 3 of 9 GiB.").endswith("1 instance is starting. Pulling 3 of 9 GiB.")
    assert report("ProbeFailed", "It answered 404.").endswith("It answered 404.")
    assert report("PodStarted", "Started a container.").endswith("It answered 404.")
