"""Decides whether one deployed version would serve a call, and explains why not."""

from dataclasses import dataclass

from fnplane_api.versions.deployment import Deployment
from fnplane_contracts.api.summaries import CallOutcome, SummaryState
from fnplane_contracts.readiness import WorkloadReadiness
from fnplane_contracts.routing import FunctionStatus, Route
from fnplane_contracts.workloads import without_log


@dataclass(frozen=True)
class Condition:
    """A state, what a call would get in it, and its cause as full sentences."""

    state: SummaryState
    call: CallOutcome
    cause: str = ""


NOT_DEPLOYED = Condition(SummaryState.NOT_DEPLOYED, CallOutcome.REFUSED, "It is not deployed.")


def has_workers(workloads: list[WorkloadReadiness] | None) -> bool:
    """Return whether an instance is known to take calls."""
    return any(workload.ready for workload in workloads or ())


def condition_of(route: Route, deployment: Deployment, workloads: list[WorkloadReadiness] | None) -> Condition:
    """Return a version's condition. `workloads` is None if `icms`, which knows the instances, does not answer."""
    if route.status is FunctionStatus.INACTIVE:
        return Condition(SummaryState.NOT_DEPLOYED, CallOutcome.REFUSED, "It is being undeployed.")
    if route.status is FunctionStatus.ERROR:
        cause = deployment.failure or next((without_log(info.error) for info in deployment.health), "")
        return Condition(SummaryState.START_FAILED, CallOutcome.REFUSED, f"Its deployment failed. {cause}".strip())
    is_accepted = route.accepts_calls(has_workers(workloads))
    if workloads is None:
        cause = f"It is {route.status}, and its instances cannot be read, because the icms service does not answer."
        return Condition(SummaryState.UNKNOWN, CallOutcome.UNKNOWN if is_accepted else CallOutcome.REFUSED, cause)
    problems = _problems(workloads) if has_workers(workloads) else _obstacles(route, workloads)
    cause = " ".join(dict.fromkeys(sentence for _, sentence in problems))
    if has_workers(workloads):
        if not is_accepted:
            ready, wanted = sum(it.ready for it in workloads), sum(it.wanted for it in workloads)
            state = problems[0][0] if problems else SummaryState.STARTING
            cause = f"It takes calls once its minimum of instances is ready, and has {ready} of {wanted}. {cause}"
            return Condition(state, CallOutcome.REFUSED, cause.strip())
        is_short = route.status is FunctionStatus.DEGRADING or any(
            state is not SummaryState.STARTING for state, _ in problems
        )
        return Condition(SummaryState.DEGRADING if is_short else SummaryState.ACTIVE, CallOutcome.SERVED, cause)
    state = problems[0][0]
    if route.status.takes_calls and any(workload.unreachable for workload in workloads):
        return Condition(state, CallOutcome.UNKNOWN, cause)
    # At zero, a call that no cluster could run is accepted, and refused as soon as its instance finds no place.
    is_refused = not is_accepted or state is SummaryState.NO_CLUSTER
    return Condition(state, CallOutcome.REFUSED if is_refused else CallOutcome.QUEUED, cause)


_Problem = tuple[SummaryState, str]


def _problems(workloads: list[WorkloadReadiness]) -> list[_Problem]:
    """Return why desired instances are not ready, the most serious first."""
    failures = [(SummaryState.START_FAILED, f"An instance failed. {it.failure}") for it in workloads if it.failure]
    unplaced = [_placement_problem(it) for it in workloads if it.wanted and it.unschedulable]
    return [*_outages(workloads), *failures[:1], *unplaced[:1], *_starts(workloads)]


def _obstacles(route: Route, workloads: list[WorkloadReadiness]) -> list[_Problem]:
    """Return what keeps a version with no ready instance from serving, the most serious first. There is always one."""
    outages, starts = _outages(workloads), _starts(workloads)
    # A call starts an instance on any specification that has room.
    is_stuck = not starts and all(workload.unschedulable for workload in workloads)
    unplaced = [_placement_problem(workload) for workload in workloads if is_stuck]
    unplaced = sorted(unplaced, key=lambda problem: problem[0] is SummaryState.NO_CLUSTER)[:1]
    last_start = max((it.last_start for it in workloads if it.last_start), key=lambda it: it.time, default=None)
    failures: list[_Problem] = []
    if last_start and last_start.cause:
        failures = [(SummaryState.START_FAILED, f"Its last start failed. {last_start.cause}")]
    elif failure := next((it.failure for it in workloads if it.failure), None if unplaced else route.failure):
        state = SummaryState.START_FAILED if route.failure else SummaryState.STARTING
        failures = [(state, f"Its last instance failed. {failure}")]
    lost = [problem for problem in unplaced if problem[0] is not SummaryState.WAITING_FOR_GPUS]
    if obstacles := [*outages, *lost, *failures, *unplaced, *starts]:
        return obstacles
    if route.status is FunctionStatus.ACTIVE and not any(workload.wanted for workload in workloads):
        return [(SummaryState.IDLE, "It is scaled to zero.")]
    return [(SummaryState.STARTING, "An instance is about to start.")]


def _outages(workloads: list[WorkloadReadiness]) -> list[_Problem]:
    silent = sorted({name for workload in workloads for name in workload.silent_clusters})
    problems = [(SummaryState.CLUSTER_SILENT, f"Cluster {name} has gone silent.") for name in silent]
    if count := sum(workload.unhealthy for workload in workloads):
        detail = next((it.detail for it in workloads if it.unhealthy and it.detail), "")
        problems.append((SummaryState.UNHEALTHY, f"{_instances_are(count)} unhealthy. {detail}".strip()))
    return problems


def _starts(workloads: list[WorkloadReadiness]) -> list[_Problem]:
    count = sum(workload.starting for workload in workloads)
    detail = next((it.detail for it in workloads if it.starting and not it.unhealthy and it.detail), "")
    return [(SummaryState.STARTING, f"{_instances_are(count)} starting. {detail}".strip())] if count else []


def _placement_problem(workload: WorkloadReadiness) -> _Problem:
    unschedulable = workload.unschedulable
    assert unschedulable
    if unschedulable.hopeless:
        return SummaryState.NO_CLUSTER, unschedulable.reason
    state = SummaryState.CLUSTER_SILENT if unschedulable.clusters_silent else SummaryState.WAITING_FOR_GPUS
    return state, unschedulable.reason


def _instances_are(count: int) -> str:
    return "1 instance is" if count == 1 else f"{count} instances are"
