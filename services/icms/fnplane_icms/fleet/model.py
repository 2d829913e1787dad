"""Pure functions that decide which instances to create, which to stop, and when to retry after a failure.

They act on a workload, which is a group of identical instances. Each instance has a numbered position in its workload,
and its replacement gets the same position. Failures are counted for each position, and the count decides how long the
next replacement must wait. The code calls a position a `slot`, which is unrelated to the slots that hold calls.
"""

from collections.abc import Iterator, Set
from datetime import datetime, timedelta
from itertools import chain, count, islice

from fnplane_contracts.agents import PROBE_FAILED, InstanceReport, MaintenanceMode, RuntimeEvent
from fnplane_contracts.fleet import InstanceView, WorkloadView
from fnplane_contracts.readiness import StartOutcome
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.loops import backoff
from fnplane_icms.fleet import restarts
from fnplane_icms.fleet.store import Displacement, InstanceRecord, Workload
from fnplane_icms.inventory.store import Cluster

_STABLE_AFTER = timedelta(seconds=10)
_CRASHES_BEFORE_BACKOFF = 3
_FAILURE_RESET_AFTER = timedelta(minutes=10)
_MAX_BACKOFF_SECONDS = 60
_MAX_CLUSTERS_TRIED = 3
_STOP_ORDER = [InstanceState.PENDING, InstanceState.STARTING, InstanceState.UNHEALTHY, InstanceState.RUNNING]


def surplus(workload: Workload, instances: list[InstanceRecord], busy: Set[str]) -> list[InstanceRecord]:
    """Return the instances to stop, so that a group of identical instances shrinks to its desired count.

    Instances that are not ready for calls are chosen first, and then those that are not `busy` with a call. If several
    are alike in these respects, the newest is chosen first.
    """
    counted = [instance for instance in instances if instance.counts_as_wanted]
    counted.sort(
        key=lambda candidate: (
            _STOP_ORDER.index(candidate.state),
            candidate.id in busy,
            -candidate.created_at.timestamp(),
            -candidate.slot,
        )
    )
    return counted[: max(0, len(counted) - workload.wanted - restarts.surge(workload, instances))]


def displacement(cluster: Cluster) -> Displacement | None:
    """Return why the cluster's instances must move elsewhere, or None if they can stay."""
    if cluster.lost:
        return Displacement.LOST
    return Displacement.DRAINED if cluster.willingness is MaintenanceMode.CORDON_AND_DRAIN else None


def displaced_to_stop(workload: Workload, instances: list[InstanceRecord]) -> list[InstanceRecord]:
    """Return the instances on lost or draining clusters that should be stopped now.

    A task's instance is stopped at once. A function's ready instance keeps running until its replacement is ready. If
    no replacement is coming, the outcome depends on the cluster. Instances on a draining cluster are stopped anyway,
    because the cluster's administrator asked for that. Instances on a lost cluster are kept: they may still be serving,
    and their models are already loaded if the cluster returns.

    A function's instance that is not ready is stopped at once on a draining cluster. On a lost cluster, it is stopped
    once its replacement has been placed.
    """
    if workload.is_task:
        return [instance for instance in instances if instance.is_displaced]
    counted = [instance for instance in instances if instance.counts_as_wanted]
    unready = workload.wanted - sum(instance.state is InstanceState.RUNNING for instance in counted)
    upcoming = sum(instance.ready_at is None and not _has_failed(instance) for instance in counted)
    displaced = [instance for instance in instances if instance.is_displaced]
    displaced.sort(
        key=lambda candidate: (
            candidate.displaced is Displacement.LOST,
            -_STOP_ORDER.index(candidate.state),
            candidate.slot,
        )
    )
    spared, stopping = 0, []
    for instance in displaced:
        serves = instance.state is InstanceState.RUNNING
        if instance.displaced is Displacement.LOST:
            needed = unready if serves else workload.wanted - len(counted)
        else:
            needed = upcoming if serves else 0
        if spared < needed:
            spared += 1
        else:
            stopping.append(instance)
    return stopping


