"""The rules of a workload's slots: which to fill, which to empty, and when a failed one is tried again."""

from collections.abc import Iterator, Set
from datetime import datetime, timedelta
from itertools import chain, count, islice

from fnplane_core.clients.agent_link import Report
from fnplane_core.clients.icms import InstanceView, WorkloadView
from fnplane_core.loops import backoff
from fnplane_core.workloads import Failure, InstanceState
from fnplane_icms.fleet.store import Instance, Workload

_PROVEN_AFTER = timedelta(seconds=10)
_QUICK_CRASHES_FORGIVEN = 3
_FAILURES_FORGOTTEN_AFTER = timedelta(minutes=10)
_STOP_FIRST = [InstanceState.PENDING, InstanceState.STARTING, InstanceState.UNHEALTHY, InstanceState.RUNNING]


def surplus(workload: Workload, instances: list[Instance], busy: Set[str]) -> list[Instance]:
    """Those to stop: first the ones that serve nobody yet, then idle ones, and among equals the youngest."""
    counted = [instance for instance in instances if instance.counts]
    counted.sort(key=lambda it: (_STOP_FIRST.index(it.state), it.id in busy, -it.created_at.timestamp(), -it.slot))
    return counted[: max(0, len(counted) - workload.wanted)]


def successors(workload: Workload, instances: list[Instance], now: datetime) -> Iterator[Instance]:
    """The records that would fill the missing slots. One whose `retry_at` is still to come must wait for it."""
    ended = (_successor(instance, now) for instance in instances if instance.state is InstanceState.ENDED)
    # Slots that have been failing come first, or a fresh slot would be a way round the back-off.
    reused = sorted(ended, key=lambda instance: (instance.failure is None, instance.slot))
    used = {instance.slot for instance in instances}
    fresh = (
        Instance(workload_id=workload.id, slot=slot, created_at=now, updated_at=now)
        for slot in count()
        if slot not in used
    )
    missing = workload.wanted - sum(instance.counts for instance in instances)
    return islice(chain(reused, fresh), max(0, missing))


def _successor(ended: Instance, now: datetime) -> Instance:
    if now - ended.updated_at > _FAILURES_FORGOTTEN_AFTER:
        ended = ended.changed(failure=None, failures=0, retry_at=None)
    return ended.changed(
        generation=ended.generation + 1, state=InstanceState.PENDING, created_at=now, updated_at=now, ready_at=None
    )


def must_wait(successor: Instance, now: datetime) -> bool:
    return successor.retry_at is not None and successor.retry_at > now


def after_report(instance: Instance, report: Report, now: datetime) -> Instance:
    """An instance never goes back: a late or repeated report changes nothing."""
    state = report.state
    stopping = instance.state is InstanceState.TERMINATING
    if (
        state in (instance.state, InstanceState.PENDING)
        or instance.state is InstanceState.ENDED
        or (stopping and state is not InstanceState.ENDED)
        or (state is InstanceState.STARTING and instance.ready_at)
    ):
        return instance
    instance = instance.changed(state=state, updated_at=now)
    if state is InstanceState.RUNNING:
        return instance.changed(ready_at=instance.ready_at or now, failure=None, retry_at=None)
    if state is not InstanceState.ENDED:
        return instance
    if stopping or report.failure is None:
        return instance.changed(failure=None, failures=0, retry_at=None)
    proven = instance.ready_at is not None and now - instance.ready_at >= _PROVEN_AFTER
    failures = 1 if proven else instance.failures + 1
    # One that had been healthy is replaced at once, unless dying just after starting has become a habit.
    strikes = failures - _QUICK_CRASHES_FORGIVEN if instance.ready_at else failures
    retry_at = now + timedelta(seconds=backoff(strikes, first=1, most=60)) if strikes > 0 else None
    return instance.changed(failure=report.failure, failures=failures, retry_at=retry_at)


def view(workload: Workload, instances: list[Instance], now: datetime) -> WorkloadView:
    assert workload.spec
    counted = [instance for instance in instances if instance.counts]
    # Past the slots that have a history, one fresh slot speaks for all.
    coming = list(islice(successors(workload, instances, now), len(instances) + 1))
    wanted = counted + coming
    unplaced = workload.unplaced if coming else None
    failures = [instance.failure for instance in wanted if instance.failure]
    can_start = not unplaced and not all(must_wait(instance, now) for instance in coming)
    return WorkloadView(
        id=workload.id,
        spec=workload.spec,
        wanted=workload.wanted,
        removed=workload.removed,
        instances=[
            InstanceView.model_validate(instance, from_attributes=True)
            for instance in instances
            if instance.state is not InstanceState.ENDED
        ],
        failure=failures[0] if failures else Failure(cause=unplaced) if unplaced else None,
        all_failed=bool(wanted) and (all(it.retry_at for it in wanted) or (workload.hopeless and not counted)),
        stalled=bool(coming) and not counted and not can_start,
        blocked=_failing(counted) + (workload.wanted - len(counted) if unplaced else _failing(coming)),
        steady_seconds=(now - workload.scaled_at).total_seconds() if workload.scaled_at else None,
    )


def _failing(instances: list[Instance]) -> int:
    return sum(instance.retry_at is not None for instance in instances)
