"""The commands that change a function: `scale`, `traffic` and `delete`."""

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.options import Yes, argument, duration_option, flag, iso, option, pairs
from fnplane.commands.output import short
from fnplane.commands.remote import FunctionName, Remote, VersionId, connect, report, wants_json

if TYPE_CHECKING:
    from fnplane.client import Client, Deployment, Function, Specification, Version

app = typer.Typer()


@app.command(cls=Remote)
def scale(
    context: typer.Context,
    name: FunctionName,
    least: Annotated[int | None, option("The minimum number of instances.", "NUMBER", "--min")] = None,
    most: Annotated[int | None, option("The maximum number of instances.", "NUMBER", "--max")] = None,
    idle: Annotated[timedelta | None, duration_option("Idle time before scaling down to the minimum.")] = None,
    version: VersionId = None,
    gpu: Annotated[str | None, option("The GPU or instance type to change, if there are several.", "NAME")] = None,
) -> None:
    """Change a function's minimum and maximum instances."""
    given = {"minInstances": least, "maxInstances": most, "scaleToZeroAfter": None if idle is None else iso(idle)}
    if not (changes := {field: value for field, value in given.items() if value is not None}):
        raise typer.BadParameter("Give --min, --max or --idle.")
    client = connect(context)
    function = client.function(name)
    chosen = function.version(version) if version else _serving(client, function)
    deployment = client.deployment(chosen)
    specification = _specification(deployment, gpu)
    client.scale(deployment, specification, changes)
    deployment = client.deployment(chosen)
    now = next(it for it in deployment.specifications if it.id == specification.id)
    bounds = f"{now.min_instances} to {now.max_instances} instances"
    report(context, deployment.raw, f"Version {short(chosen.id)} of {function.name} now has {bounds}.")


def _serving(client: "Client", function: "Function") -> "Version":
    """Return the one version that receives the function's calls, or exit with an error."""
    deployed = [it for it in function.versions if it.status != "INACTIVE"]
    if len(deployed) > 1:
        weights = client.traffic(function).weights
        deployed = [it for it in deployed if weights.get(it.id)] or deployed
    if not deployed:
        output.fail(f"{function.name} is not deployed.")
    if len(deployed) > 1:
        output.fail(f"Several versions serve it. Choose one with --version: {', '.join(it.id[:8] for it in deployed)}.")
    return deployed[0]


def _specification(deployment: "Deployment", gpu: str | None) -> "Specification":
    """Return the deployment's one specification that matches `--gpu`, or exit with an error."""

    def names(it: "Specification") -> set[str]:
        return {name.lower() for name in (it.gpu, it.instance_type, it.instance_type.rpartition(".")[2], it.id)}

    fitting = [it for it in deployment.specifications if gpu is None or gpu.lower() in names(it)]
    if len(fitting) != 1:
        known = ", ".join(f"{it.instance_type} ({it.id})" for it in deployment.specifications)
        output.fail(f"Choose one of its specifications with --gpu: {known}.")
    return fitting[0]


@app.command(cls=Remote)
def traffic(
    context: typer.Context,
    name: FunctionName,
    shares: Annotated[
        list[str] | None, argument("Shares that sum to 100, such as 3f9a=90 latest=10.", "VERSION=PERCENT")
    ] = None,
    clear: Annotated[bool, flag("--clear", "Remove the split, so that any deployed version takes calls.")] = False,
) -> None:
    """Show or set each version's share of a function's calls."""
    percents = {id: share.removesuffix("%") for id, share in pairs(shares or [], "VERSION=PERCENT").items()}
    if not all(map(str.isdecimal, percents.values())):
        raise typer.BadParameter("A share is a whole number of percent.")
    if clear and percents:
        raise typer.BadParameter("--clear takes no shares.")
    client = connect(context)
    function = client.function(name)
    weights = {function.version(id).id: int(percent) for id, percent in percents.items()}
    if len(weights) < len(shares or ()):
        raise typer.BadParameter("A version is named twice.")
    if weights or clear:
        client.split_traffic(function, weights)
    split = client.traffic(function)
    if wants_json(context):
        output.print_json(split.raw)
    elif not split.weights:
        output.say(f"{function.name} has no split, so any version that is deployed takes calls.")
    else:
        before = split.previous or {}
        shown = [it for it in function.versions if it.id in split.weights | before or it.status != "INACTIVE"]
        rows = [
            (short(it.id), it.status, f"{split.weights.get(it.id, 0)}%", f"{before.get(it.id, 0)}%" if before else None)
            for it in reversed(shown)
        ]
        output.table(("VERSION", "STATUS", "TRAFFIC>", "BEFORE>"), rows)


@app.command(cls=Remote)
def delete(context: typer.Context, name: FunctionName, version: VersionId = None, yes: Yes = False) -> None:
    """Delete a function, or one version of it."""
    client = connect(context)
    function = client.function(name)
    doomed = [function.version(version)] if version else function.versions
    what = f"version {short(doomed[0].id)} of {function.name}" if version else f"{function.name} ({function.id})"
    output.confirm(f"Delete {what}?", yes)
    for each in doomed:
        client.delete(each)
    report(context, {"id": function.id, "deleted": [it.id for it in doomed]}, f"Deleted {what}.")
