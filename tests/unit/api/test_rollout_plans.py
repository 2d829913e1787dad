"""Table tests of the steps that are planned for a rollout.

Versions are called A, B and so on in order of creation, and each version's code is named after its letter.
"""

from dataclasses import replace
from datetime import timedelta
from itertools import takewhile
from uuid import UUID

import pytest

from fnplane_api.rollouts import goal, steps
from fnplane_api.rollouts.plan import plan_rollout, plan_with_less_room
from fnplane_api.rollouts.state import NEW_VERSION_ID, FunctionState, VersionSettings, VersionState, canonical_specs
from fnplane_api.rollouts.undo import plan_undeploy, plan_undo
from fnplane_contracts.api.deployments import GpuSpecFields
from fnplane_contracts.api.rollouts import RolloutOptions
from fnplane_contracts.errors import Invalid
from fnplane_contracts.routing import FunctionStatus as Status

A, B, C, D = IDS = [UUID(letter * 32) for letter in "abcd"]


def specs_of(minimum=0, maximum=4, gpus=1, concurrency=1):
    bounds = {"min_instances": minimum, "max_instances": maximum, "max_request_concurrency": concurrency}
    return canonical_specs([GpuSpecFields(gpu="H100", instance_type=f"H100_{gpus}x", **bounds)])


def apply_steps(function, planned):
    """Return the function's state after the planned steps, assuming that each one succeeds."""
    versions, weights, previous = dict(function.versions), function.weights, function.previous
    new = IDS[len(versions)]

    def change(step, **fields):
        id = new if step.version == NEW_VERSION_ID else step.version
        versions[id] = replace(versions[id], **fields)

    for step in planned:
        match step:
            case steps.RegisterVersion():
                versions[new] = VersionState(new, state=step.state)
            case steps.SetTraffic():
                weights, previous = (
                    {new if id == NEW_VERSION_ID else id: it for id, it in step.weights.items()},
                    weights,
                )
                versions |= {id: replace(versions[id], is_kept_warm=False) for id in weights}
            case steps.SaveState():
                change(step, state=step.state)
            case steps.UpdateSettings():
                change(step, settings=step.settings)
            case steps.Deploy():
                change(
                    step, specs=step.specs, status=Status.DEPLOYING if step.specs[0].min_instances else Status.ACTIVE
                )
            case steps.Resize():
                change(step, specs=step.specs)
            case steps.WaitHealthy():
                change(step, status=Status.ACTIVE, instances=max(step.needed, step.preferred))
            case steps.Undeploy():
                change(step, status=Status.INACTIVE, specs=[], instances=0, is_kept_warm=False)
            case steps.WaitDrained():
                change(step, instances=step.remaining)
            case steps.KeepWarm():
                change(step, is_kept_warm=True)
    return FunctionState(A, versions, weights, previous)


def deploy(code, *args, canary=None, keep_warm=None, replace=False, tags=None, **fields):
    options = RolloutOptions(canary=canary, keep_warm=keep_warm and timedelta(hours=keep_warm), replace=replace)
    settings, specs = VersionSettings(tags=tags), specs_of(*args, **fields)

    def plan(function):
        # A version with the same code but another concurrency is the next one to be created.
        identical = [UUID(code * 32), *([B] if "concurrency" in fields else [])]
        return plan_rollout(function, goal.goal_for_deploy(function, identical, settings, specs), options)

    return plan


def rollback(**options):
    return lambda function: plan_rollout(function, goal.goal_for_rollback(function), RolloutOptions(**options))


def traffic(weights):
    return lambda function: [steps.SetTraffic(weights)]


def state_after(*commands):
    function = FunctionState()
    for command in commands:
        function = apply_steps(function, command(function))
    return function


def summarize(planned):
    """Return a deploy plan's steps as one abbreviated line, in which `N` stands for the new version."""
    text = "; ".join(steps.describe(planned))
    for long, short in {"the new version": "N", "a" * 8: "A", "b" * 8: "B", "c" * 8: "C", " of H100_1x": ""}.items():
        text = text.replace(long, short)
    for word in (
        " a new version",
        " instances of",
        " instance of",
        " instances",
        " instance",
        " to be healthy",
        " with",
    ):
        text = text.replace(word, "")
    return text


def outcome(function):
    """Return what a rollout left behind, as three values.

    The first is each version's share of the traffic. The second gives each deployed version's minimum and maximum
    instance counts, and whether it is kept warm. The third is the set of deployed versions whose rollout is unfinished.
    """
    deployed = {id: it for id, it in function.versions.items() if it.is_deployed}
    bounds = {
        id: (it.specs[0].min_instances, it.specs[0].max_instances, it.is_kept_warm) for id, it in deployed.items()
    }
    return function.shares, bounds, {id for id, it in deployed.items() if it.stage}


