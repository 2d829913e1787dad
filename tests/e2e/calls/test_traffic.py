"""Tests of splitting traffic between a function's versions, for every way of calling a function."""

import json
import threading
from collections import Counter
from uuid import uuid4

import httpx2 as httpx
import pytest

from tests.support.grpc_helpers import call_headers, connect_websocket, grpc_urls_of, websocket_function
from tests.support.llms import chat, llm
from tests.support.plane import bearer, deploy_all, ok, refused
from tests.support.sharing import share
from tests.support.teams import Team
from tests.support.waiting import DEADLINE, until

PID_PATH = "/work?seconds=0"


def traffic_path(function):
    return f"/v2/nvcf/traffic/functions/{function.id}"


def try_split(weights, **options):
    function = next(iter(weights))
    return function.plane.http.put(traffic_path(function), json={"weights": by_id(weights)}, **options)


def by_id(weights):
    return {version.version_id: weight for version, weight in weights.items()}


def served_by(response):
    seen = ok(response)
    return dict(seen.get("response", seen)["headers"])["nvcf-function-version-id"]


def until_only_version_serves(version, call):
    """Wait until `version` serves eight calls in a row, which is enough for every replica to have handled some.

    `call` must make one call, and return the id of the version that served it.
    """
    until(lambda: all(call() == version.version_id for _ in range(8)))


@pytest.mark.also_distributed
def test_split_is_validated_stored_rolled_back_and_rescaled_when_a_version_is_deleted(plane):
    a = plane.probe()
    b, c = plane.probe(version_of=a), plane.probe(version_of=a)
    path, http = traffic_path(a), plane.http
    assert ok(http.get(path)) == {"weights": {}, "previous": None}
    refused(http.post(f"{path}/rollback"), 400, "no other split")
    for weights, fragment in [
        ({a: 60, b: 30}, "these make 90"),
        ({a: 110, b: -10}, "weights"),
        ({a: 99.5, b: 0.5}, "weights"),
        ({a: True, b: 99}, "must be a number"),
        ({a: 50, plane.probe(): 50}, "has no version"),
    ]:
        refused(try_split(weights), 400, fragment)
    refused(http.get(f"/v2/nvcf/traffic/functions/{uuid4()}"), 404, "There is no function")

    one_version = plane.key("deploy_function", resources=[("function", f"{a.id}/{a.version_id}")])["value"]
    refused(try_split({a: 100}, headers=bearer(one_version)), 403, "do not cover")
    friend = Team(plane, scopes=["deploy_function"])
    share(a, friend.id)
    refused(try_split({a: 100}, headers=friend.headers), 404, "There is no function")

    first, second = {a: 100}, {a: 50, b: 25, c: 25}
    assert ok(try_split(first)) == {"weights": by_id(first), "previous": {}}
    for _ in range(2):
        assert ok(try_split(second)) == {"weights": by_id(second), "previous": by_id(first)}
    assert ok(http.post(f"{path}/rollback")) == {"weights": by_id(first), "previous": by_id(second)}
    assert ok(http.delete(path)) == {"weights": {}, "previous": by_id(first)}
    entries = ok(http.get("/v2/nvcf/audit", params={"limit": 3}))["entries"]
    assert [it["operation"] for it in entries] == ["remove_split", "roll_back_split", "split_traffic"]

    ok(try_split(first))
    ok(try_split(second))
    ok(http.delete(c.path), 204)
    assert ok(http.get(path))["weights"] == by_id({a: 67, b: 33})
    ok(http.delete(a.path), 204)
    assert ok(http.get(path)) == {"weights": by_id({b: 100}), "previous": None}


@pytest.mark.also_distributed
def test_weights_apply_on_http_frontends_and_to_each_call_of_a_sticky_session(request, plane):
    old = plane.probe()
    old, new = deploy_all(old, plane.probe(version_of=old), maxRequestConcurrency=4)
    by_pid = {pid: version.version_id for version in (old, new) for pid in version.pids()}
    absent, http = plane.probe(version_of=old), plane.http
    refused(try_split({absent: 100}), 400, "is INACTIVE")
    options = {"headers": call_headers(old), "timeout": DEADLINE, "trust_env": False}
    with httpx.Client(base_url=grpc_urls_of(request)[0], **options) as session:
        frontends = [
            lambda: served_by(old.call()),
            lambda: served_by(http.post(f"/v2/nvcf/pexec/functions/{old.id}")),
            lambda: served_by(http.post(f"/v2/nvcf/exec/functions/{old.id}", json={"requestBody": {}})),
            lambda: by_pid[int(ok(session.post(PID_PATH)))],
        ]
        for version in (old, new):
            ok(try_split({version: 10, absent: 90}))
            for frontend in frontends:
                until_only_version_serves(version, frontend)

        assert served_by(old.pexec()) == old.version_id
        only_old = bearer(plane.key("invoke_function", resources=[("function", f"{old.id}/{old.version_id}")])["value"])
        until(lambda: "gives no weight" in old.call(headers=only_old).text)

        ok(try_split({old: 85, new: 15}))
        for frontend in (frontends[0], frontends[3]):
            until(lambda frontend=frontend: 2 <= Counter(frontend() for _ in range(40))[new.version_id] <= 10)