def next_instances(workload: Workload, instances: list[InstanceRecord], now: datetime) -> Iterator[InstanceRecord]:
    """Return a new, unsaved record for each instance that a task or a GPU specification still needs.

    A task runs only once, so its instance is never replaced. If a record's `retry_at` is in the future, the caller must
    not assign that instance to a cluster before then.
    """
    ended = (_next_in_slot(workload, instance, now) for instance in instances if instance.state is InstanceState.ENDED)
    # Reuse a slot that holds GPUs first, and then the failing ones. Otherwise a fresh slot would bypass the back-off.
    holding = {instance.slot for instance in instances if instance.hands_over}
    reused = sorted(ended, key=lambda instance: (instance.slot not in holding, instance.failure is None, instance.slot))
    used = {instance.slot for instance in instances}
    fresh = (
        InstanceRecord(
            workload_id=workload.id,
            slot=slot,
            created_at=now,
            updated_at=now,
            restart_revision=workload.restart_revision,
        )
        for slot in count()
        if slot not in used
    )
    # A task is placed only once, so its ended instance still counts.
    missing = workload.wanted - sum(instance.counts_as_wanted or workload.is_task for instance in instances)
    return islice(chain(reused, fresh), max(0, missing + restarts.surge(workload, instances)))


def _next_in_slot(workload: Workload, ended: InstanceRecord, now: datetime) -> InstanceRecord:
    if abs(now - ended.updated_at) > _FAILURE_RESET_AFTER or restarts.is_outdated(workload, ended):
        ended = ended.changed(failure=None, failures=0, retry_at=None, failed_on=[])
    return ended.changed(
        generation=ended.generation + 1,
        state=InstanceState.PENDING,
        created_at=now,
        updated_at=now,
        ready_at=None,
        displaced=None,
        restart_revision=workload.restart_revision,
        hands_over=False,
        runtime_events=0,
        last_probe=None,
        last_event=None,
    )


def is_backing_off(instance: InstanceRecord, now: datetime) -> bool:
    """Return whether an instance must still wait before it is placed, because earlier attempts failed.

    The wait normally lasts until `retry_at`. If that time is further away than the longest possible wait, the clock
    must have been set back, and the instance does not wait.
    """
    remaining = (instance.retry_at - now).total_seconds() if instance.retry_at else 0
    return 0 < remaining <= _MAX_BACKOFF_SECONDS


def after_report(instance: InstanceRecord, report: InstanceReport, now: datetime) -> InstanceRecord:
    """Return the instance's record, updated with the state that its agent reported.

    If the instance ended with a failure, this also counts the failure and sets any delay before a retry.

    An instance can switch between running and unhealthy, but never returns to an earlier stage of its life. A report of
    an earlier stage, or of the current state, changes nothing.
    """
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
        last_start = instance.last_start if instance.ready_at else StartOutcome(time=now)
        return instance.changed(ready_at=instance.ready_at or now, failure=None, retry_at=None, last_start=last_start)
    if state is not InstanceState.ENDED:
        return instance
    if stopping or report.failure is None:
        return instance.changed(failure=None, failures=0, retry_at=None, failed_on=[])
    if instance.ready_at is None:
        instance = instance.changed(last_start=StartOutcome(time=now, cause=report.failure.cause))
    was_stable = instance.ready_at is not None and abs(now - instance.ready_at) >= _STABLE_AFTER
    failures = 1 if was_stable else instance.failures + 1
    # An instance that had been ready is replaced at once, unless the slot keeps crashing soon after it starts.
    backoff_failures = failures - _CRASHES_BEFORE_BACKOFF if instance.ready_at else failures
    retry_at = (
        now + timedelta(seconds=backoff(backoff_failures, first=1, maximum=_MAX_BACKOFF_SECONDS))
        if backoff_failures > 0
        else None
    )
    earlier = [id for id in instance.failed_on if id != instance.cluster_id]
    failed_on = [] if was_stable or instance.cluster_id is None else [*earlier, instance.cluster_id]
    return instance.changed(failure=report.failure, failures=failures, retry_at=retry_at, failed_on=failed_on)


def after_events(instance: InstanceRecord, events: list[RuntimeEvent]) -> InstanceRecord:
    """Return the instance's record, updated with what its runtime's latest events say that it is waiting for."""
    for event in events:
        if event.reason == PROBE_FAILED:
            instance = instance.changed(last_probe=event.message)
        elif instance.ready_at is None:
            instance = instance.changed(last_event=event.message)
    return instance


