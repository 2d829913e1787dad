"""Tests of the reliability checks, using hand-written records of fault-injection runs.

A valid record must pass, and a faulty one must fail for the right reason.
"""

from dataclasses import replace

import pytest

from tests.system.drill import checker, report
from tests.system.drill.clients import read_completion
from tests.system.drill.history import (
    CONNECTION_BROKEN,
    NO_RESPONSE,
    REPORTED_ERROR,
    Action,
    Call,
    Fault,
    FetchedResult,
    History,
    InstanceCount,
    KeyCheck,
    Kind,
    Run,
    Write,
)

GOOD = Call("good", 1, 2, "gateway-1", 200, "good")
RUN = Run("good", 1, 2, "frontend-1", "east", "i-1", "steady")
KILL = Fault(Action.KILL, "invocation", frozenset({"frontend-1"}), began=10, struck=10.1, healed=11, settled=15)


def valid_history():
    return History(
        doors=("frontend-1", "frontend-2"),
        limits={"steady": 2, "rpc": 8},
        cluster_silence=20,
        sent=["good", "beside", "after"],
        calls=[GOOD, replace(GOOD, id="beside", answer="beside"), replace(GOOD, id="after", answer="after")],
        runs=[RUN, replace(RUN, call="beside"), replace(RUN, call="after", began=2, ended=3)],
        writes=[
            Write("function-a", "idle", 1, 2, 200),
            Write("function-a", "deployed", 3, 4, 200),
            Write("key-a", "made", 1, 2, 200),
            Write("key-a", None, 3, 4, 204),
        ],
        verdicts=[
            KeyCheck("key-a", "frontend-1", 4.5, True),
            *(KeyCheck("key-a", f"frontend-{n}", 5, False) for n in (1, 2)),
        ],
        faults=[KILL],
        stored={"function-a": "deployed"},
        headcounts={"function-a": InstanceCount(1, frozenset({"i-1"}), ("i-1",))},
        claimed=1,
    )


def history_plus(**more):
    history = valid_history()
    return replace(history, **{name: getattr(history, name) + items for name, items in more.items()})


def history_with(**fields):
    return replace(valid_history(), **fields)


def fault(action, role, victim, **fields):
    return replace(KILL, action=action, role=role, victims=frozenset({victim}), **fields)


def history_with_failed_call(under=KILL, began=9.5, ended=10.2, answer="It broke.", ran=True):
    """Return a made-up history of a fault-injection test, with one failed call and one fault, `under`.

    The call went through `gateway-1`. Unless `ran` is False, it then reached the instance `i-1` in the cluster `east`,
    through the `invocation` replica `frontend-1`.
    """
    runs = [replace(RUN, call="bad", began=began, ended=ended)] * ran
    history = history_plus(sent=["bad"], calls=[Call("bad", began, ended, "gateway-1", 502, answer)], runs=runs)
    return replace(history, faults=[under])


def history_with_call(under=KILL, kept=None, **fields):
    """Return the history of `history_with_failed_call`, with these fields of the call changed.

    For a call that got 202, `kept` is the status and text that each replica returns for it at the end.
    """
    history = history_with_failed_call(under)
    history.calls[-1] = replace(history.calls[-1], **fields)
    history.results = [FetchedResult("bad", frontend, *kept) for frontend in history.doors if kept]
    return history


def polled_call(under=KILL, status=200, kept=(200, "bad")):
    answer = "bad" if status == 200 else "It broke."
    return history_with_call(under, kept, kind=Kind.POLLED, request_id="r-1", status=status, answer=answer)


def failed_grpc_call(under, via="frontend-1"):
    return replace(history_with_call(under, kind=Kind.GRPC, via=via, status=REPORTED_ERROR), runs=valid_history().runs)


def loss(action, silence, lost="east", **fields):
    """Return a history in which a fault silenced the agent `east` for `silence` seconds, and a cluster was lost."""
    fields = {"silenced": "east", "silence": silence, "lost": frozenset({lost}), "removed": GONE} | fields
    return history_with(faults=[fault(action, "agent", "east", **fields)])


def unacknowledged_deletion(status=503, under=KILL, **fields):
    return replace(history_plus(writes=[Write("function-a", None, 10, 11, status)]), faults=[under], **fields)


def history_with_counts(wanted=1, listed=("i-1",), processes=("i-1",)):
    return history_with(headcounts={"function-a": InstanceCount(wanted, frozenset(listed), processes)}, claimed=wanted)


GONE = frozenset({("i-1", "east")})

