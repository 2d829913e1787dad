"""Plans the steps of a deploy or a rollback. This module does no I/O."""

import re
from datetime import timedelta
from math import ceil

from fnplane_api.rollouts.goal import RolloutGoal
from fnplane_api.rollouts.plan_builder import PlanBuilder, with_total_minimum
from fnplane_api.rollouts.state import (
    NEW_VERSION_ID,
    FunctionState,
    Specs,
    VersionState,
    differing_spec_fields,
    to_percentages,
)
from fnplane_api.rollouts.steps import (
    Commit,
    RegisterVersion,
    Resize,
    Step,
    WaitDrained,
    WaitForCapacity,
    WaitHealthy,
)
from fnplane_api.versions.rollout_state import RolloutStage
from fnplane_contracts.api.rollouts import RolloutOptions
from fnplane_contracts.errors import Invalid


def plan_rollout(function: FunctionState, goal: RolloutGoal, options: RolloutOptions) -> list[Step]:
    """Return the steps that take a function from its current state to `goal`, the version that should serve.

    With `options.replace`, the plan stops the old version's instances to free GPUs for the new version. The planner
    cannot tell whether that is needed, so callers first try a plan without that option.
    """
    builder, target, shares = PlanBuilder(function), goal.version, function.shares
    old = predecessor(function, target)
    others = [version for version in function.in_use if version.id != target.id]
    if target.id in shares and not (others or target.stage):
        _update_in_place(builder, goal)
        if options.canary and builder.steps:
            raise Invalid("--canary needs a new version, and this change is made to the one that serves.")
        return builder.steps
    if options.canary and not (old and old.id in shares):
        raise Invalid("--canary needs another version to take the rest of the calls, and none serves.")
    if old and not function.weights:
        builder.set_weights(shares)
    _prepare_target(builder, function, goal, old)
    if options.canary and old:
        _start_canary(
            builder, function, goal, old, options.canary, [version for version in others if version.id != old.id]
        )
        return builder.steps
    if options.replace:
        others = _replace_others(builder, function, goal, old)
    else:
        _start_alongside(builder, function, goal, old)
    _switch_traffic(builder, function, target, others, options.keep_warm)
    builder.ensure_deployed(target, goal.specs)
    builder.finish_rollout(target, was_undeployed=False)
    return builder.steps


def predecessor(function: FunctionState, target: VersionState) -> VersionState | None:
    """Return the version that `target` is replacing in a deploy or rollback, or None if there is none.

    If `target` fails to start, the returned version is the one that serves the function's calls afterwards.
    """
    if target.is_incoming and target.specs:
        return function.get(target.state.fallback)
    stable = function.stable
    return stable if stable and stable.id != target.id else None


def plan_with_less_room(wait: WaitHealthy, goal: RolloutGoal, specs: Specs, placed: list[int]) -> list[Step]:
    """Return the steps that replace a wait whose instances do not all fit, or no steps if too few would fit.

    `specs` are the version's current specifications, and `placed` has the number of instances that have a place for
    each. An instance that the rollout added to a specification's own minimum moves to the next specification in
    `preferred_order`, or is left out if there is none.
    """
    if len(specs) != len(goal.specs):
        return []
    required = with_total_minimum(goal.specs, min(wait.needed, _total_minimum(goal.specs)))
    fitting, unplaced = list(specs), 0
    for n, spec in sorted(enumerate(specs), key=lambda item: item[1].preferred_order):
        if placed[n] < min(spec.min_instances, required[n].min_instances):
            return []
        room = placed[n] if placed[n] < spec.min_instances else spec.max_instances
        fitting[n] = spec.changed(min_instances=min(spec.min_instances + unplaced, room))
        unplaced += spec.min_instances - fitting[n].min_instances
    if fitting == specs or _total_minimum(fitting) < wait.needed:
        return []
    return [Resize(wait.version, fitting), WaitHealthy(wait.version, wait.needed, _total_minimum(fitting))]


