"""HTTP routes that plan, start, follow, promote and abandon rollouts."""

from typing import Annotated
from uuid import UUID

from fastapi import Header, Path, Query

from fnplane_api.functions.dependencies import FUNCTION_PATH, CanMonitor, FunctionId
from fnplane_api.rollouts.schemas import response_of, view_of
from fnplane_api.rollouts.service import RolloutService
from fnplane_contracts.api.rollouts import NewRollout, PlanResponse, RolloutList, RolloutResponse
from fnplane_contracts.fleet import VersionIds
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/rollouts")

RolloutServiceDep = Annotated[RolloutService, provided(RolloutService)]
CanDeploy = Annotated[Principal, requires(Scope.DEPLOY_FUNCTION)]
RolloutId = Annotated[UUID, Path(alias="rolloutId")]


@routes.post("/plan")
async def plan_rollout(body: NewRollout, caller: CanDeploy, rollouts: RolloutServiceDep) -> PlanResponse:
    """Get the steps that a rollout would take, without changing anything. Its bundle need not be uploaded yet."""
    return PlanResponse(plan=await rollouts.plan(caller, body))


@routes.post("", status_code=202)
async def start_rollout(
    body: NewRollout,
    caller: CanDeploy,
    rollouts: RolloutServiceDep,
    idempotency_key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            min_length=1,
            max_length=256,
            description="Any text. For a week, a repeat of the request with this key returns the first one's rollout.",
        ),
    ] = None,
) -> RolloutResponse:
    """Start to deploy, roll back or undeploy a function. The rollout then runs to its end by itself.

    A function has one rollout at a time. A deploy gets 409, with the id of the rollout in progress, unless that is a
    canary on trial. A rollback or an undeploy takes over from the rollout in progress.

    A deploy with `function` also needs the scope `register_function`, and `update_function` if it changes an existing
    version's settings. If there is nothing to do, the rollout has already `SUCCEEDED`, with no steps.
    """
    return response_of(await rollouts.start(caller, body, idempotency_key))


@routes.get("")
async def list_rollouts(
    caller: CanDeploy,
    rollouts: RolloutServiceDep,
    function_id: Annotated[UUID | None, Query(alias="functionId", description="List only this function's.")] = None,
) -> RolloutList:
    """List the latest 50 rollouts that are in progress or have ended in the last week."""
    return RolloutList(rollouts=[view_of(rollout) for rollout in await rollouts.latest(caller, function_id)])


@routes.get("/{rolloutId}")
async def get_rollout(rollout_id: RolloutId, caller: CanDeploy, rollouts: RolloutServiceDep) -> RolloutResponse:
    """Get a rollout's progress and events."""
    return response_of(await rollouts.get(caller, rollout_id))


@routes.post("/{rolloutId}/promote")
async def promote_rollout(rollout_id: RolloutId, caller: CanDeploy, rollouts: RolloutServiceDep) -> RolloutResponse:
    """Give a canary all the calls, and retire the old version."""
    return response_of(await rollouts.promote(caller, rollout_id))


@routes.post("/{rolloutId}/abandon")
async def abandon_rollout(rollout_id: RolloutId, caller: CanDeploy, rollouts: RolloutServiceDep) -> RolloutResponse:
    """Undo a rollout, so that the versions that served before get all the calls again.

    Returns 409 once the new version has taken over all the calls. Roll back then.
    """
    return response_of(await rollouts.abandon(caller, rollout_id))


@routes.get(FUNCTION_PATH + "/needed-versions")
async def list_needed_versions(function_id: FunctionId, caller: CanMonitor, rollouts: RolloutServiceDep) -> VersionIds:
    """List the versions of a function that are deployed or being rolled out, or that a rollback would return to."""
    return VersionIds(version_ids=await rollouts.needed_versions(caller, function_id))