ROLLOUTS = {
    "the first": ([], deploy("a"), "Register; Deploy N 1 to 4; Wait for 1 N; Give N 0 to 4"),
    "no change": ([deploy("a")], deploy("a"), ""),
    "bounds": ([deploy("a")], deploy("a", maximum=8), "Give A 0 to 8"),
    "tags": ([deploy("a")], deploy("a", tags=["x"]), "Update the settings of A"),
    "a change": (
        [deploy("a")],
        deploy("b"),
        "Send 100% to A; Register; Deploy N 1 to 4; Wait for 1 N; Send 100% to N; Undeploy A; Drain A; Give N 0 to 4",
    ),
    "concurrency, of a busy function": (
        [deploy("a", 3)],
        deploy("a", 1, concurrency=2),
        "Send 100% to A; Register; Deploy N 3 to 4; Wait for 3 N; Send 100% to N; Undeploy A; Drain A; Give N 1 to 4",
    ),
    "an earlier description, keeping warm": (
        [deploy("a", 1), deploy("b", 1)],
        deploy("a", 1, keep_warm=1),
        "Deploy A 1 to 4; Wait for 1 A; Send 100% to A; Keep B warm for 1:00:00",
    ),
    "a canary": (
        [deploy("a", 4)],
        deploy("b", 4, canary=10),
        "Send 100% to A; Register; Deploy N 1 to 4; Wait for 1 N; Send 90% to A, 10% to N",
    ),
    "a wider canary": (
        [deploy("a", 4), deploy("b", 4, canary=10)],
        deploy("b", 4, canary=60),
        "Give B 3 to 4; Wait for 3 B; Send 40% to A, 60% to B",
    ),
    "another canary": (
        [deploy("a", 1), deploy("b", 1, canary=60)],
        deploy("c", 1, canary=5),
        "Register; Deploy N 1 to 4; Wait for 1 N; Send 95% to A, 5% to N; Undeploy B; Drain B",
    ),
    "promotion": (
        [deploy("a", 4), deploy("b", 4, canary=10)],
        deploy("b", 4),
        "Give B 4 to 4; Wait for 4 B; Send 100% to B; Undeploy A; Drain A",
    ),
    "the old description during a canary": (
        [deploy("a"), deploy("b", canary=60)],
        deploy("a"),
        "Send 100% to A; Undeploy B; Drain B",
    ),
    "after a canary was promoted by its share alone": (
        [deploy("a", 1), deploy("b", 1, canary=10), traffic({B: 100})],
        deploy("c", 1),
        "Register; Deploy N 1 to 4; Wait for 1 N; Send 100% to N; Undeploy A; Drain A; Undeploy B; Drain B",
    ),
    "after an undeploy": (
        [deploy("a"), deploy("b"), plan_undeploy],
        deploy("c", 1),
        "Register; Deploy N 1 to 4; Wait for 1 N; Send 100% to N",
    ),
    "replacing three": (
        [deploy("a", 3)],
        deploy("b", 3, replace=True),
        "Send 100% to A; Register; Deploy N 0 to 4; Wait until N can queue calls; "
        "Give A 2 to 2; Drain A to 2; Give N 1 to 4; Wait for 1 N; Send 67% to A, 33% to N; "
        "Give A 1 to 1; Drain A to 1; Give N 2 to 4; Wait for 2 N; Send 33% to A, 67% to N; "
        "Send 100% to N; Undeploy A; Drain A; Pass the freed GPUs to N; Give N 3 to 4; Wait for 3 N",
    ),
    "replacing two small by one large": (
        [deploy("a", 2)],
        deploy("b", 1, gpus=2, replace=True),
        "Send 100% to A; Register; Deploy N 0 to 4 of H100_2x; Wait until N can queue calls; "
        "Send 100% to N; Undeploy A; Drain A; Pass the freed GPUs to N; Give N 1 to 4 of H100_2x; Wait for 1 N",
    ),
    "replacing a warm version": (
        [deploy("a", 1), deploy("b", 1, keep_warm=1)],
        deploy("c", 1, replace=True),
        "Register; Undeploy A; Drain A; Deploy N 1 to 4; Wait for 1 N; Send 100% to N; Undeploy B; Drain B",
    ),
}
ROLLBACKS = {
    "to what is undeployed": (
        [deploy("a", 2, 3), deploy("b"), deploy("b", maximum=9)],
        rollback(),
        "Deploy A 2 to 3; Wait for 2 A; Send 100% to A; Undeploy B; Drain B",
    ),
    "to what is warm": (
        [deploy("a", 1), deploy("b", keep_warm=1)],
        rollback(),
        "Wait for 1 A; Send 100% to A; Undeploy B; Drain B",
    ),
    "of a canary": ([deploy("a"), deploy("b", canary=60)], rollback(), "Send 100% to A; Undeploy B; Drain B"),
    "of a promotion": (
        [deploy("a", 1), deploy("b", canary=10), deploy("b", keep_warm=1)],
        rollback(),
        "Wait for 1 A; Send 100% to A; Undeploy B; Drain B",
    ),
    "of an undeploy": ([deploy("a"), deploy("b", 2), plan_undeploy], rollback(), "Deploy B 2 to 4; Wait for 2 B"),
    "of a deploy that followed an undeploy": (
        [deploy("a", 1), plan_undeploy, deploy("b")],
        rollback(),
        "Send 100% to B; Deploy A 1 to 4; Wait for 1 A; Send 100% to A; Undeploy B; Drain B",
    ),
    "a second time": (
        [deploy("a", 1), deploy("b"), deploy("c"), rollback()],
        rollback(),
        "Deploy A 1 to 4; Wait for 1 A; Send 100% to A; Undeploy B; Drain B",
    ),
    "to the bounds that a replacement took away": (
        [deploy("a", 2), deploy("b", 2, replace=True)],
        rollback(),
        "Deploy A 2 to 4; Wait for 2 A; Send 100% to A; Undeploy B; Drain B",
    ),
}
CASES = ROLLOUTS | ROLLBACKS
each_case = pytest.mark.parametrize(("earlier", "command", "expected"), CASES.values(), ids=CASES)


