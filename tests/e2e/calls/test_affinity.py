"""Tests that the calls of a session return to the instance that gave its id."""

import os
import re
import signal

import httpx2 as httpx
import pytest

from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.waiting import DEADLINE, until
from tests.support.web import seen_headers, web_probe

MCP = "mcp-session-id"
PAIR = {"minInstances": 2, "maxInstances": 2, "maxRequestConcurrency": 8}


def hold_sessions(function, count, response_header, value="s1"):
    """Start sessions until `count` instances have one. Return the header that each instance's pid answered with."""
    sessions = {}

    def start():  # Calls at the same time go to different instances.
        no_jar = {"cookie": "a=b"}
        calls = [function.call_soon(params={response_header: value}, headers=no_jar) for _ in range(8)]
        sessions.update({ok(it.result())["pid"]: it.result().headers[response_header] for it in calls})
        return len(sessions) == count

    until(start)
    function.plane.http.cookies.clear()
    return sessions


def assert_returns(function, sessions, name, received):
    for _ in range(4):
        for pid, value in sessions.items():
            response = function.call(headers={name: value})
            assert (ok(response)["pid"], seen_headers(response).get(name)) == (pid, received)


@pytest.mark.slow
@pytest.mark.also_distributed
def test_mcp_sessions_return_to_their_instance_until_it_is_gone(plane):
    function = web_probe(plane).deploy(**PAIR)
    sessions = hold_sessions(function, 2, MCP)
    assert_returns(function, sessions, MCP, "s1")

    pid, session = sessions.popitem()
    assert function.call(params={"status": 400}, headers={MCP: session}).status_code == 400
    os.kill(pid, signal.SIGKILL)
    until(lambda: function.call(params={"status": 400}, headers={MCP: session}).status_code == 404)
    assert ok(function.call(headers={MCP: session}))["pid"] != pid  # A server with shared sessions can go on.


@pytest.mark.real
def test_a_new_replica_routes_a_session_that_it_has_never_seen(distributed, extra_replica):
    function = web_probe(distributed.plane).deploy(**PAIR)
    sessions = hold_sessions(function, 2, MCP)
    distributed.until_ready(replica := extra_replica("invocation"))
    for pid, session in sessions.items():
        headers = bearer(distributed.plane.token) | {"function-id": function.id, MCP: session}
        assert ok(httpx.get(replica.url, headers=headers, trust_env=False, timeout=DEADLINE))["pid"] == pid


@pytest.mark.real
def test_sessions_wait_for_their_instances_while_the_agent_restarts(distributed):
    function = web_probe(distributed.plane).deploy(**PAIR)
    sessions = hold_sessions(function, 2, MCP)
    distributed.agent.kill()
    distributed.agent.start().until_output_matches("has started")
    assert_returns(function, sessions, MCP, "s1")
    distributed.plane.clear()


@pytest.mark.slow
@pytest.mark.also_distributed
def test_a_session_outlasts_a_traffic_split_and_is_served_while_its_instance_drains(plane):
    old = web_probe(plane).deploy(maxRequestConcurrency=8)
    sessions = hold_sessions(old, 1, MCP)
    ((pid, session),) = sessions.items()
    new = web_probe(plane, version_of=old).deploy()
    ok(plane.http.put(f"/v2/nvcf/traffic/functions/{old.id}", json={"weights": {new.version_id: 100}}))
    until(lambda: all(ok(old.call())["pid"] != pid for _ in range(4)))
    assert_returns(old, sessions, MCP, "s1")
    assert ok(old.call(headers={MCP: session, "function-version-id": new.version_id}))["pid"] != pid

    stream = old.call_soon(params={"hold": "go"}, headers={MCP: session})
    until(lambda: old.journal("began"))
    old.undeploy()
    until(lambda: old.instances("TERMINATING"))
    assert_returns(old, sessions, MCP, "s1")
    old.touch("go")
    assert ok(stream.result())["pid"] == pid
    until(lambda: not old.pids())
    assert ok(old.call(headers={MCP: session}))["pid"] in new.pids()


def test_the_202_for_an_mcp_notification_is_not_stored(plane):
    function = web_probe(plane).deploy()
    ok(function.poll(function.call(params={"status": 202})))
    assert function.poll(function.call(params={"status": 202}, headers={MCP: "s1"})).status_code == 404


def test_a_session_id_reaches_no_other_function_and_no_forbidden_version(plane):
    first, other = web_probe(plane).deploy(), web_probe(plane).deploy()
    second = web_probe(plane, version_of=first).deploy()
    version = {"function-version-id": first.version_id}
    session = first.call(params={MCP: "s1"}, headers=version).headers[MCP]
    assert ok(other.call(headers={MCP: session}))["pid"] in other.pids()
    key = plane.key("invoke_function", resources=[("function", f"{first.id}/{second.version_id}")])["value"]
    assert ok(first.call(headers={MCP: session} | bearer(key)))["pid"] in second.pids()


@pytest.mark.also_distributed
def test_a_function_can_name_a_header_whose_ids_either_side_chooses(plane):
    function = web_probe(plane, sessionAffinity={"header": "X-Room"}).deploy(**PAIR)
    assert function.registered["sessionAffinity"] == {"header": "X-Room"}
    assert_returns(function, hold_sessions(function, 2, "x-room"), "x-room", "s1")

    def pids_by_room():
        return [ok(function.call(headers={"x-room": f"room-{number}"}))["pid"] for number in range(24)]

    until(lambda: len(set(pids := pids_by_room())) == 2 and pids == pids_by_room())
    assert function.call(params={"x-room": "mine"}, headers={"x-room": "mine"}).headers["x-room"] == "mine"


@pytest.mark.also_distributed
def test_a_function_can_name_a_cookie_that_either_side_sets(plane):
    function = web_probe(plane, sessionAffinity={"cookie": "sid"}).deploy(**PAIR)

    def cookies(value):
        sessions = hold_sessions(function, 2, "set-cookie", value)
        return {pid: "a=b; " + re.search("sid=[^;]*", line)[0] for pid, line in sessions.items()}

    assert_returns(function, cookies('sid="s 1"; HttpOnly'), "cookie", 'a=b; sid="s 1"')
    assert_returns(function, cookies("other=1"), "cookie", "a=b")
    plane.http.cookies.clear()


@pytest.mark.parametrize(
    ("affinity", "reason"),
    [
        ({}, "needs either header or cookie"),
        ({"header": "a", "cookie": "b"}, "needs either header or cookie"),
        ({"header": "a b"}, "sessionAffinity.header"),
        ({"header": "Authorization"}, "cannot hold a session"),
        ({"header": "NVCF_REQID"}, "cannot hold a session"),
        ({"cookie": "fnplane-token"}, "reserved for fnplane"),
    ],
)
def test_an_unusable_affinity_is_refused(plane, affinity, reason):
    refused(plane.http.post("/v2/nvcf/functions", json=CONTAINER | {"sessionAffinity": affinity}), 400, reason)