def test_split_overrides_llm_session_affinity_and_routes_websockets(plane):
    models = [llm(plane, config={"routingMethod": "pulsar"})]
    models.append(llm(plane, names=("acme/tiny", "acme/next"), version_of=models[0]))
    sockets = [websocket_function(plane)]
    sockets.append(websocket_function(plane, version_of=sockets[0]))
    deploy_all(*models, *sockets, maxRequestConcurrency=2)

    by_pid = {pid: version.version_id for version in models for pid in version.pids()}

    def prompt():
        response = chat(models[0], prompt_cache_key="one session")
        ok(response)
        return by_pid[int(response.headers["x-pid"])]

    def open_socket():
        with connect_websocket(httpx.URL(plane.url), call_headers(sockets[0])) as ws:
            return json.loads(ws.recv(DEADLINE))["headers"]["nvcf-function-version-id"]

    for versions, call in ((models, prompt), (sockets, open_socket)):
        for version in reversed(versions):
            ok(try_split({version: 100}))
            until_only_version_serves(version, call)
    assert f"{models[0].id}/acme/next" not in plane.http.get("/v1/models").text
    ok(try_split(dict.fromkeys(models, 50)))
    until(lambda: len({prompt() for _ in range(4)}) == 2)


@pytest.mark.also_distributed
def test_queued_calls_follow_the_weights_and_a_version_at_zero_is_woken_but_not_waited_for(request, plane):
    old = plane.probe().deploy()
    new = plane.probe(version_of=old, inferenceUrl="/newer", environment={"BOOT_GATE": "1"})
    new.deploy(minInstances=0, maxRequestConcurrency=2)
    ok(try_split({old: 50, new: 50}))
    until(lambda: ok(old.call()) and new.instances())
    assert {served_by(old.call()) for _ in range(8)} == {old.version_id}

    ok(try_split({old: 100}))
    running = old.call_soon("/hold?tag=held", headers={"function-version-id": old.version_id})
    until(lambda: old.journal("began")[-1]["tag"] == "held")
    unnamed = f"/v2/nvcf/pexec/functions/{old.id}"
    on_grpc_port = {"headers": call_headers(old), "timeout": DEADLINE, "trust_env": False}
    queued = plane.threads.submit(plane.http.post, unnamed, content=b"x" * 1_000_000)
    session_call = plane.threads.submit(httpx.post, f"{grpc_urls_of(request)[0]}{PID_PATH}", **on_grpc_port)
    named = plane.threads.submit(old.pexec)
    old.until_queued(3)

    new.touch("boot")
    ok(try_split({new: 100}))
    old.undeploy(graceful=True)
    assert (ok(queued.result())["target"], ok(queued.result())["size"]) == ("/newer", 1_000_000)
    assert int(ok(session_call.result())) in new.pids()
    old.touch("go")
    ok(running.result())
    assert served_by(named.result()) == old.version_id


@pytest.mark.slow
@pytest.mark.also_distributed
def test_no_call_fails_when_a_version_turns_unhealthy_or_is_undeployed(plane):
    old = plane.probe()
    old, new = deploy_all(old, plane.probe(version_of=old))
    ok(try_split({old: 50, new: 50}))
    pids, done = [], threading.Event()

    def call_steadily():
        while not done.is_set():
            pids.append(int(ok(old.call("/work?seconds=0.01"))))

    def until_served_by(*versions):
        owners = [version.pids() for version in versions]

        def only_these_versions_serve():
            for caller in callers:
                assert not caller.done(), caller.exception()
            recent = set(pids[max(since, len(pids) - 30) :])
            return len(pids) > since + 30 and recent <= set().union(*owners) and all(recent & it for it in owners)

        since = len(pids)
        until(only_these_versions_serve)

    callers = [plane.threads.submit(call_steadily) for _ in range(6)]
    try:
        until_served_by(old, new)
        new.touch("sick")
        until_served_by(old)
        (new.directory / "sick").unlink()
        until_served_by(old, new)
        ok(try_split({new: 100}))
        old.undeploy()
        until(lambda: not old.pids())
        until_served_by(new)
    finally:
        done.set()
    for caller in callers:
        caller.result()
