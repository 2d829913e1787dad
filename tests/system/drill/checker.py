"""Checks the record of a fault-injection run against fnplane's reliability promises.

Each promise is a function that yields its violations, and the function's docstring is its label in the report. No
promise requires the machine to be fast.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from fnplane_contracts.agents import POLL_SECONDS
from tests.system.drill.history import (
    CALL_PATH,
    CONNECTION_BROKEN,
    NO_RESPONSE,
    Action,
    Call,
    Fault,
    History,
    Kind,
    Run,
    Write,
)

_DETECTION_SECONDS = (
    1.0  # A dead part may still be sent calls for this long, until its peers see its connections close.
)
_REPORT_SECONDS = POLL_SECONDS + 1  # An agent's last report may be this much older than the fault that silences it.
_SERVERS = ("cassandra", "nats", "vault")

PROMISES: dict[str, Callable[[History], Iterator[str]]] = {}


def promise(check):
    PROMISES[check.__doc__] = check
    return check


def violations(history: History) -> dict[str, list[str]]:
    """Return the violations of each reliability promise that the run broke, keyed by the promise's description."""
    return {name: found for name, check in PROMISES.items() if (found := list(check(history)))}


@promise
def one_outcome(history):
    """Check that every call has exactly one outcome: its own whole response, or a failure that its caller sees"""
    outcomes = Counter(call.id for call in history.calls if call.status != NO_RESPONSE)
    ran = {run.call for run in history.runs}
    yield from (f"{id} has {outcomes[id]} outcomes" for id in history.sent if outcomes[id] != 1)
    yield from (f"{id} ran, and nobody sent it" for id in ran - set(history.sent))
    for call in history.calls:
        if not call.failed and (call.answer != call.id or call.id not in ran):
            yield f"{call.kind} {call.id} got {call.answer!r}, and {'ran' if call.id in ran else 'never ran'}"
        if call.failed and "did not run" in call.answer and call.id in ran:
            yield f"{call.id} ran, and its caller was told that it had not"


@promise
def nothing_runs_twice(history):
    """Check that no call or task runs twice"""
    starts = Counter([*(run.call for run in history.runs), *history.task_starts])
    yield from (f"{id} ran {count} times" for id, count in starts.items() if count > 1)


@promise
def only_victim_calls_fail(history):
    """Check that a call fails only if it passed through a process that an injected fault hit"""
    runs = {run.call: run for run in history.runs}
    for call in history.calls:
        if call.failed and not any(could_affect_call(fault, call, runs.get(call.id)) for fault in history.faults):
            yield f"{call.kind} {call.id} failed {_describe_timing(history, call)}: {call.status} {call.answer}"


def could_affect_call(fault: Fault, call: Call, run: Run | None) -> bool:
    """Return whether an injected fault is an acceptable cause of a call's failure.

    It is if the call may have passed through a process that the fault hit, while the fault was in effect. Stopping a
    process gracefully must not fail any call, unless the process is a NATS server.

    `run` is the function's own record of the call, which names the processes that delivered it. It is None if the call
    never reached the function. In that case only the process that the caller connected to is known, so a fault in any
    other kind of process that carries calls is assumed to have affected the call.

    A call that got 202 must survive the death of any gateway or `invocation` replica. Its polls pass through any of
    them, and get 504 from a replica that cannot reach the instance.
    """
    if fault.role not in CALL_PATH or (fault.action is Action.STOP and fault.role != "nats"):
        return False
    is_dead = fault.action in (Action.STOP, Action.KILL)
    if call.ended < fault.began or call.began > (fault.struck + _DETECTION_SECONDS if is_dead else fault.settled):
        return False
    if call.request_id and fault.role in ("gateway", "invocation", "nats"):
        return call.status == 504 and (fault.role == "nats" or (fault.role == "invocation" and not is_dead))
    if fault.role == "gateway" or (fault.role == "invocation" and call.kind in (Kind.GRPC, Kind.GRPC_STREAMED)):
        return call.via in fault.victims
    return run is None or not (fault.victims | fault.clients).isdisjoint({run.door, run.cluster, run.instance})