def after_task_report(instance: InstanceRecord, report: InstanceReport, now: datetime) -> InstanceRecord:
    """Return the record of a task's instance, updated with a report from the cluster's agent.

    A function's instance is replaced when it ends, but a task runs only once. The record therefore keeps whether the
    task failed or completed, and no retry is scheduled. A task that was told to stop does not count as completed,
    whatever its exit code.
    """
    after = after_report(instance, report, now)
    if after == instance:
        return instance
    return after.changed(
        failure=instance.failure or report.failure, completed=report.completed and instance.is_up, retry_at=None
    )


def view(workload: Workload, instances: list[InstanceRecord], now: datetime) -> WorkloadView:
    """Return a workload's status as other services see it: its instances, and whether they fail or cannot be placed."""
    assert workload.spec
    counted = [instance for instance in instances if instance.counts_as_wanted]
    # All fresh slots are alike, so one is enough beyond the slots that have a history.
    upcoming = list(islice(next_instances(workload, instances, now), len(instances) + 1))
    wanted = counted + upcoming
    some_are_up = any(instance.is_up for instance in instances)
    unplaced = workload.unplaced if upcoming else None
    failures = [instance.failure for instance in wanted if instance.failure]
    can_start = not unplaced and not all(is_backing_off(instance, now) for instance in upcoming)
    surge = restarts.surge(workload, instances)
    lacking = workload.wanted + surge - len(counted) if unplaced else _count_failing(upcoming)
    result = WorkloadView(
        id=workload.id,
        spec=workload.spec,
        wanted=workload.wanted,
        removed=workload.removed,
        instances=[_instance_view(workload, it) for it in instances if it.state is not InstanceState.ENDED],
        failure=failures[0] if failures else Failure(cause=unplaced) if unplaced else None,
        all_failed=bool(wanted) and (all(map(_has_failed, wanted)) or (workload.hopeless and not some_are_up)),
        stalled=bool(upcoming) and not some_are_up and not can_start,
        blocked=max(0, _count_failing(counted) + lacking - surge),
        restarting=not (failures or unplaced) and restarts.is_in_progress(workload, instances, now),
    )
    return _with_task_outcome(result, instances) if workload.is_task else result


def _with_task_outcome(result: WorkloadView, instances: list[InstanceRecord]) -> WorkloadView:
    """Return a copy of a task's status (a `WorkloadView`) that also says whether the task has completed or failed.

    A task that cannot be placed on any cluster does not count as failed. It keeps waiting.
    """
    if not instances or instances[0].is_up:
        return result.changed(all_failed=False)
    if instances[0].completed:
        return result.changed(completed=True)
    unexplained = Failure(cause="The task's cluster has stopped it or lost it, and it is not started again.")
    return result.changed(all_failed=True, failure=instances[0].failure or unexplained)


def _instance_view(workload: Workload, instance: InstanceRecord) -> InstanceView:
    result = InstanceView.model_validate(instance, from_attributes=True)
    result = result.changed(detail=detail_of(instance), outdated=restarts.is_outdated(workload, instance))
    unreachable = instance.displaced is Displacement.LOST and instance.state is InstanceState.RUNNING
    return result.changed(state=InstanceState.UNHEALTHY) if unreachable else result


def detail_of(instance: InstanceRecord) -> str | None:
    """Return what an instance that is not ready is waiting for, if that is known."""
    if instance.is_up and instance.displaced is Displacement.LOST:
        return f"Its cluster {instance.location} has gone silent."
    if instance.state is InstanceState.UNHEALTHY:
        return instance.last_probe
    is_starting = instance.state in (InstanceState.PENDING, InstanceState.STARTING)
    return (instance.last_probe or instance.last_event) if is_starting else None


def _has_failed(instance: InstanceRecord) -> bool:
    """Return whether an instance has failed to start often enough to be reported as failed.

    The failures of the earlier instances that this one replaces count too. A single failure may be the fault of one
    cluster. The result is therefore true only once the other suitable clusters have been tried, or after 3 failures in
    a row. The result is false if the latest failure was only that no node had room for the instance.
    """
    if instance.failure and instance.failure.lacks_room:
        return False
    nowhere_else = instance.cluster_id in instance.failed_on and not instance.has_fallback
    return instance.retry_at is not None and (nowhere_else or instance.failures >= _MAX_CLUSTERS_TRIED)


def _count_failing(instances: list[InstanceRecord]) -> int:
    return sum(instance.retry_at is not None for instance in instances)
