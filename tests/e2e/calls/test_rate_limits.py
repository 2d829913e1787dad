"""Tests of rate limits on calls and on LLM tokens, across replicas and restarts."""

import json
from collections import Counter

import psutil
import pytest

from tests.support.commands import Up
from tests.support.llms import chat, llm
from tests.support.plane import CONTAINER, bearer, ok, refused
from tests.support.waiting import throughout, until


def statuses(function, count, **options):
    return Counter(call.result().status_code for call in [function.call_soon(**options) for _ in range(count)])


@pytest.mark.also_distributed
def test_a_rate_holds_exactly_over_all_replicas_until_it_is_changed(plane):
    function = plane.probe(rateLimit={"rateLimit": "100-S,7-H"}).deploy()
    assert statuses(function, 20) == {200: 7, 429: 13}
    response = function.pexec()
    refused(response, 429, "rateLimit")
    assert 3000 < int(response.headers["retry-after"]) <= 3600
    assert len(function.journal("began")) == 7

    exempt = {"rateLimit": "1-H", "exemptedNcaIds": ["nvcf-default"], "syncCheck": True}
    assert ok(plane.http.put(function.path, json={"rateLimit": exempt}))["function"]["rateLimit"] == exempt
    until(lambda: statuses(function, 4) == {200: 4})
    own = {"rateLimit": "1000-H", "perNcaIdRate": {"nvcf-default": "1-H"}}
    ok(plane.http.put(f"/v2/nvcf/ratelimit/{function.ids}", json={"rateLimit": own}), 204)
    until(lambda: statuses(function, 4) == {429: 4})
    ok(plane.http.delete(f"/v2/nvcf/ratelimit/{function.ids}"), 204)
    until(lambda: statuses(function, 4) == {200: 4})


@pytest.mark.also_distributed
def test_one_users_refused_calls_do_not_count_toward_the_accounts_limit(plane):
    function = plane.probe(rateLimit={"rateLimit": "5-H", "perUserRate": "3-H"}).deploy()
    first, second = (bearer(plane.key("invoke_function")["value"]) for _ in range(2))
    assert statuses(function, 10, headers=first) == {200: 3, 429: 7}
    assert statuses(function, 3, headers=second) == {200: 2, 429: 1}


def exhaust_limits(plane):
    """Use up one function's hourly call limit and most of another function's daily token limit.

    Return a callable that checks whether both functions still refuse calls.
    """
    function = plane.probe(rateLimit={"rateLimit": "2-H"}).deploy()
    model = llm(plane, config={"tokenRateLimit": "1000-D"}).deploy()
    assert statuses(function, 2) == {200: 2}
    usage = {"choices": [{"index": 0, "message": {}}], "usage": {"prompt_tokens": 450, "completion_tokens": 450}}
    scripted_response = {"status": 200, "headers": {"Content-Type": "application/json"}, "body": json.dumps(usage)}
    ok(chat(model, test=scripted_response))
    return lambda: (function.call().status_code, chat(model, max_tokens=500).status_code) == (429, 429)


def wait_for_counters_to_persist(are_exhausted):
    """Wait about 3 s for the rate counters to be saved, because killing the server can lose the latest counts.

    Meanwhile, assert that `are_exhausted()` stays true.

    The wait is split into three waits of one second. If the whole machine freezes for a few seconds, a single wait
    would run out while the server does nothing. With three, the server still gets the other two.
    """
    for _ in range(3):
        throughout(1, are_exhausted)


@pytest.mark.slow
def test_long_limits_survive_a_kill_and_a_stop(tmp_path):
    with Up(tmp_path) as up:
        are_exhausted = exhaust_limits(up.plane)
        wait_for_counters_to_persist(are_exhausted)
        up.kill()
        up.start()
        assert are_exhausted()
        also_exhausted = exhaust_limits(up.plane)
        up.stop()
        up.start()
        assert also_exhausted()
        assert are_exhausted()


@pytest.mark.real
def test_long_limits_survive_the_loss_of_their_owner_replica(distributed, cassandra_server):
    are_exhausted = exhaust_limits(distributed.plane)
    wait_for_counters_to_persist(are_exhausted)
    for replica in distributed.replicas["invocation"]:
        replica.kill()
        try:
            throughout(1, are_exhausted)
        finally:
            distributed.until_ready(replica.start())
        # A replica that connected only for its first call could fail to load the counters in time.
        connections = psutil.Process(replica.process.pid).net_connections()
        assert cassandra_server.port in [connection.raddr.port for connection in connections if connection.raddr]
        throughout(1, are_exhausted)
    distributed.plane.clear()


@pytest.mark.parametrize(
    "limit",
    [
        {},
        *({"rateLimit": rate} for rate in ["0-S", "5-W", "5", "5-S,6-S", "", 5]),
        {"perUserRate": "1-S", "exemptedNcaIds": ["a"]},
        {"rateLimit": "1-S", "exemptedNcaIds": ["a"], "perNcaIdRate": {"a": "2-S"}},
        {"perNcaIdRate": {f"a{n}": "1-S" for n in range(33)}},
    ],
)
def test_invalid_rate_limit_is_refused(plane, limit):
    refused(plane.http.post("/v2/nvcf/functions", json=CONTAINER | {"rateLimit": limit}), 400, "rateLimit")


@pytest.mark.also_distributed
def test_a_queued_call_that_moves_to_another_version_counts_against_its_limit(plane):
    old = plane.probe().deploy()
    running = old.call_soon("/hold")
    until(lambda: old.journal("began"))
    queued = [old.call_soon() for _ in range(3)]
    old.until_queued(3)
    new = plane.probe(version_of=old, rateLimit={"rateLimit": "1-H"}).deploy()
    old.undeploy(graceful=True)

    served, *limited = sorted((call.result() for call in queued), key=lambda it: it.status_code)
    assert ok(served)["pid"] in new.pids()
    for response in limited:
        refused(response, 429, "rateLimit")
    old.touch("go")
    ok(running.result())
