"""Tests that the checker passes each valid history, and fails each faulty one for the right reason."""

from dataclasses import replace

import pytest

from tests.drill import checker, report
from tests.drill.history import BROKEN, UNANSWERED, Action, Call, Fault, Headcount, History, Run, Verdict, Write

GOOD = Call("good", 1, 2, "gateway-1", 200, "good")
RUN = Run("good", 1, 2, "frontend-1", "east", "i-1")
KILL = Fault(Action.KILL, "invocation", frozenset({"frontend-1"}), began=10, struck=10.1, healed=11, settled=15)


def sound():
    return History(
        doors=("frontend-1", "frontend-2"),
        limit=2,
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
            Verdict("key-a", "frontend-1", 4.5, True),
            *(Verdict("key-a", f"frontend-{n}", 5, False) for n in (1, 2)),
        ],
        faults=[KILL],
        stored={"function-a": "deployed"},
        headcounts={"function-a": Headcount(1, frozenset({"i-1"}), ("i-1",))},
        claimed=1,
    )


def adding(**more):
    history = sound()
    return replace(history, **{name: getattr(history, name) + items for name, items in more.items()})


def having(**fields):
    return replace(sound(), **fields)


def fault(action, role, victim, **fields):
    return replace(KILL, action=action, role=role, victims=frozenset({victim}), **fields)


def failure(under=KILL, began=9.5, ended=10.2, answer="It broke.", ran=True):
    """Return a history with one failed call, which went through gateway-1, frontend-1, east and i-1."""
    runs = [replace(RUN, call="bad", began=began, ended=ended)] * ran
    history = adding(sent=["bad"], calls=[Call("bad", began, ended, "gateway-1", 502, answer)], runs=runs)
    return replace(history, faults=[under])


def doubtful_deletion(status=503, under=KILL, **fields):
    return replace(adding(writes=[Write("function-a", None, 10, 11, status)]), faults=[under], **fields)


def counting(wanted=1, listed=("i-1",), processes=("i-1",)):
    return having(headcounts={"function-a": Headcount(wanted, frozenset(listed), processes)}, claimed=wanted)


GONE = frozenset({("i-1", "east")})

SOUND = {
    "nothing went wrong": sound(),
    "a killed frontend's call": failure(),
    "a call that may have been queued there": failure(ran=False),
    "a killed gateway's call": failure(fault(Action.KILL, "gateway", "gateway-1")),
    "a killed instance's call": failure(fault(Action.KILL, "instance", "i-1", removed=GONE)),
    "a call sent to a cluster that is cut off": failure(fault(Action.CUT, "agent", "east"), 12, 15),
    "a call through a stopped NATS": failure(fault(Action.STOP, "nats", "nats-1", clients=frozenset({"east"}))),
    "an unacknowledged write was not made": doubtful_deletion(),
    "an unacknowledged write was made": doubtful_deletion(BROKEN, stored={}),
    "a lost cluster's instance": having(faults=[fault(Action.LOSE, "agent", "east", removed=GONE)]),
    "an outage says 503": having(faults=[fault(Action.OUTAGE, "api", "api-1", management=503)]),
}