VALID = {
    "nothing went wrong": valid_history(),
    "a killed frontend's call": history_with_failed_call(),
    "a call that may have been queued there": history_with_failed_call(ran=False),
    "a killed gateway's call": history_with_failed_call(fault(Action.KILL, "gateway", "gateway-1")),
    "a killed instance's call": history_with_failed_call(fault(Action.KILL, "instance", "i-1", removed=GONE)),
    "a call sent to a cluster that is cut off": history_with_failed_call(fault(Action.CUT, "agent", "east"), 12, 15),
    "a call through a stopped NATS": history_with_failed_call(
        fault(Action.STOP, "nats", "nats-1", clients=frozenset({"east"}))
    ),
    "an unacknowledged write was not made": unacknowledged_deletion(),
    "an unacknowledged write was made": unacknowledged_deletion(CONNECTION_BROKEN, stored={}),
    "a lost cluster's instance": loss(Action.LOSE, 25),
    "an agent that was down for the whole timeout": loss(Action.KILL, 21),
    "a polled call outlives its replica": polled_call(),
    "a polled call on a killed instance": polled_call(fault(Action.KILL, "instance", "i-1"), 502, (502, "It broke.")),
    "a poll at a replica that is cut off": polled_call(fault(Action.CUT, "invocation", "frontend-2"), 504),
    "a gRPC call at a killed replica": failed_grpc_call(KILL),
    "three at once where eight may run": history_with(
        runs=[replace(run, began=1, function="rpc") for run in valid_history().runs]
    ),
    "an outage says 503": history_with(faults=[fault(Action.OUTAGE, "api", "api-1", management=503)]),
}

FAULTY = {
    checker.one_outcome: {
        "no outcome": history_plus(sent=["lost"]),
        "a call that hung": history_plus(sent=["hung"], calls=[Call("hung", 10, 100, "gateway-1", NO_RESPONSE, "")]),
        "two outcomes": history_plus(calls=[GOOD]),
        "another call's response": history_with(calls=[replace(GOOD, answer="beside"), *valid_history().calls[1:]]),
        "a response with no run": history_with(runs=valid_history().runs[1:]),
        "a run from nowhere": history_plus(runs=[replace(RUN, call="ghost", began=5, ended=6)]),
        **{f"a truncated {kind} answer": history_with_call(kind=kind, status=200, answer="ba") for kind in Kind},
        "a false denial": history_with_failed_call(answer="The call did not run."),
    },
    checker.nothing_runs_twice: {
        "on two instances": history_plus(runs=[replace(RUN, instance="i-2")]),
        "a task": history_plus(task_starts=["task-a", "task-a"]),
    },
    checker.only_victim_calls_fail: {
        "before the fault": history_with_failed_call(began=5, ended=6),
        "well after the kill": history_with_failed_call(began=12, ended=13),
        "after the cut has settled": history_with_failed_call(fault(Action.CUT, "agent", "east"), 16, 17),
        "at the other frontend": history_with_failed_call(fault(Action.KILL, "invocation", "frontend-2")),
        "at the other gateway": history_with_failed_call(fault(Action.KILL, "gateway", "gateway-2"), ran=False),
        "in the other cluster": history_with_failed_call(fault(Action.CUT, "agent", "west")),
        "on another instance": history_with_failed_call(fault(Action.KILL, "instance", "i-2")),
        "on another NATS": history_with_failed_call(
            fault(Action.KILL, "nats", "nats-1", clients=frozenset({"frontend-2", "west"}))
        ),
        "in a graceful restart": history_with_failed_call(fault(Action.STOP, "invocation", "frontend-1")),
        "a polled call with its replica": polled_call(status=504),
        "a polled call with its gateway": polled_call(fault(Action.KILL, "gateway", "gateway-1"), 504),
        "a poll that finds no call": polled_call(fault(Action.CUT, "invocation", "frontend-1"), 404),
        "a gRPC call at the other replica": failed_grpc_call(KILL, via="frontend-2"),
        "a gRPC call under a gateway's fault": failed_grpc_call(fault(Action.KILL, "gateway", "gateway-1")),
        "a warm call while the store is down": history_with_failed_call(
            fault(Action.OUTAGE, "cassandra", "cassandra-1"), ran=False
        ),
    },
    checker.results_are_kept: {
        "lost after it was delivered": polled_call(fault(Action.KILL, "instance", "i-1"), kept=(504, "It is gone.")),
        "lost with a replica": polled_call(fault(Action.CUT, "invocation", "frontend-1"), 504, (504, "It is gone.")),
        "forgotten": polled_call(fault(Action.KILL, "instance", "i-1"), 502, (404, "It is unknown.")),
        "running for ever": polled_call(fault(Action.KILL, "instance", "i-1"), 504, (202, "")),
        "truncated": polled_call(kept=(200, "ba")),
        "never fetched": polled_call(kept=None),
    },
    checker.concurrency_within_limit: {
        "a third at once": history_with(
            runs=[*valid_history().runs[:2], replace(RUN, call="after", began=1.9, ended=3)]
        )
    },
    checker.writes_are_durable: {
        "all lost": history_with(stored={}),
        "the last lost": history_with(stored={"function-a": "idle"}),
        "lost behind an unacknowledged write": unacknowledged_deletion(stored={"function-a": "idle"}),
        "a deletion lost": history_with(stored={"function-a": "deployed", "key-a": "made"}),
        "never written": history_with(stored={"function-a": "deployed", "function-b": "idle"}),
    },
    checker.management_fails_only_under_fault: {
        "a 500": unacknowledged_deletion(500),
        "a 404": unacknowledged_deletion(404),
        "under no fault": unacknowledged_deletion(under=replace(KILL, began=12)),
        "in a graceful restart": unacknowledged_deletion(under=fault(Action.STOP, "api", "api-1")),
        "an outage says 500": history_with(faults=[fault(Action.OUTAGE, "api", "api-1", management=500)]),
    },
    checker.instances_survive: {
        "in an outage": history_with(faults=[fault(Action.OUTAGE, "icms", "icms-1", removed=GONE)]),
        "with its agent": history_with(faults=[fault(Action.KILL, "agent", "east", removed=GONE)]),
        "on the cluster that was not lost": loss(Action.LOSE, 25, lost="west", silenced="west"),
        "on a silent cluster that was never declared lost": history_with(
            faults=[fault(Action.KILL, "agent", "east", silenced="east", silence=25, removed=GONE)]
        ),
    },
    checker.only_silent_clusters_are_lost: {
        "an agent that was running, but slow to start": loss(Action.KILL, 9),
        "a short cut": loss(Action.CUT, 6),
        "the other cluster": loss(Action.LOSE, 25, lost="west", removed=frozenset()),
    },
    checker.no_orphans: {
        "a process with no record": history_with_counts(processes=("i-1", "i-2")),
        "a record with no process": history_with_counts(processes=()),
        "started twice": history_with_counts(processes=("i-1", "i-1")),
        "one too few": history_with_counts(wanted=2),
        "of a deleted function": history_with_counts(wanted=0, listed=()),
        "a claim": history_with(claimed=2),
    },
    checker.revoked_keys_are_refused: {
        "always accepted": history_with(verdicts=[replace(it, accepted=True) for it in valid_history().verdicts]),
        "one frontend never checked": history_with(verdicts=valid_history().verdicts[:2]),
        "accepted again": history_plus(verdicts=[KeyCheck("key-a", "frontend-2", 6, True)]),
    },
    checker.recovers: {"a traceback": history_plus(mishaps=["api-1 says: Traceback"])},
}


