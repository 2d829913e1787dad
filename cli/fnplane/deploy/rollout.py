"""Runs `deploy` and `rollback` from start to finish, and builds the messages that report the result."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from uuid import UUID

from fnplane import client
from fnplane.deploy.desired_state import read_desired_state
from fnplane.deploy.function_client import FunctionClient
from fnplane.deploy.goal import RolloutGoal, goal_for_deploy, goal_for_rollback, immutable_part
from fnplane.deploy.pinning import pin_contents
from fnplane.deploy.plan import RolloutOptions, plan_rollout, predecessor
from fnplane.deploy.progress import ProgressReporter
from fnplane.deploy.runner import RolloutHooks, RolloutRunner
from fnplane.deploy.state import NEW_VERSION_ID, FunctionState, RolloutStage, Weights, differing_fields
from fnplane.deploy.steps import SaveAnnotation, SetTraffic, Step, WaitHealthy, version_label
from fnplane.deploy.watcher import OUTAGE_ERRORS, NoCapacity, RolloutFailed
from fnplane_contracts.secrets import SecretData

_NO_HOOKS = RolloutHooks()
_STALE_SECONDS = 1


@dataclass(frozen=True)
class RolloutResult:
    """The result of a deploy or a rollback, as a message for people and as the document for `--json`."""

    message: str
    document: dict[str, Any]


def deploy(
    api: client.Client,
    file: Path,
    deployment: Path | None,
    options: RolloutOptions,
    *,
    dry_run: bool = False,
    upgrade: bool = False,
    hooks: RolloutHooks = _NO_HOOKS,
) -> RolloutResult:
    """Deploy the function that `file` describes. With `upgrade`, resolve its requirements anew."""
    desired = read_desired_state(file, deployment, os.environ, lambda: _available_types(api))
    if upgrade and not (desired.source and desired.source.requirements):
        raise client.Invalid(f"--upgrade is for a folder with requirements, and {file} describes none.")
    name, progress = desired.definition.name, ProgressReporter()
    named = [it for it in api.functions() if it.name == name and not it.latest.shared]
    if len(named) > 1:
        raise client.Conflict(f"Several functions are named {name}: {', '.join(it.id for it in named)}.")
    function_client = FunctionClient(api, named[0] if named else None)
    desired, folder = pin_contents(
        api, desired, function_client.current_definition(), progress, dry_run=dry_run, upgrade=upgrade
    )
    definition = immutable_part(desired.definition)

    def observe() -> FunctionState:
        return function_client.observe(matches=lambda it: not differing_fields(immutable_part(it), definition))

    function = observe()
    if folder and not dry_run:
        plan_rollout(function, goal_for_deploy(function, desired), replace(options, replace=False))  # May refuse.
        started_at = time.monotonic()
        folder.upload(api, progress)
        if time.monotonic() - started_at > _STALE_SECONDS:
            function = observe()
    result = _run_rollout(
        name, function_client, function, goal_for_deploy(function, desired), options, dry_run, desired.secrets, hooks
    )
    return replace(result, document=result.document | {"runtime": folder.runtime}) if folder else result


def roll_back(api: client.Client, name: str, to: str | None, options: RolloutOptions, dry_run: bool) -> RolloutResult:
    """Roll a function back to the version `to`.

    If `to` is None, undo the last change: restore the previous version, or the previous division of calls between
    versions.
    """
    registered = api.function(name)
    function_client, chosen = FunctionClient(api, registered), UUID(registered.version(to).id) if to else None
    function = function_client.observe(extra_ids=[chosen] if chosen else [])
    goal = goal_for_rollback(function, chosen)
    if isinstance(goal, RolloutGoal):
        return _run_rollout(registered.name, function_client, function, goal, options, dry_run, {})
    if options.keep_warm:
        raise client.Invalid("--keep-warm has nothing to keep: this rollback only restores the split before.")
    if not dry_run:
        function_client.split(goal)
    message = f"{SetTraffic(goal)}." if dry_run else f"{registered.name} is back to {_format_shares(goal)}."
    return RolloutResult(
        message, _result_document(registered.name, function_client, None, [], [SetTraffic(goal)], dry_run)
    )


def _instance_types(api: client.Client) -> list[client.InstanceType] | None:
    try:
        return api.instance_types()
    except client.Forbidden:  # An API key can deploy, but cannot list instance types.
        return None


def _available_types(api: client.Client) -> dict[str, list[str]] | None:
    types = _instance_types(api)
    return None if types is None else {it.gpu: [each.name for each in types if each.gpu == it.gpu] for it in types}


def _run_rollout(
    name: str,
    function_client: FunctionClient,
    function: FunctionState,
    goal: RolloutGoal,
    options: RolloutOptions,
    dry_run: bool,
    secrets: SecretData,
    hooks: RolloutHooks = _NO_HOOKS,
) -> RolloutResult:
    planned, version = plan_rollout(function, goal, replace(options, replace=False)), goal.version
    changes = f"Changed: {', '.join(goal.changes)}." if goal.changes else ""
    if not planned:
        state = (
            f"{_format_shares(function.shares)}"
            if options.canary
            else f"version {version_label(version.id)} is {version.status}"
        )
        return RolloutResult(
            f"{name} is up to date: {state}.", _result_document(name, function_client, version.id, [], [], dry_run)
        )
    if dry_run:
        warning = _capacity_warning(function_client.api, goal, planned)
        if warning and options.replace:
            planned, warning = plan_rollout(function, goal, options), ""
        lines = [changes, f"To roll out {name}:", *(f"  {it}" for it in _step_descriptions(planned)), warning]
        return RolloutResult(
            "\n".join(filter(None, lines)),
            _result_document(name, function_client, version.id, goal.changes, planned, True),
        )
    progress, is_rollback = ProgressReporter(), goal.stage is RolloutStage.RETURNING
    progress.print_line(f"Rolling back {name}." if is_rollback else f"Deploying {name}. {changes}".strip(), "bold")
    runner = RolloutRunner(function_client, progress, goal, secrets, hooks)
    try:
        runner.run(function, options)
    except RolloutFailed as failure:
        raise client.Error(
            _failure_message(name, function_client, function, runner.version_id, failure, options)
        ) from failure
    except (KeyboardInterrupt, *OUTAGE_ERRORS):
        is_undoable = not is_rollback and predecessor(function, version)
        undo_hint = f", and `fnplane rollback {name}` undoes it" if is_undoable else ""
        progress.print_line(f"Interrupted. The same command completes it{undo_hint}.", "yellow")
        raise
    message = f"Version {version_label(runner.version_id)} of {name} takes all calls."
    if options.canary:
        message = (
            f"Version {version_label(runner.version_id)} of {name} takes {options.canary}% of the calls. "
            f"Deploy again without --canary to promote it, or `fnplane rollback {name}` to abandon it."
        )
    return RolloutResult(
        message, _result_document(name, function_client, runner.version_id, goal.changes, runner.completed_steps, False)
    )


def _capacity_warning(api: client.Client, goal: RolloutGoal, planned: list[Step]) -> str:
    """Return a warning if a deploy's plan needs more instances than the clusters have room for, or else "".

    This is a warning and not an error, because the available room is only an estimate. The estimate ignores quotas, and
    any restrictions on which clusters the deployment may use. Only the control plane's scheduler applies those.
    """
    needed = max((step.needed for step in planned if isinstance(step, WaitHealthy)), default=0) - goal.version.instances
    wanted = {spec.instance_type for spec in goal.specs}
    free = [it.available for it in _instance_types(api) or () if it.name in wanted]
    if needed <= 0 or not free or None in free or (room := sum(filter(None, free))) >= needed:
        return ""
    return f"GPUs are short: there is room for {room} more instances, and this needs {needed}. See --replace."


def _failure_message(
    name: str,
    function_client: FunctionClient,
    before: FunctionState,
    version: UUID,
    failure: RolloutFailed,
    options: RolloutOptions,
) -> str:
    try:
        shares = function_client.observe().shares
    except OUTAGE_ERRORS:
        return f"Version {version_label(version)} failed.\n{failure}"
    prefix = "As before," if shares == before.shares else "Now"
    now = f"{prefix} {name} has {_format_shares(shares)}." if shares else f"{name} is not deployed."
    if not isinstance(failure, NoCapacity):
        return f"Version {version_label(version)} failed. {now}\n{failure}"
    replace_hint = "\n--replace takes the old version's GPUs, an instance at a time."
    can_replace = shares.keys() - {version} and not (options.replace or options.canary)
    return f"There are no spare GPUs. {failure} {now}{replace_hint if can_replace else ''}"


def _format_shares(weights: Weights) -> str:
    return " and ".join(f"{percent}% on version {version_label(id)}" for id, percent in weights.items() if percent)


def _step_descriptions(planned: list[Step]) -> list[str]:
    return [str(step) for step in planned if not isinstance(step, SaveAnnotation)]


def _result_document(
    name: str,
    function_client: FunctionClient,
    version: UUID | None,
    changes: list[str],
    planned: list[Step],
    dry_run: bool,
) -> dict[str, Any]:
    return {
        "name": name,
        "functionId": function_client.function_id,
        "versionId": None if version in (None, NEW_VERSION_ID) else str(version),
        "changes": changes,
        "steps": _step_descriptions(planned),
        "dryRun": dry_run,
    }
