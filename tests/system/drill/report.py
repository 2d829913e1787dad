"""Formats the report of a fault-injection run.

The report shows how many calls and writes failed in each fault, the recovery times against their targets, and which
reliability promises held.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tests.system.drill import checker
from tests.system.drill.history import Action, Call, Fault, History, Kind, Write
from tests.system.drill.workloads import HTTP

_VIOLATIONS_SHOWN = 8


class Measure(NamedTuple):
    name: str
    target: float | None


TIME_TO_FAIL = Measure("A killed part's calls have failed", 5)
TIME_TO_RESUME = Measure("Calls resume on every path, once NATS or a cluster is back", 5)
TIME_TO_AVOID = Measure("The last failing call is sent, once a part is paused or cut off", None)
TIME_TO_REPLACE = Measure("A lost cluster's instances run elsewhere", None)
TIME_TO_REPORT = Measure("An agent is silent, when it restarts", None)
TIME_TO_REVOKE = Measure("A revoked key is last accepted", 2)
TIME_TO_REVOKE_WITHOUT_NOTICE = Measure("The same, if the message may be lost", 30)


def times(history: History) -> dict[Measure, list[tuple[float, str]]]:
    """Return the durations that a fault-injection run measured, such as how long calls took to resume.

    The result has one list for each kind of duration. Each item is a pair: the seconds, and the name of the fault or
    revoked API key that was measured.
    """
    samples = {
        measure: []
        for measure in (
            TIME_TO_FAIL,
            TIME_TO_RESUME,
            TIME_TO_AVOID,
            TIME_TO_REPLACE,
            TIME_TO_REPORT,
            TIME_TO_REVOKE,
            TIME_TO_REVOKE_WITHOUT_NOTICE,
        )
    }
    for measure, seconds, cause in (*_times_of_faults(history), *_times_of_keys(history)):
        samples[measure].append((max(0, seconds), cause))
    return samples


def _times_of_faults(history: History) -> Iterator[tuple[Measure, float, str]]:
    for fault in history.faults:
        failed = _failed_calls(history, fault)
        if fault.action is Action.KILL and failed:
            yield TIME_TO_FAIL, max(call.ended for call in failed) - fault.began, str(fault)
        if fault.action in (Action.PAUSE, Action.CUT, Action.LOSE) and failed:
            yield TIME_TO_AVOID, max(call.began for call in failed) - fault.began, str(fault)
        if fault.role == "nats" or (fault.role == "agent" and fault.action in (Action.PAUSE, Action.CUT)):
            yield TIME_TO_RESUME, _resumed_at(history, fault, failed) - fault.healed, str(fault)
        if fault.silenced and fault.action in (Action.STOP, Action.KILL, Action.OUTAGE):
            yield TIME_TO_REPORT, fault.silence, str(fault)
        if fault.replaced:
            yield TIME_TO_REPLACE, fault.replaced - fault.began, str(fault)


def _resumed_at(history: History, fault: Fault, failed: list[Call]) -> float:
    """Return the time by which calls worked again after a fault.

    By then the last failing call had been sent, a call of each kind had started, and every replica had reached every
    instance of the HTTP function. The other functions get too few calls to time each of their instances.
    """
    kinds, first = {call.id: call.kind for call in history.calls}, {}
    for run in sorted(history.runs, key=lambda run: run.began):
        if fault.healed <= run.began <= fault.settled:
            first.setdefault(kinds.get(run.call), run.began)
            if run.function == HTTP.name:
                first.setdefault((run.door, run.instance), run.began)
    return max([*first.values(), *(call.began for call in failed)], default=fault.settled)


def _times_of_keys(history: History) -> Iterator[tuple[Measure, float, str]]:
    accepted = defaultdict(list)
    for key_check in history.verdicts:
        accepted[key_check.key] += [key_check.asked] * key_check.accepted
    for revocation in history.revocations:
        last = max(accepted[revocation.subject], default=revocation.ended)
        if not any(_silences_apikeys(it) and it.overlaps(revocation.ended, last) for it in history.faults):
            lossy = [it for it in history.faults if _may_lose_notice(it, revocation)]
            cause = str(lossy[0]) if lossy else revocation.subject
            yield TIME_TO_REVOKE_WITHOUT_NOTICE if lossy else TIME_TO_REVOKE, last - revocation.ended, cause


def _silences_apikeys(fault: Fault) -> bool:
    return fault.action is Action.OUTAGE and fault.role in ("apikeys", "cassandra")


def _may_lose_notice(fault: Fault, revocation: Write) -> bool:
    is_unlinked = fault.role in ("apikeys", "invocation") and fault.action in (Action.PAUSE, Action.CUT)
    return (fault.role == "nats" or is_unlinked) and fault.overlaps(revocation.began, revocation.ended)


def _failed_calls(history: History, fault: Fault) -> list[Call]:
    """Return the failed calls that ended between the start of this fault and the start of the next."""
    until = min((other.began for other in history.faults if other.began > fault.began), default=math.inf)
    return [call for call in history.calls if call.failed and fault.began <= call.ended < until]


def lines(history: History) -> Iterator[str]:
    yield f"{'Fault':<52}{'seconds':>8}{'calls':>7}{'failed':>7}{'writes':>8}{'failed':>7}"
    for fault in history.faults:
        calls = sum(fault.began <= call.began <= fault.settled for call in history.calls)
        writes = [not it.acknowledged for it in history.writes if fault.overlaps(it.began, it.ended)]
        counts = f"{calls:>7}{len(_failed_calls(history, fault)):>7}{len(writes):>8}{sum(writes):>7}"
        yield f"{fault!s:<52.52}{fault.settled - fault.began:>8.1f}{counts}"
    yield (
        f"\n{len(history.faults)} faults; {len(history.calls)} calls, {sum(it.failed for it in history.calls)} failed; "
        f"{len(history.writes)} writes, {sum(not it.acknowledged for it in history.writes)} failed; "
        f"{len(history.revocations)} keys revoked. The drill itself was held up for {history.stall:.1f} s at most.\n"
    )
    for kind in Kind:
        calls = [call for call in history.calls if call.kind is kind]
        polled = f", {count} got 202" if (count := sum(bool(call.request_id) for call in calls)) else ""
        yield f"{'':<7}{len(calls)} {kind} calls: {sum(call.failed for call in calls)} failed{polled}"
    yield from (f"{'':<7}{name} was lost after {fault}" for fault in history.faults for name in fault.lost)
    yield ""
    for measure, samples in times(history).items():
        if samples:
            worst, cause = max(samples)
            mark = "" if measure.target is None else "met" if worst <= measure.target else "MISS"
            target = f" (target {measure.target} s)" if measure.target else ""
            yield f"{mark:<7}{measure.name}: {worst:.1f} s{target}, the worst of {len(samples)}, in {cause}"
    yield ""
    broken = checker.violations(history)
    for name in checker.PROMISES:
        yield f"BROKEN {name}, {len(broken[name])} times" if name in broken else f"kept   {name}"
        yield from (f"         {violation}" for violation in broken.get(name, ())[:_VIOLATIONS_SHOWN])