@pytest.mark.parametrize("history", VALID.values(), ids=VALID)
def test_valid_history_passes(history):
    assert checker.violations(history) == {}


@pytest.mark.parametrize(
    ("promise", "history"),
    [
        pytest.param(promise, history, id=f"{promise.__name__}: {name}")
        for promise, cases in FAULTY.items()
        for name, history in cases.items()
    ],
)
def test_faulty_history_breaks_only_the_expected_promise(promise, history):
    assert list(checker.violations(history)) == [promise.__doc__]
    assert f"BROKEN {promise.__doc__}" in "\n".join(report.lines(history))


def test_every_promise_has_a_faulty_history():
    assert list(FAULTY) == list(checker.PROMISES.values())


def events(*contents):
    return "".join(f'data: {{"choices": [{{"delta": {{"content": "{it}"}}}}]}}\n\n' for it in contents)


@pytest.mark.parametrize(
    ("body", "streamed", "outcome"),
    [
        ('{"choices": [{"message": {"content": "call-1"}}]}', False, (200, "call-1")),
        ('{"choices": [', False, (200, '{"choices": [')),
        (events("cal", "l-1") + "data: [DONE]\n\n", True, (200, "call-1")),
        (events("cal"), True, (200, "cal")),
        (events("cal") + 'data: {"error": "It broke."}\n\n', True, (REPORTED_ERROR, "It broke.")),
    ],
)
def test_a_completion_counts_as_whole_unless_its_client_would_see_an_error(body, streamed, outcome):
    assert read_completion(body, streamed=streamed) == outcome


def late_refusal(under):
    late = [KeyCheck("key-a", "frontend-1", 24, True), *(KeyCheck("key-a", f"frontend-{n}", 25, False) for n in (1, 2))]
    return history_with(verdicts=late, faults=[under])


@pytest.mark.parametrize(
    ("history", "mark", "measure", "seconds"),
    [
        (history_with_failed_call(ended=14.9), "met", report.TIME_TO_FAIL, 4.9),
        (history_with_failed_call(ended=15.5), "MISS", report.TIME_TO_FAIL, 5.5),
        (
            history_with_failed_call(fault(Action.CUT, "agent", "east", settled=20), 12, 15),
            "met",
            report.TIME_TO_RESUME,
            1,
        ),
        (
            history_with_failed_call(fault(Action.CUT, "agent", "east", settled=20), 17, 20, ran=False),
            "MISS",
            report.TIME_TO_RESUME,
            6,
        ),
        (loss(Action.KILL, 21), "", report.TIME_TO_REPORT, 21),
        (valid_history(), "met", report.TIME_TO_REVOKE, 0.5),
        (late_refusal(KILL), "MISS", report.TIME_TO_REVOKE, 20),
        (
            late_refusal(fault(Action.CUT, "invocation", "frontend-1", began=2)),
            "met",
            report.TIME_TO_REVOKE_WITHOUT_NOTICE,
            20,
        ),
    ],
)
def test_a_time_is_reported_against_its_target_and_a_miss_breaks_no_promise(history, mark, measure, seconds):
    assert f"{mark:<7}{measure.name}: {seconds:.1f} s" in "\n".join(report.lines(history))
    assert checker.violations(history) == {}
