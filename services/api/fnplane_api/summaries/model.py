"""Computes a function's summary from its versions, its traffic split and the condition of its instances."""

from collections.abc import Mapping
from uuid import UUID

from fnplane_api.summaries.conditions import NOT_DEPLOYED, Condition, condition_of, has_workers
from fnplane_api.traffic.route_table import route_of
from fnplane_api.versions.store import FunctionVersion
from fnplane_api.versions.traffic_split import Weights
from fnplane_contracts.api.summaries import CallOutcome, FunctionSummary, InstanceCounts, SummaryState, VersionSummary
from fnplane_contracts.readiness import WorkloadReadiness
from fnplane_contracts.routing import Route, call_shares

_OUTCOMES = {
    CallOutcome.SERVED: "Calls are served.",
    CallOutcome.QUEUED: "Calls wait for an instance.",
    CallOutcome.UNKNOWN: "Calls are served only if an instance is still connected.",
    CallOutcome.REFUSED: "Calls are refused.",
}
_QUEUED_OUTCOMES = {
    SummaryState.IDLE: "A call starts an instance, and waits for it.",
    SummaryState.START_FAILED: "Calls wait for another start, and fail if it does.",
}
_UNTROUBLED = (SummaryState.ACTIVE, SummaryState.IDLE, SummaryState.STARTING)
_PUBLIC_CAUSES = {
    SummaryState.ACTIVE: "",
    SummaryState.IDLE: "It is scaled to zero.",
    SummaryState.STARTING: "It is starting.",
    SummaryState.NOT_DEPLOYED: "It is not deployed.",
    SummaryState.UNKNOWN: "The state of its instances is not known.",
    SummaryState.UNAVAILABLE: "Its owner can see why, with the scope list_functions_details or deploy_function.",
}
_NO_ROUTE = Condition(
    SummaryState.NO_ROUTE,
    CallOutcome.REFUSED,
    "The traffic split gives no weight to a deployed version. Name a version in the call, or change the split.",
)


def summarize(
    versions: list[FunctionVersion],
    weights: Weights,
    readiness: Mapping[UUID, list[WorkloadReadiness]] | None,
    *,
    with_causes: bool,
) -> FunctionSummary:
    """Return the summary of a function, for a caller who may use `versions`.

    `readiness` has the condition of the deployed versions' instances by version id, and is None if `icms` does not
    answer. Unless `with_causes` is set, the summary has no causes, weights or instance counts.
    """
    versions = sorted(versions, key=lambda version: version.created_at, reverse=True)
    routes: list[Route] = []
    conditions: dict[UUID, Condition] = {}
    workloads: dict[UUID, list[WorkloadReadiness] | None] = {}
    for version in versions:
        if deployment := version.deployment:
            own = [it for it in (readiness or {}).get(version.id, ()) if it.deployment_id == deployment.id]
            workloads[version.id] = None if readiness is None else own
            routes.append(route := route_of(version, deployment, [], weights))
            conditions[version.id] = condition_of(route, deployment, workloads[version.id])
        elif weights.get(version.id):
            conditions[version.id] = NOT_DEPLOYED
    shares = call_shares(routes, lambda route: has_workers(workloads[route.version_id]))
    overall = _overall(conditions, weights, shares)

    def summary_of(version: FunctionVersion) -> VersionSummary:
        condition = conditions[version.id] if with_causes else _redacted(conditions[version.id])
        return VersionSummary(
            version_id=version.id,
            status=version.status,
            state=condition.state,
            call=condition.call,
            message=_message(condition),
            share=round(100 * shares.get(version.id, 0), 1),
            weight=weights.get(version.id, 0) if weights and with_causes else None,
            instances=_counts(workloads.get(version.id)) if with_causes else None,
        )

    overall = overall if with_causes else _redacted(overall)
    return FunctionSummary(
        function_id=versions[0].function_id,
        name=versions[0].definition.name,
        nca_id=versions[0].account,
        state=overall.state,
        call=overall.call,
        message=_message(overall),
        versions=[summary_of(version) for version in versions if version.id in conditions],
    )


def _overall(conditions: dict[UUID, Condition], weights: Weights, shares: dict[UUID, float]) -> Condition:
    """Return the condition that a call which names no version meets."""
    deployed = {id: it for id, it in conditions.items() if it.state is not SummaryState.NOT_DEPLOYED}
    routed = {id: it for id, it in deployed.items() if not weights or weights.get(id)}
    if not routed:
        return _NO_ROUTE if deployed else NOT_DEPLOYED
    # A queued call moves to whichever version can serve it, so the best version decides.
    best = min(
        (it for id, it in routed.items() if id in shares or not shares),
        key=lambda it: (list(CallOutcome).index(it.call), list(SummaryState).index(it.state)),
    )
    # Without a split, a version that takes no calls is not expected to.
    expected = {id: it for id, it in conditions.items() if weights.get(id) or id in shares or it is best}
    causes = {id: it.cause for id, it in expected.items() if it.cause}
    cause = " ".join(f"Version {id.hex[:8]}: {text}" if len(conditions) > 1 else text for id, text in causes.items())
    works = best.call is CallOutcome.SERVED or best.state is SummaryState.IDLE
    if works and any(it.state not in _UNTROUBLED for it in expected.values()):
        return Condition(SummaryState.DEGRADING, best.call, cause)
    return Condition(best.state, best.call, cause)


def _redacted(condition: Condition) -> Condition:
    """Return a condition as a caller sees it who may know what a call would get, but not why."""
    if condition.call is CallOutcome.UNKNOWN:
        state = SummaryState.UNKNOWN
    elif condition.call is CallOutcome.SERVED:
        state = SummaryState.ACTIVE
    elif condition.state is SummaryState.DEGRADING:  # The version that works is at zero.
        state = SummaryState.IDLE
    else:
        state = condition.state if condition.state in _PUBLIC_CAUSES else SummaryState.UNAVAILABLE
    return Condition(state, condition.call, _PUBLIC_CAUSES[state])


def _message(condition: Condition) -> str:
    outcome = _OUTCOMES[condition.call]
    if condition.call is CallOutcome.QUEUED:
        outcome = _QUEUED_OUTCOMES.get(condition.state, outcome)
    return f"{outcome} {condition.cause}".strip()


def _counts(workloads: list[WorkloadReadiness] | None) -> InstanceCounts | None:
    if workloads is None:
        return None
    return InstanceCounts(
        ready=sum(workload.ready for workload in workloads),
        starting=sum(workload.starting for workload in workloads),
        unhealthy=sum(workload.unhealthy + workload.unreachable for workload in workloads),
    )
