"""Runs `deploy` and `rollback` from start to finish, and builds the messages that report the result."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from uuid import UUID

from fnplane import client
from fnplane.rollout.goal import Goal, fixed, of_rollback, of_wish
from fnplane.rollout.plan import Manner, plan, predecessor
from fnplane.rollout.progress import Progress
from fnplane.rollout.remote import Remote
from fnplane.rollout.runner import Runner
from fnplane.rollout.state import NEW, Function, Stage, Weights, differences
from fnplane.rollout.steps import Prove, Remember, Split, Step, short
from fnplane.rollout.watch import OUTAGES, Failed, NoRoom
from fnplane.rollout.wish import read
from fnplane_core.clients.ess import SecretData


@dataclass(frozen=True)
class Outcome:
    """The result of a deploy or a rollback, as a message for people and as the document for `--json`."""

    sentence: str
    document: dict[str, Any]


def deploy(
    api: client.Client, file: Path, deployment: Path | None, manner: Manner, dry_run: bool, code_dir: Path
) -> Outcome:
    """Deploy the function that `file` describes. A process's code is copied to a folder in `code_dir`."""
    wish = read(file, deployment, os.environ, lambda: _offers(api), code_dir)
    name, definition = wish.definition.name, fixed(wish.definition)
    named = [it for it in api.functions() if it.name == name and not it.latest.shared]
    if len(named) > 1:
        raise client.Conflict(f"Several functions are named {name}: {', '.join(it.id for it in named)}.")
    remote = Remote(api, named[0] if named else None)
    function = remote.observe(like=lambda it: not differences(fixed(it), definition))
    if wish.code and not dry_run:
        try:
            wish.code.keep()
        except OSError as error:
            raise client.Error(f"The code cannot be copied to {wish.code.copy}: {error}.") from error
    return _carry_out(name, remote, function, of_wish(function, wish), manner, dry_run, wish.secrets)


def roll_back(api: client.Client, name: str, to: str | None, manner: Manner, dry_run: bool) -> Outcome:
    """Roll a function back to its previous version or split, or to the version `to`."""
    found = api.function(name)
    remote, chosen = Remote(api, found), UUID(found.version(to).id) if to else None
    function = remote.observe(also=[chosen] if chosen else [])
    goal = of_rollback(function, chosen)
    if isinstance(goal, Goal):
        return _carry_out(found.name, remote, function, goal, manner, dry_run, {})
    if manner.keep_warm:
        raise client.Invalid("--keep-warm has nothing to keep: this rollback only restores the split before.")
    if not dry_run:
        remote.split(goal)
    sentence = f"{Split(goal)}." if dry_run else f"{found.name} is back to {_shares(goal)}."
    return Outcome(sentence, _document(found.name, remote, None, [], [Split(goal)], dry_run))


def _instance_types(api: client.Client) -> list[client.InstanceType] | None:
    try:
        return api.instance_types()
    except client.Forbidden:  # An API key can deploy, but cannot list instance types.
        return None


def _offers(api: client.Client) -> dict[str, list[str]] | None:
    kinds = _instance_types(api)
    return None if kinds is None else {it.gpu: [each.name for each in kinds if each.gpu == it.gpu] for it in kinds}


def _carry_out(
    name: str, remote: Remote, function: Function, goal: Goal, manner: Manner, dry_run: bool, secrets: SecretData
) -> Outcome:
    planned, version = plan(function, goal, replace(manner, replace=False)), goal.version
    changes = f"Changed: {', '.join(goal.changes)}." if goal.changes else ""
    if not planned:
        state = f"{_shares(function.shares)}" if manner.canary else f"version {short(version.id)} is {version.status}"
        return Outcome(f"{name} is up to date: {state}.", _document(name, remote, version.id, [], [], dry_run))
    if dry_run:
        warning = _shortage(remote.api, goal, planned)
        if warning and manner.replace:
            planned, warning = plan(function, goal, manner), ""
        lines = [changes, f"To roll out {name}:", *(f"  {it}" for it in _shown(planned)), warning]
        return Outcome("\n".join(filter(None, lines)), _document(name, remote, version.id, goal.changes, planned, True))
    progress, is_rollback = Progress(), goal.stage is Stage.RETURNING
    progress.tell(f"Rolling back {name}." if is_rollback else f"Deploying {name}. {changes}".strip(), "bold")
    runner = Runner(remote, progress, goal, secrets)
    try:
        runner.roll(function, manner)
    except Failed as failure:
        raise client.Error(_verdict(name, remote, function, runner.version_id, failure, manner)) from failure
    except (KeyboardInterrupt, *OUTAGES):
        is_undoable = not is_rollback and predecessor(function, version)
        or_else = f", and `fnplane rollback {name}` undoes it" if is_undoable else ""
        progress.tell(f"Interrupted. The same command completes it{or_else}.", "yellow")
        raise
    sentence = f"Version {short(runner.version_id)} of {name} takes all calls."
    if manner.canary:
        sentence = (
            f"Version {short(runner.version_id)} of {name} takes {manner.canary}% of the calls. "
            f"Deploy again without --canary to promote it, or `fnplane rollback {name}` to abandon it."
        )
    return Outcome(sentence, _document(name, remote, runner.version_id, goal.changes, planned, False))


def _shortage(api: client.Client, goal: Goal, planned: list[Step]) -> str:
    """Return a warning if the plan needs more instances than there is room for, or else an empty string.

    This is an estimate, because only the scheduler applies cluster filters and quotas.
    """
    needed = max((it.needed for it in planned if isinstance(it, Prove)), default=0) - goal.version.instances
    wanted = {spec.instance_type for spec in goal.specs}
    free = [it.available for it in _instance_types(api) or () if it.name in wanted]
    if needed <= 0 or not free or None in free or (room := sum(filter(None, free))) >= needed:
        return ""
    return f"GPUs are short: there is room for {room} more instances, and this needs {needed}. See --replace."


def _verdict(name: str, remote: Remote, before: Function, version: UUID, failure: Failed, manner: Manner) -> str:
    try:
        shares = remote.observe().shares
    except OUTAGES:
        return f"Version {short(version)} failed.\n{failure}"
    since = "As before," if shares == before.shares else "Now"
    now = f"{since} {name} has {_shares(shares)}." if shares else f"{name} is not deployed."
    if not isinstance(failure, NoRoom):
        return f"Version {short(version)} failed. {now}\n{failure}"
    offer = "\n--replace takes the old version's GPUs, an instance at a time."
    can_replace = shares.keys() - {version} and not (manner.replace or manner.canary)
    return f"There are no spare GPUs. {failure} {now}{offer if can_replace else ''}"


def _shares(weights: Weights) -> str:
    return " and ".join(f"{percent}% on version {short(id)}" for id, percent in weights.items() if percent)


def _shown(planned: list[Step]) -> list[str]:
    return [str(it) for it in planned if not isinstance(it, Remember)]


def _document(
    name: str, remote: Remote, version: UUID | None, changes: list[str], planned: list[Step], dry_run: bool
) -> dict[str, Any]:
    return {
        "name": name,
        "functionId": remote.function_id,
        "versionId": None if version in (None, NEW) else str(version),
        "changes": changes,
        "steps": _shown(planned),
        "dryRun": dry_run,
    }
