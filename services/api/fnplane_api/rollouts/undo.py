"""Plans the steps that undo a failed rollout, and those that undeploy a function. This module does no I/O."""

from fnplane_api.rollouts.plan import predecessor
from fnplane_api.rollouts.plan_builder import PlanBuilder, with_total_minimum
from fnplane_api.rollouts.state import FunctionState, VersionState, to_percentages
from fnplane_api.rollouts.steps import Step, Undeploy, WaitDrained, WaitForCapacity
from fnplane_api.versions.rollout_state import RolloutStage
from fnplane_contracts.routing import FunctionStatus


def plan_undo(
    before: FunctionState,
    now: FunctionState,
    target: VersionState,
    *,
    only_lacks_room: bool = False,
    took_over: bool = False,
) -> list[Step]:
    """Return the steps that undo a failed deploy or rollback.

    `before` is the function's state before the attempt, and `now` is its current state. The versions that served before
    get back their calls, settings and instance counts. If the failed version was not one of them, it is undeployed but
    not deleted.

    A canary is a version on trial with a share of the calls. A failed canary is undeployed even if it served before.
    The exception is an existing canary that only lacked the GPUs to grow, which `only_lacks_room` indicates. That
    canary returns to its previous size.

    `took_over` says that the attempt interrupted another rollout. The versions that that one was starting or stopping
    are then undeployed too, unless they had calls.

    `target` is the failed version, as it was before the attempt. If the version is new, the caller must first replace
    the placeholder id in `target` with the id that the version got when it was registered.
    """
    builder, old, shares = PlanBuilder(now), predecessor(before, target), before.shares
    if only_lacks_room and old and target.id in shares:  # A canary that could not grow keeps its previous size.
        builder.ensure_deployed(target, target.specs)
        builder.save_state(target, target.state)
        return builder.steps
    has_never_served = target.stage is RolloutStage.ARRIVING and target.status is FunctionStatus.DEPLOYING
    if target.id in shares and (old or has_never_served):
        shares = {old.id: 100} if old else {}
    shares = to_percentages({id: percent for id, percent in shares.items() if id in now.versions})
    restored = [(now.versions[id], before.versions[id].intended_specs) for id in shares]
    for version, specs in restored:
        if not version.is_deployed:  # With a minimum of 0 it accepts calls at once, and queues them.
            builder.ensure_deployed(version, with_total_minimum(specs, 0))
    if shares and now.weights:
        builder.set_weights(shares)
    failed = now.get(target.id)
    if failed and failed.id not in shares:
        if failed.status is not FunctionStatus.INACTIVE:
            builder.add(
                Undeploy(failed.id, graceful=failed.id in now.shares and failed.instances > 0), WaitDrained(failed.id)
            )
        builder.finish_rollout(failed)
    for other in now.versions.values() if took_over else ():
        if other.stage and other.id not in {target.id, *shares, *before.shares}:
            builder.retire(other)
    for version, specs in restored:
        builder.update_settings(version, before.versions[version.id].settings)
        if not version.is_deployed:
            builder.add(WaitForCapacity(version.id))
        # Leave an earlier rollout's canary as it is.
        if version.stage is not RolloutStage.ARRIVING or len(shares) == 1:
            builder.ensure_deployed(version, specs)
            builder.finish_rollout(version)
    return builder.steps


def plan_undeploy(function: FunctionState) -> list[Step]:
    """Return the steps that undeploy all of a function's versions, once they have served their calls."""
    builder, to_restore, versions = PlanBuilder(function), function.stable or function.undeployed, function.versions
    for version in versions.values():
        if version.status is FunctionStatus.INACTIVE:
            builder.finish_rollout(version, was_undeployed=version is to_restore)
        else:
            builder.finish_rollout(version, specs=version.intended_specs, was_undeployed=version is to_restore)
            builder.add(Undeploy(version.id, graceful=version.status.takes_calls))
    for version in versions.values():
        if version.status is not FunctionStatus.INACTIVE or version.is_draining:
            builder.add(WaitDrained(version.id))
    return builder.steps
