"""The `fnplane deploy`, `rollback` and `undeploy` commands. Each submits a rollout, and follows it."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fnplane.commands.common import ApiCommand, FunctionName, client_options, connect, report
from fnplane.commands.logs import follow_in_background
from fnplane.commands.options import argument, duration_option, flag, option
from fnplane.commands.rollout import Detach, report_rollout, result_document

if TYPE_CHECKING:
    from threading import Thread

    from fnplane.client import Client, Rollout
    from fnplane.deploy.preparation import PreparedDeploy

KeepWarm = Annotated[
    timedelta | None, duration_option("Keep the outgoing version running this long, for a fast rollback.")
]
Replace = Annotated[
    bool,
    flag("--replace", "If no GPUs are spare, free some by stopping the outgoing version's instances one at a time."),
]
DryRun = Annotated[bool, flag("--dry-run", "Print the steps, and change nothing.")]
IdempotencyKey = Annotated[
    str | None, option("Any text, such as a CI job's id. A repeat with this key follows the first rollout.", "KEY")
]

app = typer.Typer()


@app.command(cls=ApiCommand)
def deploy(
    context: typer.Context,
    file: Annotated[
        Path, argument("A YAML description, a folder with a fnplane.yaml, or an NVCF JSON definition.")
    ] = Path(),
    deployment: Annotated[Path | None, argument("The deployment file for an NVCF JSON definition.")] = None,
    canary: Annotated[
        int | None,
        typer.Option(min=1, max=99, metavar="PERCENT", help="Give the new version only this share of calls."),
    ] = None,
    auto: Annotated[
        timedelta | None, duration_option("Promote the canary after this time, or abandon it if it is clearly worse.")
    ] = None,
    keep_warm: KeepWarm = None,
    replace: Replace = False,
    dry_run: DryRun = False,
    upgrade: Annotated[
        bool, flag("--upgrade", "Resolve the requirements anew, instead of keeping the pinned versions.")
    ] = False,
    watch: Annotated[bool, flag("--watch", "Deploy again each time a file is saved, and follow the logs.")] = False,
    detach: Detach = False,
    idempotency_key: IdempotencyKey = None,
) -> None:
    """Deploy a function from its description file. Calls keep succeeding, but --replace may delay or fail some."""
    options = _option_fields(canary, auto, keep_warm, replace)
    for name, value in (("--dry-run", dry_run), ("--detach", detach), ("--idempotency-key", idempotency_key)):
        if watch and value:
            raise typer.BadParameter(f"--watch deploys again and again, so it cannot be given with {name}.")
    from fnplane.deploy import following, preparation
    from fnplane.deploy.config_file import find_description
    from fnplane.deploy.progress import ProgressReporter

    file, api, progress = find_description(file), connect(context), ProgressReporter()
    if watch:
        from fnplane.deploy.watch import deploy_on_changes

        followers: dict[str, Thread] = {}

        def on_deployed(prepared: "PreparedDeploy", rollout: "Rollout") -> None:
            _report_deploy(context, api, file, prepared, rollout)
            if (id := rollout.function_id) not in followers or not followers[id].is_alive():
                followers[id] = follow_in_background(context, id)

        deploy_on_changes(api, file, deployment, options, upgrade=upgrade, on_deployed=on_deployed)
    prepared = preparation.prepare(api, file, deployment, options, progress, dry_run=dry_run, upgrade=upgrade)
    if dry_run:
        if parties := prepared.authorized_parties:
            progress.print_line(f"A deploy also shares the function with {', '.join(parties)}.")
        _report_plan(context, api, prepared.request, {"runtime": prepared.runtime} if prepared.runtime else {})
        return
    rollout = following.submit_deploy(api, prepared, idempotency_key, progress)
    is_detached = detach and rollout.ended_at is None
    _report_deploy(context, api, file, prepared, rollout if is_detached else following.follow(api, rollout, progress))


@app.command(cls=ApiCommand)
def rollback(
    context: typer.Context,
    name: FunctionName,
    to: Annotated[str | None, option("The version to return to, by id prefix.", "VERSION")] = None,
    keep_warm: KeepWarm = None,
    replace: Replace = False,
    dry_run: DryRun = False,
    detach: Detach = False,
    idempotency_key: IdempotencyKey = None,
) -> None:
    """Restore the previous version or traffic split, or abandon a canary."""
    options, api = _option_fields(None, None, keep_warm, replace), connect(context)
    function = api.function(name)
    request = options | {"action": "ROLLBACK", "functionId": function.id, "versionId": to and function.version(to).id}
    _run(context, api, request, idempotency_key, dry_run=dry_run, detach=detach)


@app.command(cls=ApiCommand)
def undeploy(context: typer.Context, name: FunctionName, dry_run: DryRun = False, detach: Detach = False) -> None:
    """Stop a function once its calls have ended. It keeps its versions and secrets, and a rollback starts it again."""
    api = connect(context)
    request = {"action": "UNDEPLOY", "functionId": api.function(name).id}
    _run(context, api, request, None, dry_run=dry_run, detach=detach)


def _run(
    context: typer.Context, api: "Client", request: dict[str, Any], key: str | None, *, dry_run: bool, detach: bool
) -> None:
    if dry_run:
        _report_plan(context, api, request, {})
        return
    from fnplane.deploy import following
    from fnplane.deploy.progress import ProgressReporter

    rollout = following.submit(api, request, key, progress := ProgressReporter())
    report_rollout(context, rollout if detach and not rollout.ended_at else following.follow(api, rollout, progress))


def _report_plan(context: typer.Context, api: "Client", request: dict[str, Any], fields: dict[str, Any]) -> None:
    plan = api.plan_rollout(request)
    changes = [f"Changed: {', '.join(plan.changes)}."] if plan.changes else []
    steps = [*changes, f"To roll out {plan.name}:", *(f"  {step}" for step in plan.steps)]
    lines = [*(steps if plan.steps else [plan.message]), *plan.warnings]
    report(context, result_document(plan) | fields, "\n".join(lines))


def _report_deploy(
    context: typer.Context, api: "Client", file: Path, prepared: "PreparedDeploy", rollout: "Rollout"
) -> None:
    from fnplane.deploy.call_example import call_example

    connection = client_options(context)
    owner = connection.get("account") or None
    example = call_example(
        api.server, prepared.definition, rollout.function_id, connection, owner=owner, folder=file.parent
    )
    fields = {"url": example.url} | ({"runtime": prepared.runtime} if prepared.runtime else {})
    report_rollout(context, rollout, fields, [f"URL: {example.url}", *([example.command] if example.command else [])])


def _option_fields(
    canary: int | None, auto: timedelta | None, keep_warm: timedelta | None, replace: bool
) -> dict[str, Any]:
    """Return the options as fields of a rollout request. Raise a usage error if they do not go together."""
    from fnplane.client.rollouts import DeployOptions, option_fields

    for name, duration in (("--auto", auto), ("--keep-warm", keep_warm)):
        if duration is not None and not timedelta(seconds=1) <= duration <= timedelta(days=364):
            raise typer.BadParameter(f"{name} must be from 1s to 364d.")
    exclusive = {"--canary": canary, "--keep-warm": keep_warm, "--replace": replace}
    if len(chosen := [name for name, value in exclusive.items() if value]) > 1:
        raise typer.BadParameter(f"{' and '.join(chosen)} each say what becomes of the old version, so give one.")
    if auto and not canary:
        raise typer.BadParameter("--auto judges a canary, so it needs --canary.")
    return option_fields(DeployOptions(canary=canary, auto=auto, keep_warm=keep_warm, replace=replace))