DOCTORED = {
    checker.one_outcome: {
        "no outcome": adding(sent=["lost"]),
        "a call that hung": adding(sent=["hung"], calls=[Call("hung", 10, 100, "gateway-1", UNANSWERED, "")]),
        "two outcomes": adding(calls=[GOOD]),
        "another call's response": having(calls=[replace(GOOD, answer="beside"), *sound().calls[1:]]),
        "a response with no run": having(runs=sound().runs[1:]),
        "a run from nowhere": adding(runs=[replace(RUN, call="ghost", began=5, ended=6)]),
        "a false denial": failure(answer="The call did not run."),
    },
    checker.none_twice: {
        "on two instances": adding(runs=[replace(RUN, instance="i-2")]),
        "a task": adding(task_starts=["task-a", "task-a"]),
    },
    checker.only_the_victims_calls: {
        "before the fault": failure(began=5, ended=6),
        "well after the kill": failure(began=12, ended=13),
        "after the cut has settled": failure(fault(Action.CUT, "agent", "east"), 16, 17),
        "at the other frontend": failure(fault(Action.KILL, "invocation", "frontend-2")),
        "at the other gateway": failure(fault(Action.KILL, "gateway", "gateway-2"), ran=False),
        "in the other cluster": failure(fault(Action.CUT, "agent", "west")),
        "on another instance": failure(fault(Action.KILL, "instance", "i-2")),
        "on another NATS": failure(fault(Action.KILL, "nats", "nats-1", clients=frozenset({"frontend-2", "west"}))),
        "in a graceful restart": failure(fault(Action.STOP, "invocation", "frontend-1")),
        "a warm call while the store is down": failure(fault(Action.OUTAGE, "cassandra", "cassandra-1"), ran=False),
    },
    checker.within_the_limit: {
        "a third at once": having(runs=[*sound().runs[:2], replace(RUN, call="after", began=1.9, ended=3)])
    },
    checker.writes_stay: {
        "all lost": having(stored={}),
        "the last lost": having(stored={"function-a": "idle"}),
        "lost behind an unacknowledged write": doubtful_deletion(stored={"function-a": "idle"}),
        "a deletion lost": having(stored={"function-a": "deployed", "key-a": "made"}),
        "never written": having(stored={"function-a": "deployed", "function-b": "idle"}),
    },
    checker.management_says_so: {
        "a 500": doubtful_deletion(500),
        "a 404": doubtful_deletion(404),
        "under no fault": doubtful_deletion(under=replace(KILL, began=12)),
        "in a graceful restart": doubtful_deletion(under=fault(Action.STOP, "api", "api-1")),
        "an outage says 500": having(faults=[fault(Action.OUTAGE, "api", "api-1", management=500)]),
    },
    checker.instances_stay: {
        "in an outage": having(faults=[fault(Action.OUTAGE, "icms", "icms-1", removed=GONE)]),
        "with its agent": having(faults=[fault(Action.KILL, "agent", "east", removed=GONE)]),
        "on the cluster that was not lost": having(faults=[fault(Action.LOSE, "agent", "west", removed=GONE)]),
    },
    checker.no_orphans: {
        "a process with no record": counting(processes=("i-1", "i-2")),
        "a record with no process": counting(processes=()),
        "started twice": counting(processes=("i-1", "i-1")),
        "one too few": counting(wanted=2),
        "of a deleted function": counting(wanted=0, listed=()),
        "a claim": having(claimed=2),
    },
    checker.revoked_keys_are_refused: {
        "always accepted": having(verdicts=[replace(it, accepted=True) for it in sound().verdicts]),
        "one frontend never checked": having(verdicts=sound().verdicts[:2]),
        "accepted again": adding(verdicts=[Verdict("key-a", "frontend-2", 6, True)]),
    },
    checker.recovers: {"a traceback": adding(mishaps=["api-1 says: Traceback"])},
}


@pytest.mark.parametrize("history", SOUND.values(), ids=SOUND)
def test_a_sound_history_passes(history):
    assert checker.broken(history) == {}


@pytest.mark.parametrize(
    ("promise", "history"),
    [
        pytest.param(promise, history, id=f"{promise.__name__}: {name}")
        for promise, cases in DOCTORED.items()
        for name, history in cases.items()
    ],
)
def test_a_doctored_history_breaks_that_promise_alone(promise, history):
    assert list(checker.broken(history)) == [promise.__doc__]
    assert f"BROKEN {promise.__doc__}" in "\n".join(report.lines(history))


def test_every_promise_is_shown_to_be_breakable():
    assert list(DOCTORED) == list(checker.PROMISES.values())


def late_refusal(under):
    late = [Verdict("key-a", "frontend-1", 24, True), *(Verdict("key-a", f"frontend-{n}", 25, False) for n in (1, 2))]
    return having(verdicts=late, faults=[under])


@pytest.mark.parametrize(
    ("history", "mark", "measure", "seconds"),
    [
        (failure(ended=14.9), "met", report.FAILS, 4.9),
        (failure(ended=15.5), "MISS", report.FAILS, 5.5),
        (failure(fault(Action.CUT, "agent", "east", settled=20), 12, 15), "met", report.RESUMES, 1),
        (failure(fault(Action.CUT, "agent", "east", settled=20), 17, 20, ran=False), "MISS", report.RESUMES, 6),
        (sound(), "met", report.REVOKES, 0.5),
        (late_refusal(KILL), "MISS", report.REVOKES, 20),
        (late_refusal(fault(Action.CUT, "invocation", "frontend-1", began=2)), "met", report.REVOKES_UNHEARD, 20),
    ],
)
def test_a_time_is_reported_against_its_target_and_a_miss_breaks_no_promise(history, mark, measure, seconds):
    assert f"{mark:<7}{measure.name}: {seconds:.1f} s" in "\n".join(report.lines(history))
    assert checker.broken(history) == {}
