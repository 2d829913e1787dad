"""Tests of fair queueing, priorities and rate limits when two accounts call one function."""

import pytest

from tests.support.commands import Up
from tests.support.llms import chat, llm
from tests.support.plane import ok, refused
from tests.support.sharing import share, until_call_status
from tests.support.teams import CALLER_SCOPES, Team
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def share_with_two_tenants(function):
    tenants = [Team(function.plane, scopes=CALLER_SCOPES) for _ in range(2)]
    share(function, *(tenant.id for tenant in tenants))
    until_call_status(200, function, tenants[0].headers)
    return function, *tenants


def start_held_calls(function, tenant, tag, count=1, gate="go"):
    """Start calls that keep running until the file `gate` exists in the function's directory. Return their futures."""
    return [
        function.call_soon("/hold", params={"tag": tag, "gate": gate}, headers=tenant.headers) for _ in range(count)
    ]


def tags(function):
    return [entry["tag"] for entry in function.journal("began") if entry["tag"]]


@pytest.mark.also_distributed
def test_a_backlog_does_not_starve_another_account(plane):
    function, greedy, modest = share_with_two_tenants(plane.probe().deploy())
    backlog, few = [f"greedy-{number}" for number in range(41)], ["modest-0", "modest-1"]
    calls = [call for name in backlog for call in start_held_calls(function, greedy, name, gate=name)]
    function.until_queued(40)
    calls += [call for name in few for call in start_held_calls(function, modest, name, gate=name)]
    # End the first calls one at a time. Otherwise one replica could run many while the other waits for the CPU.
    for turn in range(12):
        (running,) = until(lambda turn=turn: tags(function)[turn:])
        function.until_queued(42 - turn)
        function.touch(running)
    for name in backlog + few:
        function.touch(name)
    assert {call.result().status_code for call in calls} == {200}
    assert set(few) <= set(tags(function)[:12])


def test_full_queue_evicts_a_call_of_the_busiest_account_for_another_account(tmp_path):
    with Up(tmp_path, max_queued_calls=4) as up:
        function, greedy, modest = share_with_two_tenants(up.plane.probe().deploy())
        backlog = start_held_calls(function, greedy, "greedy")
        until(lambda: tags(function))  # Until the first call has its slot, it may take up a place in the queue.
        backlog += start_held_calls(function, greedy, "greedy", 4)
        function.until_queued(4)
        refused(function.call(headers=greedy.headers), 429, "FNPLANE_MAX_QUEUED_CALLS")
        (admitted,) = start_held_calls(function, modest, "modest")
        (evicted,) = until(lambda: [call.result() for call in backlog if call.done()])
        refused(evicted, 429, "did not run")
        assert evicted.headers["retry-after"]
        function.touch("go")
        ok(admitted.result())
        assert sorted(call.result().status_code for call in backlog) == [200, 200, 200, 200, 429]
        assert tags(function) == ["greedy", "greedy", "modest", "greedy", "greedy"]
        up.stop()


def test_an_accounts_priority_puts_it_ahead_of_those_that_came_first(plane):
    function, usual, favoured = share_with_two_tenants(llm(plane).deploy())
    priority = {"defaultPriority": 5, "perAccountPriority": {favoured.id: 0}}
    ok(plane.http.put(function.path, json={"llmInvocationConfig": {"priority": priority}}))

    def start_chats(tenant, tag, count):
        fields = {"user": tag, "test": {"hold": "head"}}
        return [plane.threads.submit(chat, function, tenant.headers, **fields) for _ in range(count)]

    calls = start_chats(usual, "usual", 7)
    function.until_queued(6)
    calls += start_chats(favoured, "favoured", 3)
    function.until_queued(9)
    function.touch("go")
    assert {call.result().status_code for call in calls} == {200}
    assert "favoured" not in tags(function)[6:]


@pytest.mark.also_distributed
def test_each_account_has_its_own_rate(plane):
    function, usual, named = share_with_two_tenants(plane.probe().deploy())
    limit = {"rateLimit": "2-H", "perNcaIdRate": {named.id: "4-H"}, "exemptedNcaIds": ["nvcf-default"]}
    limited = plane.probe(version_of=function, rateLimit=limit).deploy()
    for headers, allowed in [(usual.headers, 2), (named.headers, 4), ({}, 6)]:
        assert [limited.pexec(headers=headers).status_code for _ in range(6)] == [200] * allowed + [429] * (6 - allowed)