@each_case
def test_plan_has_the_expected_steps(earlier, command, expected):
    assert summarize(command(state_after(*earlier))) == expected


@each_case
def test_rerun_after_any_interruption_reaches_the_same_state(earlier, command, expected):
    before = state_after(*earlier)
    planned = command(before)
    for done in range(1, len(planned)):
        interrupted = apply_steps(before, planned[:done])
        assert outcome(apply_steps(interrupted, command(interrupted))) == outcome(apply_steps(before, planned)), (
            planned[done]
        )


@pytest.mark.parametrize(("earlier", "command", "expected"), ROLLOUTS.values(), ids=ROLLOUTS)
def test_rerun_after_completion_plans_nothing(earlier, command, expected):
    assert command(state_after(*earlier, command)) == []


@pytest.mark.parametrize("command", [deploy("b", 3), deploy("b", 3, canary=10), deploy("b", 3, replace=True)])
def test_failure_or_rollback_at_any_step_restores_the_old_version(command):
    before = state_after(deploy("a", 3))
    planned = command(before)
    for done in range(2, len(planned)):
        interrupted = apply_steps(before, planned[:done])
        if not any(isinstance(step, steps.Commit) for step in planned[:done]):
            assert outcome(apply_steps(interrupted, plan_undo(before, interrupted, VersionState(B)))) == outcome(before)
        if isinstance(planned[done], steps.WaitHealthy):
            # The result is the same if it is the second run that fails.
            assert outcome(
                apply_steps(interrupted, plan_undo(interrupted, interrupted, interrupted.versions[B]))
            ) == outcome(before)
        assert outcome(apply_steps(interrupted, rollback()(interrupted))) == outcome(before), planned[done]


@pytest.mark.parametrize("command", [deploy("b", 4), deploy("b", 4, canary=60)])
def test_a_canary_without_room_to_grow_stays_as_it_was(command):
    before = state_after(deploy("a", 4), deploy("b", 4, canary=10))
    interrupted = apply_steps(
        before, list(takewhile(lambda it: not isinstance(it, steps.WaitHealthy), command(before)))
    )
    assert interrupted != before
    assert apply_steps(interrupted, plan_undo(before, interrupted, before.versions[B], only_lacks_room=True)) == before


def test_a_version_deployed_through_the_api_is_taken_over():
    versions = {id: VersionState(id, status=Status.ACTIVE, specs=specs_of(1), instances=1) for id in (A, B)}
    function = FunctionState(A, versions)
    assert summarize(deploy("c", 1)(function)) == (
        "Send 50% to A, 50% to B; Register; Deploy N 1 to 4; Wait for 1 N; Send 100% to N; "
        "Undeploy A; Drain A; Undeploy B; Drain B"
    )
    assert goal.goal_for_rollback(replace(function, weights={B: 100}, previous={A: 70, B: 30})) == {A: 70, B: 30}