@promise
def results_are_kept(history):
    """Check that every replica returns the result of a call that got 202, unless a fault hit its instance or agent"""
    runs = {run.call: run for run in history.runs}
    results = {(result.call, result.door): result for result in history.results}
    for call in (call for call in history.calls if call.request_id):
        may_be_lost = call.failed and any(
            fault.role in ("agent", "instance") and could_affect_call(fault, call, runs.get(call.id))
            for fault in history.faults
        )
        for frontend in history.doors:
            if (result := results.get((call.id, frontend))) is None:
                yield f"{frontend} was never asked for the result of {call.id}"
            elif result.answer != call.id if result.status == 200 else not (may_be_lost and result.status >= 500):
                yield f"{frontend} returns {result.status} {result.answer} for {call.id}"


@promise
def concurrency_within_limit(history):
    """Check that no instance runs more calls at once than its concurrency limit"""
    running = defaultdict(list)
    for run in sorted(history.runs, key=lambda run: run.began):
        running[run.instance] = [other for other in running[run.instance] if other.ended > run.began] + [run]
        if len(running[run.instance]) > history.limits[run.function]:
            yield f"{run.instance} ran {', '.join(it.call for it in running[run.instance])} at once"


@promise
def writes_are_durable(history):
    """Check that every change that the management API acknowledged is still stored at the end of the run"""
    # A failed write may have been applied anyway. Writes to one subject are sent one at a time, so their order is
    # known.
    possible = defaultdict(lambda: {None})
    for write in history.writes:
        possible[write.subject] = {write.value} | (set() if write.acknowledged else possible[write.subject])
    for subject in possible.keys() | history.stored.keys():
        if (value := history.stored.get(subject)) not in possible[subject]:
            yield f"{subject} is {value}, and should be {' or '.join(map(str, possible[subject]))}"


@promise
def management_fails_only_under_fault(history):
    """Check that management requests fail only during a fault, and get 503 while a service they need is down"""
    for write in history.writes:
        if not write.acknowledged and not any(_may_fail(fault, write) for fault in history.faults):
            yield f"{write.subject} failed {_describe_timing(history, write)}: {write.status} {write.answer}"
    yield from (f"{it.management} after {it}" for it in history.faults if it.management not in (None, 503))


def _may_fail(fault: Fault, write: Write) -> bool:
    is_graceful = fault.action is Action.STOP and fault.role not in _SERVERS
    return (
        write.status in (CONNECTION_BROKEN, 502, 503) and not is_graceful and fault.overlaps(write.began, write.ended)
    )


@promise
def instances_survive(history):
    """Check that an instance is removed only if a fault hit it or its cluster was lost"""
    for fault in history.faults:
        for instance, cluster in fault.removed:
            if instance not in fault.victims and cluster not in fault.lost:
                yield f"{instance} was removed after {fault}"


@promise
def only_silent_clusters_are_lost(history):
    """Check that a cluster is declared lost only if its agent could not report for the whole timeout"""
    for fault in history.faults:
        for cluster in fault.lost:
            silence = fault.silence if cluster == fault.silenced else 0
            if silence + _REPORT_SECONDS < history.cluster_silence:
                yield f"{cluster} was lost after {fault}, which silenced it for {silence:.1f} s"


@promise
def no_orphans(history):
    """Check that each desired instance has one record, one process and one capacity allocation, with none extra"""
    for function, count in history.headcounts.items():
        if count.wanted != len(count.listed) or sorted(count.listed) != sorted(count.processes):
            yield f"{function} wants {count.wanted}, lists {sorted(count.listed)} and runs {sorted(count.processes)}"
    if history.claimed != (wanted := sum(count.wanted for count in history.headcounts.values())):
        yield f"the clusters have allocated {history.claimed}, and {wanted} are wanted"


@promise
def revoked_keys_are_refused(history):
    """Check that every `invocation` replica eventually refuses a revoked API key, and keeps refusing it"""
    results = defaultdict(list)
    for key_check in sorted(history.verdicts, key=lambda key_check: key_check.asked):
        results[key_check.key, key_check.door].append(key_check.accepted)
    for key in (revocation.subject for revocation in history.revocations):
        for frontend in history.doors:
            if all(accepted := results[key, frontend]):
                yield f"{frontend} never refused {key}"
            elif any(accepted[accepted.index(False) :]):
                yield f"{frontend} accepted {key} after refusing it"


@promise
def recovers(history):
    """Check that the control plane recovers from every fault by itself, and logs no traceback"""
    yield from history.mishaps


def _describe_timing(history: History, request: Call | Write) -> str:
    for fault in history.faults:
        if fault.overlaps(request.began, request.ended):
            return f"when sent {request.began - fault.began:.1f} s into `{fault}`"
    return "under no fault"