def _total_minimum(specs: Specs) -> int:
    return sum(spec.min_instances for spec in specs)


def _total_maximum(specs: Specs) -> int:
    return sum(spec.max_instances for spec in specs)


def _update_in_place(builder: PlanBuilder, goal: RolloutGoal) -> None:
    """Plan a deploy that needs no new version, as it only changes settings of the version that is serving."""
    target = goal.version
    builder.update_settings(target, goal.settings)
    if differing_spec_fields(target.specs, goal.specs):
        builder.ensure_deployed(target, goal.specs)
        if _total_minimum(goal.specs) > _total_minimum(target.specs):
            builder.add(WaitHealthy(target.id, _total_minimum(goal.specs)))
        builder.save_state(target, target.state.changed(specs=goal.specs))


def _prepare_target(builder: PlanBuilder, function: FunctionState, goal: RolloutGoal, old: VersionState | None) -> None:
    """Plan the first steps for the version that is being rolled out.

    They register the version if it is new, and update its settings if they differ. They also record the version's role,
    so that another rollout can take over from this one.
    """
    target = goal.version
    state = target.state.changed(specs=goal.specs, stage=goal.stage, fallback=old and old.id)
    replaced = old or function.undeployed
    if replaced and replaced.id != target.id and goal.stage is RolloutStage.ARRIVING:
        state = state.changed(replaces=replaced.id)
    if target.id == NEW_VERSION_ID:
        builder.add(RegisterVersion(state))
    builder.save_state(target, state)
    builder.update_settings(target, goal.settings)


def _start_target(builder: PlanBuilder, goal: RolloutGoal, needed: int, preferred: int = 0) -> None:
    """Plan the steps that deploy a rollout's new version and wait for its instances to be healthy.

    The plan waits for `preferred` healthy instances, capped at the version's maximum instance count. If the clusters
    have no room for that many, it accepts fewer. It always waits for at least `needed`.
    """
    preferred = max(needed, min(preferred, _total_maximum(goal.specs)))
    builder.ensure_deployed(goal.version, with_total_minimum(goal.specs, preferred))
    builder.add(WaitHealthy(goal.version.id, needed, preferred))


def _start_alongside(
    builder: PlanBuilder, function: FunctionState, goal: RolloutGoal, old: VersionState | None
) -> None:
    """Plan to start the version that is being rolled out, while the version that it replaces keeps running.

    The plan starts as many instances as the old version has, so that they can take over its load. A rollback starts
    only the minimum number of instances instead, so that it finishes sooner. In both cases the count is at least 1, and
    stays within the minimum and maximum that `goal` sets for the version.
    """
    if function.stable is goal.version and not goal.version.stage:
        return
    is_urgent = goal.stage is RolloutStage.RETURNING
    _start_target(builder, goal, max(1, _total_minimum(goal.specs)), old.instances if old and not is_urgent else 0)


def _start_canary(
    builder: PlanBuilder,
    function: FunctionState,
    goal: RolloutGoal,
    old: VersionState,
    percent: int,
    others: list[VersionState],
) -> None:
    """Plan a canary: start the version that is being rolled out, and send it `percent` percent of the calls.

    `old` is the version that it is meant to replace, which keeps the rest of the calls. The versions in `others` are
    undeployed.
    """
    target, minimum = goal.version, ceil(_total_minimum(goal.specs) * percent / 100)
    weights = {old.id: 100 - percent, target.id: percent}
    if function.shares != weights or minimum > _total_minimum(target.specs):
        _start_target(builder, goal, max(1, minimum), ceil(old.instances * percent / 100))
    for other in others:
        builder.mark_leaving(other)
    builder.set_weights(weights)
    builder.ensure_deployed(target, with_total_minimum(goal.specs, minimum))
    for other in others:
        builder.retire(other)