@pytest.mark.parametrize(
    ("earlier", "command", "message"),
    [
        ([], deploy("a", canary=10), "none serves"),
        ([deploy("a")], deploy("a", maximum=9, canary=10), "needs a new version"),
        ([deploy("a")], rollback(), "No version served before"),
    ],
)
def test_impossible_rollout_is_refused(earlier, command, message):
    with pytest.raises(Invalid, match=message):
        command(state_after(*earlier))


def test_undeploy_stops_every_version_even_in_the_middle_of_a_rollout():
    before = state_after(deploy("a", 1), deploy("b", 3, keep_warm=1))
    planned = deploy("c", 1, canary=10)(before)
    for done in range(len(planned) + 1):
        interrupted = apply_steps(before, planned[:done])
        undeployed = apply_steps(interrupted, plan_undeploy(interrupted))
        assert outcome(undeployed) == ({}, {}, set())
        assert plan_undeploy(undeployed) == []
        assert outcome(apply_steps(undeployed, rollback()(undeployed))) == ({B: 100}, {B: (3, 4, False)}, set())


def test_a_failed_change_in_place_restores_the_settings_too():
    before = state_after(deploy("a", 1), deploy("a", 1, tags=["old"]))
    changed = apply_steps(before, deploy("a", 4, tags=["new"])(before)[:2])
    undone = apply_steps(changed, plan_undo(before, changed, before.versions[A]))
    assert (changed.versions[A].settings.tags, undone.versions[A].settings.tags) == (["new"], ["old"])
    assert outcome(undone) == outcome(before)


@pytest.mark.parametrize("attempt", [rollback(), deploy("b", 2)])
def test_a_failed_or_interrupted_restart_leaves_an_undeployed_function_as_it_was(attempt):
    before = state_after(deploy("a"), deploy("b", 2), plan_undeploy)
    starting = apply_steps(before, list(takewhile(lambda it: not isinstance(it, steps.WaitHealthy), attempt(before))))
    for planned in (plan_undo(before, starting, before.versions[B]), plan_undeploy(starting)):
        assert summarize(rollback()(apply_steps(starting, planned))) == "Deploy B 2 to 4; Wait for 2 B"


@pytest.mark.parametrize("only_lacks_room", [True, False])
def test_a_failed_deploy_leaves_a_former_canary_serving_if_the_old_version_is_deleted(only_lacks_room):
    promoted = state_after(deploy("a", 1), deploy("b", 1, canary=10), traffic({B: 100}))
    before = replace(promoted, versions={B: promoted.versions[B]})
    planned = deploy("b", 4)(before)
    starting = apply_steps(before, list(takewhile(lambda it: not isinstance(it, steps.WaitHealthy), planned)))
    undo = plan_undo(before, starting, before.versions[B], only_lacks_room=only_lacks_room)
    assert outcome(apply_steps(starting, undo)) == ({B: 100}, {B: (1, 4, False)}, set())


@pytest.mark.parametrize(
    ("own", "needed", "current", "placed", "expected"),
    [
        pytest.param([0], 1, [3], [2], [2], id="fewer instances"),
        pytest.param([0], 1, [1], [0], None, id="no instance"),
        pytest.param([3], 3, [4], [2], None, id="below the version's minimum"),
        pytest.param([4], 1, [3], [1], [1], id="a canary needs only its part of the minimum"),
        pytest.param([0, 0], 1, [3, 0], [1, 0], [1, 2], id="the rest moves to the next specification"),
        pytest.param([0, 0], 1, [1, 2], [1, 1], [1, 1], id="the next one is short too"),
        pytest.param([0, 0], 1, [0, 1], [0, 0], None, id="nothing moves back"),
        pytest.param([0, 0, 0], 1, [4, 2, 0], [0, 2, 0], [0, 4, 2], id="a maximum holds"),
        pytest.param([1, 0], 1, [3, 0], [0, 0], None, id="a specification's own minimum stays"),
    ],
)
def test_instances_without_room_move_to_the_next_specification_or_are_left_out(own, needed, current, placed, expected):
    def specs(minimums):
        return [specs_of(minimum)[0].changed(preferred_order=n + 1) for n, minimum in enumerate(minimums)]

    target = goal.RolloutGoal(VersionState(A), VersionSettings(), specs(own), "arriving")
    plan = plan_with_less_room(steps.WaitHealthy(A, needed, sum(current)), target, specs(current), placed)
    assert plan == ([steps.Resize(A, specs(expected)), steps.WaitHealthy(A, needed, sum(expected))] if expected else [])
