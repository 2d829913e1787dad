"""The `fnplane rollout` commands, and the report of a rollout's result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, FunctionName, connect, report, wants_json
from fnplane.commands.options import argument, flag

if TYPE_CHECKING:
    from fnplane.client import Client, Rollout, RolloutPlan

app = typer.Typer()

Detach = Annotated[bool, flag("--detach", "Do not follow the rollout. It goes on in the control plane.", "-d")]


@app.command("list", cls=ApiCommand)
def list_rollouts(
    context: typer.Context, name: Annotated[str | None, argument("List only this function's.", "FUNCTION")] = None
) -> None:
    """List the rollouts of the last week."""
    rollouts = connect(context).rollouts(name)
    if wants_json(context):
        output.print_json([rollout.raw for rollout in rollouts])
        return
    rows = [
        (
            output.short_id(it.id),
            it.name,
            it.action,
            it.status,
            output.short_id(it.version_id),
            it.created_at,
            it.started_by,
        )
        for it in rollouts
    ]
    output.print_table(("ID", "FUNCTION", "ACTION", "STATUS", "VERSION", "STARTED", "BY"), rows, "There are none.")


@app.command(cls=ApiCommand)
def follow(context: typer.Context, name: FunctionName) -> None:
    """Print the events of a function's latest rollout, until it ends. Exit with 1 unless it succeeds."""
    api = connect(context)
    report_rollout(context, _follow(api, _latest(api, name), from_start=True))


@app.command(cls=ApiCommand)
def promote(context: typer.Context, name: FunctionName, detach: Detach = False) -> None:
    """Give a function's canary all the calls."""
    api = connect(context)
    rollout = api.promote_rollout(_latest(api, name))
    report_rollout(context, rollout if detach else _follow(api, rollout))


@app.command(cls=ApiCommand)
def abandon(context: typer.Context, name: FunctionName, detach: Detach = False) -> None:
    """Undo a function's rollout that is in progress, such as a canary."""
    from fnplane.client import RolloutFailed

    api = connect(context)
    rollout = api.abandon_rollout(_latest(api, name))
    try:
        rollout = rollout if detach else _follow(api, rollout)
    except RolloutFailed as error:
        if (rollout := error.rollout).status != "ABANDONED":
            raise
    if rollout.status == "SUCCEEDED":
        output.fail(f"It was too late to abandon the rollout. {rollout.message} A rollback undoes a deploy.", 1)
    report_rollout(context, rollout)


def result_document(plan: "RolloutPlan") -> dict[str, Any]:
    """Return what `--json` prints for a rollout, or for the plan of a dry run."""
    fields = ("name", "functionId", "versionId", "changes", "steps", "warnings")
    document = {field: plan.raw.get(field) for field in fields} | {"dryRun": "id" not in plan.raw}
    return document | ({"rolloutId": plan.raw["id"], "status": plan.raw["status"]} if "id" in plan.raw else {})


def report_rollout(
    context: typer.Context, rollout: "Rollout", fields: dict[str, Any] | None = None, lines: Sequence[str] = ()
) -> None:
    """Print a rollout's result, with further `fields` for `--json` and further `lines` for people."""
    message, name = rollout.message, rollout.name
    if rollout.status == "CANARY":
        message += f" `fnplane rollout promote {name}` promotes it, and `fnplane rollout abandon {name}` undoes it."
    elif rollout.ended_at is None:
        message = f"Rollout {rollout.id} is in progress. `fnplane rollout follow {name}` shows it."
    report(context, result_document(rollout) | (fields or {}), "\n".join([message, *lines]))


def _latest(api: "Client", name: str) -> "Rollout":
    rollouts = api.rollouts(name)
    if not rollouts:
        output.fail(f"{name} has had no rollout in the last week.", 3)
    return next((rollout for rollout in rollouts if rollout.ended_at is None), rollouts[0])


def _follow(api: "Client", rollout: "Rollout", *, from_start: bool = False) -> "Rollout":
    from fnplane.deploy import following
    from fnplane.deploy.progress import ProgressReporter

    seen = 0 if from_start or not rollout.events else rollout.events[-1].number
    return following.follow(api, rollout, ProgressReporter(), after_event=seen)