def _switch_traffic(
    builder: PlanBuilder,
    function: FunctionState,
    target: VersionState,
    others: list[VersionState],
    keep_warm: timedelta | None,
) -> None:
    """Plan to send all calls to the version `target`, and to take the versions in `others` out of service.

    `keep_warm` is an optional duration. If it is given, each version in `others` that can still take calls stays
    deployed for that long, but receives no calls.
    """
    for other in others:
        builder.mark_leaving(other)
    if others or function.weights:
        builder.set_weights({target.id: 100})
    builder.add(Commit(target.id))
    for other in others:
        builder.retire(other, keep_warm)
    for other in function.versions.values():
        if other.state.was_undeployed and other.id != target.id:
            builder.finish_rollout(other, was_undeployed=False)


def _replace_others(
    builder: PlanBuilder, function: FunctionState, goal: RolloutGoal, old: VersionState | None
) -> list[VersionState]:
    """Plan to start the version being rolled out on GPUs that are freed by stopping the function's other versions.

    `old` is the version that is being replaced. Any further versions that are in use or kept warm are stopped first. If
    those had instances, the new version starts on their GPUs, and `old` keeps running. Otherwise the instances of `old`
    are replaced one at a time.

    Return `[old]` if the caller must still plan to stop `old`, and otherwise an empty list.
    """
    target, shares = goal.version, function.shares
    old = old if old and old.id in shares else None
    in_use = function.in_use
    spare = [other for other in function.versions.values() if other in in_use or other.is_kept_warm]
    spare = [other for other in spare if other.id != target.id and other is not old]
    for version in spare:
        builder.mark_leaving(version)
    if old and not shares.keys().isdisjoint(other.id for other in spare):
        builder.set_weights({old.id: 100})
    for version in spare:
        builder.retire(version)
    if old and old.instances and not any(other.instances for other in spare):
        return _rolling_replace(builder, goal, old)
    _start_alongside(builder, function, goal, old)
    return [old] if old else []


def _rolling_replace(builder: PlanBuilder, goal: RolloutGoal, old: VersionState) -> list[VersionState]:
    """Plan to replace the instances of the version `old`, one at a time, with those of the version in `goal`.

    Return `[old]` if `old` still has instances after these steps, so that the caller can plan to stop them. Otherwise
    return an empty list.
    """
    target = goal.version
    if len(goal.specs) > 1 or len(old.specs) > 1 or goal.specs[0].gpu.upper() != old.specs[0].gpu.upper():
        raise Invalid("--replace needs both versions to have one GPU specification, for the same GPU.")
    gpu_ratio = _gpus_per_instance(goal.specs) / _gpus_per_instance(old.specs)
    initial_count, old_count = target.instances, old.instances
    total = max(1, _total_minimum(goal.specs), min(int(old_count / gpu_ratio), _total_maximum(goal.specs)))
    builder.mark_leaving(old)
    _start_target(builder, goal, initial_count)
    for count in range(initial_count + 1, total + 1):
        remaining = max(0, old.instances - ceil((count - initial_count) * gpu_ratio))
        if 0 < remaining < old_count:
            builder.ensure_deployed(old, [old.specs[0].changed(min_instances=remaining, max_instances=remaining)])
            builder.add(WaitDrained(old.id, remaining))
        elif remaining < old_count:
            # Move the traffic first, so that calls queue for the new version and do not wake the old one.
            builder.set_weights({target.id: 100})
            builder.retire(old)
            builder.add(WaitForCapacity(target.id))
        old_count = remaining
        _start_target(builder, goal, count)
        if old_count and count < total:
            builder.set_weights(to_percentages({old.id: old_count, target.id: count}))
    return [old] if old_count else []


def _gpus_per_instance(specs: Specs) -> int:
    counts = re.search(r"_(\d+)x(?:\.x(\d+))?$", specs[0].instance_type, re.IGNORECASE)
    return int(counts[1]) * int(counts[2] or 1) if counts else 1
