"""Plans the steps that take a function to a rollout's goal, and the steps that undo a failed rollout.

This module does no I/O.
"""

import re
from dataclasses import dataclass
from datetime import timedelta
from math import ceil

from fnplane.client import Invalid
from fnplane.rollout.draft import Draft, at_least
from fnplane.rollout.goal import Goal
from fnplane.rollout.state import NEW, Function, Specs, Stage, Version, differences, in_percent, spec_differences
from fnplane.rollout.steps import Amend, Drain, FindRoom, Prove, Register, Step, Undeploy
from fnplane_core.clients.api import FunctionStatus


@dataclass(frozen=True)
class Manner:
    """The options that control what happens to the old version during a rollout."""

    canary: int | None = None
    """The percentage of calls for the new version. If it is set, the old version keeps the rest."""
    keep_warm: timedelta | None = None
    """How long the old version keeps running after its traffic has moved."""
    replace: bool = False
    """Take the old version's GPUs for the new one, because there are no spare GPUs."""


def plan(function: Function, goal: Goal, manner: Manner) -> list[Step]:
    """Return the steps that take the function from its current state to the goal."""
    draft, target, shares = Draft(function), goal.version, function.shares
    old = predecessor(function, target)
    others = [it for it in function.in_use if it.id != target.id]
    if target.id in shares and not (others or target.stage):
        _adjust(draft, goal)
        if manner.canary and draft.steps:
            raise Invalid("--canary needs a new version, and this change is made to the one that serves.")
        return draft.steps
    if manner.canary and not (old and old.id in shares):
        raise Invalid("--canary needs another version to take the rest of the calls, and none serves.")
    if old and not function.weights:
        draft.split(shares)
    _introduce(draft, goal, old)
    if manner.canary and old:
        _as_canary(draft, function, goal, old, manner.canary, [it for it in others if it.id != old.id])
        return draft.steps
    if manner.replace:
        others = _make_room(draft, function, goal, old)
    else:
        _beside(draft, function, goal, old)
    _hand_over(draft, function, target, others, manner.keep_warm)
    draft.run(target, goal.specs)
    draft.settle(target)
    return draft.steps


def predecessor(function: Function, target: Version) -> Version | None:
    """Return the version that `target` replaces, which serves again if the rollout fails."""
    if target.is_coming and target.specs:
        return function.get(target.memo.fallback)
    stable = function.stable
    return stable if stable and stable.id != target.id else None


def _minimum(specs: Specs) -> int:
    return sum(it.min_instances for it in specs)


def _maximum(specs: Specs) -> int:
    return sum(it.max_instances for it in specs)


def _adjust(draft: Draft, goal: Goal) -> None:
    """Plan the changes for a goal whose version is already the one that serves."""
    target = goal.version
    if differences(target.definition, goal.definition):
        draft.add(Amend(target.id, goal.definition))
    if spec_differences(target.specs, goal.specs):
        draft.run(target, goal.specs)
        if _minimum(goal.specs) > _minimum(target.specs):
            draft.add(Prove(target.id, _minimum(goal.specs)))
        draft.remember(target, target.memo.changed(specs=goal.specs))


def _introduce(draft: Draft, goal: Goal, old: Version | None) -> None:
    """Register the goal's version if it is new, record the rollout in its annotation, and update its settings."""
    target = goal.version
    memo = target.memo.changed(specs=goal.specs, stage=goal.stage, fallback=old and old.id)
    if old and goal.stage is Stage.ARRIVING:
        memo = memo.changed(replaces=old.id)
    if target.id == NEW:
        draft.add(Register(goal.definition, memo))
    draft.remember(target, memo)
    if differences(target.definition, goal.definition):
        draft.add(Amend(target.id, goal.definition))


def _start(draft: Draft, goal: Goal, needed: int, hoped: int = 0) -> None:
    """Deploy the goal's version, and wait for `needed` healthy instances, or for `preferred` if there is room."""
    hoped = max(needed, min(hoped, _maximum(goal.specs)))
    draft.run(goal.version, at_least(goal.specs, hoped))
    draft.add(Prove(goal.version.id, needed, hoped))


def _beside(draft: Draft, function: Function, goal: Goal, old: Version | None) -> None:
    """Start the goal's version next to the old one, with as many instances so that it can take the load.

    A rollback starts only the minimum, to be faster.
    """
    if function.stable is goal.version and not goal.version.stage:
        return
    is_urgent = goal.stage is Stage.RETURNING
    _start(draft, goal, max(1, _minimum(goal.specs)), old.instances if old and not is_urgent else 0)


