"""The `fnplane deploy` and `rollback` commands."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands.common import ApiCommand, FunctionName, connect, report
from fnplane.commands.logs import follow_in_background
from fnplane.commands.options import argument, duration_option, flag, option

if TYPE_CHECKING:
    from fnplane.deploy.rollout import RolloutResult

FILE_NAME = "fnplane.yaml"

KeepWarm = Annotated[
    timedelta | None, duration_option("Keep the outgoing version running this long, for a fast rollback.")
]
Replace = Annotated[
    bool,
    flag("--replace", "If no GPUs are spare, free some by stopping the outgoing version's instances one at a time."),
]
DryRun = Annotated[bool, flag("--dry-run", "Print the steps, and change nothing.")]

app = typer.Typer()


@app.command(cls=ApiCommand)
def deploy(
    context: typer.Context,
    file: Annotated[
        Path, argument(f"A YAML description, a folder with a {FILE_NAME}, or an NVCF JSON definition.")
    ] = Path(),
    deployment: Annotated[Path | None, argument("The deployment file for an NVCF JSON definition.")] = None,
    canary: Annotated[
        int | None,
        typer.Option(min=1, max=99, metavar="PERCENT", help="Give the new version only this share of calls."),
    ] = None,
    keep_warm: KeepWarm = None,
    replace: Replace = False,
    dry_run: DryRun = False,
    upgrade: Annotated[
        bool, flag("--upgrade", "Resolve the requirements anew, instead of keeping the pinned versions.")
    ] = False,
    watch: Annotated[bool, flag("--watch", "Deploy again each time a file is saved, and follow the logs.")] = False,
) -> None:
    """Deploy a function from its description file. Calls keep succeeding, but --replace may delay or fail some."""
    _check_options(keep_warm, {"--canary": canary, "--keep-warm": keep_warm, "--replace": replace})
    if watch and dry_run:
        raise typer.BadParameter("--watch deploys, so it cannot be given with --dry-run.")
    from fnplane.deploy import rollout
    from fnplane.deploy.plan import RolloutOptions

    file = file / FILE_NAME if file.is_dir() else file
    options = RolloutOptions(canary, keep_warm, replace)
    if watch:
        from fnplane.deploy.watch import deploy_on_changes

        reporter = _report_and_follow_logs(context)
        deploy_on_changes(connect(context), file, deployment, options, upgrade=upgrade, on_deployed=reporter)
    outcome = rollout.deploy(connect(context), file, deployment, options, dry_run=dry_run, upgrade=upgrade)
    report(context, outcome.document, outcome.message)


def _report_and_follow_logs(context: typer.Context) -> Callable[["RolloutResult"], None]:
    """Return a function that prints a deploy's result, and makes sure that the function's logs are being followed."""
    followers: dict[str, Thread] = {}

    def on_deployed(outcome: "RolloutResult") -> None:
        report(context, outcome.document, outcome.message)
        if (id := outcome.document["functionId"]) not in followers or not followers[id].is_alive():
            followers[id] = follow_in_background(context, id)

    return on_deployed


@app.command(cls=ApiCommand)
def rollback(
    context: typer.Context,
    name: FunctionName,
    to: Annotated[str | None, option("The version to return to, by id prefix.", "VERSION")] = None,
    keep_warm: KeepWarm = None,
    replace: Replace = False,
    dry_run: DryRun = False,
) -> None:
    """Restore the previous version or traffic split, or abandon a canary."""
    _check_options(keep_warm, {"--keep-warm": keep_warm, "--replace": replace})
    from fnplane.deploy import rollout
    from fnplane.deploy.plan import RolloutOptions

    outcome = rollout.roll_back(connect(context), name, to, RolloutOptions(None, keep_warm, replace), dry_run)
    report(context, outcome.document, outcome.message)


def _check_options(keep_warm: timedelta | None, exclusive_options: dict[str, object]) -> None:
    """Raise a usage error if `--keep-warm` is not from 1s to 364d, or if several `exclusive_options` are set."""
    if keep_warm is not None and not timedelta(0) < keep_warm <= timedelta(days=364):
        raise typer.BadParameter("--keep-warm must be from 1s to 364d.")
    if len(chosen := [name for name, value in exclusive_options.items() if value]) > 1:
        raise typer.BadParameter(f"{' and '.join(chosen)} each say what becomes of the old version, so give one.")
