"""Decides whether the instances that a rollout waits for have started or stopped, or never will. There is no I/O."""

from dataclasses import dataclass, field
from uuid import UUID

from fnplane_api.rollouts.steps import Wait, WaitDrained, WaitForCapacity, WaitHealthy
from fnplane_contracts.fleet import InstanceView
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.workloads import InstanceState

_MAX_FAILURES_PER_INSTANCE = 3


@dataclass(frozen=True)
class Observation:
    """The state of the version that a step waits for."""

    status: FunctionStatus
    min_instances: int = 0
    max_instances: int = 0
    is_draining: bool = False
    is_drain_overdue: bool = False
    """Whether the version has been draining for longer than its drain timeout."""
    instances: list[InstanceView] = field(default_factory=list)
    """The instances of the version's current deployment or, for a drain, of all its deployments."""
    placed: dict[UUID, int] = field(default_factory=dict)
    """How many of the instances are starting or running on a cluster that answers, by GPU specification id."""
    capacity_error: str | None = None
    """Why no cluster has room for one of the instances."""
    failure: str | None = None
    failures: int = 0
    """The number of instances that have failed since the rollout began."""


@dataclass(frozen=True)
class Done:
    """The wait is over."""

    warning: str | None = None


@dataclass(frozen=True)
class Waiting:
    """The wait goes on."""

    progress: str


@dataclass(frozen=True)
class LacksRoom:
    """No cluster has room for all the instances."""

    cause: str
    placed: dict[UUID, int] = field(default_factory=dict)
    """How many have a place, by GPU specification id."""


@dataclass(frozen=True)
class Failed:
    """The instances will not start."""

    cause: str


@dataclass(frozen=True)
class DrainOverdue:
    """An undeployed version still has calls after its drain timeout."""


Outcome = Done | Waiting | LacksRoom | Failed | DrainOverdue


def decide(step: Wait, seen: Observation) -> Outcome:
    match step:
        case WaitHealthy():
            return _healthy(max(step.needed, step.preferred), seen)
        case WaitForCapacity():
            return LacksRoom(seen.capacity_error) if seen.capacity_error and not seen.instances else Done()
        case WaitDrained():
            return _drained(step.remaining, seen)


def _healthy(wanted: int, seen: Observation) -> Outcome:
    running = [it for it in seen.instances if it.state is InstanceState.RUNNING and not (it.outdated or it.is_silent)]
    if seen.status.takes_calls and len(running) >= wanted:
        return Done()
    if seen.status is FunctionStatus.INACTIVE:
        return Failed("Somebody else has undeployed it.")
    if seen.min_instances < wanted:
        return Failed("Somebody else has scaled it down.")
    keeps_failing = seen.failures >= _MAX_FAILURES_PER_INSTANCE * max(1, wanted)
    if seen.status is FunctionStatus.ERROR or (
        seen.failure and (keeps_failing or seen.status is FunctionStatus.DEGRADED)
    ):
        return Failed(seen.failure or seen.capacity_error or "No instance could be started.")
    alive = [it for it in seen.instances if it.state is not InstanceState.TERMINATING]
    starting = [it for it in alive if it.state is not InstanceState.RUNNING]
    silence = _silence(alive)
    if seen.capacity_error and sum(seen.placed.values()) < wanted:
        return LacksRoom(f"{silence}. {seen.capacity_error}" if silence else seen.capacity_error, seen.placed)
    detail = silence or next((it.detail for it in starting if it.detail), None) or seen.capacity_error
    return Waiting(f"{len(running)} of {wanted} healthy" + (f". {detail.rstrip('.')}" if detail else ""))


def _drained(remaining: int, seen: Observation) -> Outcome:
    if not remaining and seen.status is not FunctionStatus.INACTIVE:
        return Done("Somebody else has deployed it again.")
    if remaining and seen.max_instances > remaining and seen.status is not FunctionStatus.INACTIVE:
        return Failed("Somebody else has scaled the old version up.")
    if seen.is_drain_overdue:
        return DrainOverdue()
    reachable = [it for it in seen.instances if not it.is_silent]
    if len(reachable) > remaining:
        clusters = ", ".join(sorted({it.location for it in reachable}))
        return Waiting(f"{len(reachable) - remaining} still finishing calls on cluster {clusters}")
    if len(seen.instances) > remaining:
        return Done(f"{_silence(seen.instances)}, so the instances there stop only when it returns.")
    return Waiting("Its queued calls are not finished") if seen.is_draining else Done()


def _silence(instances: list[InstanceView]) -> str | None:
    clusters = sorted({it.location for it in instances if it.is_silent})
    return f"Cluster {', '.join(clusters)} has gone silent" if clusters else None