def _as_canary(draft: Draft, function: Function, goal: Goal, old: Version, percent: int, others: list[Version]) -> None:
    """Start the goal's version with `percent` of the calls, leave `old` the rest, and retire `others`."""
    target, minimum = goal.version, ceil(_minimum(goal.specs) * percent / 100)
    weights = {old.id: 100 - percent, target.id: percent}
    if function.shares != weights or minimum > _minimum(target.specs):
        _start(draft, goal, max(1, minimum), ceil(old.instances * percent / 100))
    for other in others:
        draft.dismiss(other)
    draft.split(weights)
    draft.run(target, at_least(goal.specs, minimum))
    for other in others:
        draft.retire(other)


def _hand_over(
    draft: Draft, function: Function, target: Version, others: list[Version], keep_warm: timedelta | None
) -> None:
    """Send all calls to `target`, and retire `others`."""
    for other in others:
        draft.dismiss(other)
    if others or function.weights:
        draft.split({target.id: 100})
    for other in others:
        draft.retire(other, keep_warm)


def _make_room(draft: Draft, function: Function, goal: Goal, old: Version | None) -> list[Version]:
    """Start the goal's version on the GPUs of the function's other versions. Return those that stay deployed."""
    target, shares = goal.version, function.shares
    old = old if old and old.id in shares else None
    in_use = function.in_use
    spare = [it for it in function.versions.values() if it in in_use or it.is_kept_warm]
    spare = [it for it in spare if it.id != target.id and it is not old]
    for version in spare:
        draft.dismiss(version)
    if old and not shares.keys().isdisjoint(it.id for it in spare):
        draft.split({old.id: 100})
    for version in spare:
        draft.retire(version)
    if old and old.instances and not any(it.instances for it in spare):
        return _one_at_a_time(draft, goal, old)
    _beside(draft, function, goal, old)
    return [old] if old else []


def _one_at_a_time(draft: Draft, goal: Goal, old: Version) -> list[Version]:
    """Replace the old version's instances one at a time. Return the old version if any of its instances remain."""
    target = goal.version
    if len(goal.specs) > 1 or len(old.specs) > 1 or goal.specs[0].gpu.upper() != old.specs[0].gpu.upper():
        raise Invalid("--replace needs both versions to have one GPU specification, for the same GPU.")
    size = _gpus_each(goal.specs) / _gpus_each(old.specs)
    has, kept = target.instances, old.instances
    total = max(1, _minimum(goal.specs), min(int(kept / size), _maximum(goal.specs)))
    draft.dismiss(old)
    _start(draft, goal, has)
    for count in range(has + 1, total + 1):
        left = max(0, old.instances - ceil((count - has) * size))
        if 0 < left < kept:
            draft.run(old, [old.specs[0].changed(min_instances=left, max_instances=left)])
            draft.add(Drain(old.id, left))
        elif left < kept:  # Move the traffic first, so calls queue for the new version and do not wake the old.
            draft.split({target.id: 100})
            draft.retire(old)
            draft.add(FindRoom(target.id))
        kept = left
        _start(draft, goal, count)
        if kept and count < total:
            draft.split(in_percent({old.id: kept, target.id: count}))
    return [old] if kept else []


def _gpus_each(specs: Specs) -> int:
    counts = re.search(r"_(\d+)x(?:\.x(\d+))?$", specs[0].instance_type, re.IGNORECASE)
    return int(counts[1]) * int(counts[2] or 1) if counts else 1


def undo(before: Function, now: Function, target: Version, *, only_lacks_room: bool = False) -> list[Step]:
    """Return the steps that restore the function's state `before` a failed rollout.

    `target` is the goal's version as it was before the rollout, but with the id that it has now.
    """
    draft, old, shares = Draft(now), predecessor(before, target), before.shares
    if only_lacks_room and old and target.id in shares:  # A canary that could not grow keeps its previous size.
        draft.run(target, target.specs)
        draft.remember(target, target.memo)
        return draft.steps
    if target.id in shares and (old or target.stage is Stage.ARRIVING):
        shares = {old.id: 100} if old else {}
    restored = [(now.versions[id], before.versions[id].own_specs) for id in shares if id in now.versions]
    for version, specs in restored:
        if not version.is_deployed:  # With a minimum of 0 it accepts calls at once, and queues them.
            draft.run(version, at_least(specs, 0))
    if shares and now.weights:
        draft.split(shares)
    failed = now.get(target.id)
    if failed and failed.id not in shares:
        if failed.status is not FunctionStatus.INACTIVE:
            draft.add(Undeploy(failed.id, graceful=failed.id in now.shares and failed.instances > 0), Drain(failed.id))
        draft.settle(failed)
    for version, specs in restored:
        if not version.is_deployed:
            draft.add(FindRoom(version.id))
        if version.stage is not Stage.ARRIVING or len(shares) == 1:  # Leave an earlier rollout's canary as it is.
            draft.run(version, specs)
            draft.settle(version)
    return draft.steps
