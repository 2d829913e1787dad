"""Pure functions that replace a function's outdated instances one at a time.

An instance is outdated if its workload's `restart_revision` has changed since it was placed, as when a secret that is
an environment variable is rotated. One extra instance is started first, and an outdated one stops once that is ready.
If no GPU is free for the extra instance, an outdated one stops first, and its GPUs are kept for its replacement.
"""

from collections.abc import Set
from datetime import datetime, timedelta
from uuid import UUID

from fnplane_contracts.workloads import InstanceState
from fnplane_icms.fleet.store import InstanceRecord, Workload

_HANDOVER_TIMEOUT = timedelta(seconds=30)


def is_outdated(workload: Workload, instance: InstanceRecord) -> bool:
    return instance.restart_revision != workload.restart_revision


def surge(workload: Workload, instances: list[InstanceRecord]) -> int:
    """Return how many instances to run beyond the desired count: 1 while an outdated one awaits its replacement."""
    ready = _ready(instances)
    return int(0 < workload.wanted <= len(ready) and any(is_outdated(workload, instance) for instance in ready))


def outdated_to_stop(workload: Workload, instances: list[InstanceRecord]) -> list[InstanceRecord]:
    """Return the outdated instances that are not needed, because they are not ready or their replacements are."""
    ready = _ready(instances)
    outdated = [instance for instance in instances if instance.counts_as_wanted and is_outdated(workload, instance)]
    replaced = [instance for instance in outdated if instance in ready][: max(0, len(ready) - workload.wanted)]
    return replaced + [instance for instance in outdated if instance not in ready]


def to_stop_for_room(workload: Workload, instances: list[InstanceRecord], clusters: Set[UUID]) -> InstanceRecord | None:
    """Return the outdated instance to stop so that its replacement can have its GPUs, or None if none may stop now.

    None may stop while another instance is starting or stopping, or after a replacement has failed. `clusters` are
    those that could start a replacement.
    """
    if any(
        instance.state not in (InstanceState.RUNNING, InstanceState.ENDED)
        or (instance.failure and not is_outdated(workload, instance))
        for instance in instances
        if instance.displaced is None
    ):
        return None
    return next((it for it in _ready(instances) if is_outdated(workload, it) and it.cluster_id in clusters), None)


def awaits_gpus(workload: Workload, instances: list[InstanceRecord], now: datetime) -> bool:
    """Return whether an outdated instance is about to free the GPUs that the next instance needs."""
    return any(
        (instance.state is InstanceState.TERMINATING and is_outdated(workload, instance))
        or (instance.hands_over and abs(now - instance.updated_at) < _HANDOVER_TIMEOUT)
        for instance in instances
        if instance.displaced is None
    )


def is_in_progress(workload: Workload, instances: list[InstanceRecord], now: datetime) -> bool:
    """Return whether an outdated instance has yet to be replaced, or to free its GPUs."""
    return any(is_outdated(workload, it) for it in _ready(instances)) or awaits_gpus(workload, instances, now)


def _ready(instances: list[InstanceRecord]) -> list[InstanceRecord]:
    return [instance for instance in instances if instance.counts_as_wanted and instance.state is InstanceState.RUNNING]
