"""The commands that change a function: `scale`, `traffic` and `delete`."""

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import (
    ApiCommand,
    FunctionName,
    VersionId,
    connect,
    report,
    wants_json,
)
from fnplane.commands.options import Yes, argument, duration_option, flag, option, parse_pairs
from fnplane.commands.output import short_id
from fnplane.deploy.formatting import iso_duration

if TYPE_CHECKING:
    from fnplane.client import Client, Deployment, Function, Specification, Version

app = typer.Typer()


@app.command(cls=ApiCommand)
def scale(
    context: typer.Context,
    name: FunctionName,
    min_instances: Annotated[int | None, option("The minimum number of instances.", "NUMBER", "--min")] = None,
    max_instances: Annotated[int | None, option("The maximum number of instances.", "NUMBER", "--max")] = None,
    idle: Annotated[timedelta | None, duration_option("Idle time before scaling down to the minimum.")] = None,
    version: VersionId = None,
    gpu: Annotated[
        str | None, option("Which GPU or instance type to scale, if the deployment has several.", "NAME")
    ] = None,
) -> None:
    """Change a function's minimum and maximum instances."""
    fields = {
        "minInstances": min_instances,
        "maxInstances": max_instances,
        "scaleToZeroAfter": None if idle is None else iso_duration(idle),
    }
    if not (changes := {field: value for field, value in fields.items() if value is not None}):
        raise typer.BadParameter("Give --min, --max or --idle.")
    client = connect(context)
    function = client.function(name)
    chosen = function.version(version) if version else _serving_version(client, function)
    deployment = client.deployment(chosen)
    specification = _select_specification(deployment, gpu)
    client.scale(deployment, specification, changes)
    deployment = client.deployment(chosen)
    updated = next(it for it in deployment.specifications if it.id == specification.id)
    bounds = f"{updated.min_instances} to {updated.max_instances} instances"
    report(context, deployment.raw, f"Version {short_id(chosen.id)} of {function.name} now has {bounds}.")


def _serving_version(client: "Client", function: "Function") -> "Version":
    """Return the version that receives the function's calls. Exit with an error unless there is exactly one."""
    deployed = [version for version in function.versions if version.status != "INACTIVE"]
    if len(deployed) > 1:
        weights = client.traffic(function).weights
        deployed = [version for version in deployed if weights.get(version.id)] or deployed
    if not deployed:
        output.fail(f"{function.name} is not deployed.")
    if len(deployed) > 1:
        output.fail(
            "Several versions serve it. Choose one with --version: "
            f"{', '.join(version.id[:8] for version in deployed)}."
        )
    return deployed[0]


def _select_specification(deployment: "Deployment", gpu: str | None) -> "Specification":
    """Return the deployment's GPU specification whose GPU, instance type or id is `gpu`.

    If `gpu` is None, every specification matches. Exit with an error unless exactly one matches.
    """

    def names(spec: "Specification") -> set[str]:
        return {name.lower() for name in (spec.gpu, spec.instance_type, spec.instance_type.rpartition(".")[2], spec.id)}

    matches = [spec for spec in deployment.specifications if gpu is None or gpu.lower() in names(spec)]
    if len(matches) != 1:
        known = ", ".join(f"{spec.instance_type} ({spec.id})" for spec in deployment.specifications)
        output.fail(f"Choose one of its specifications with --gpu: {known}.")
    return matches[0]


@app.command(cls=ApiCommand)
def traffic(
    context: typer.Context,
    name: FunctionName,
    shares: Annotated[
        list[str] | None, argument("Shares that sum to 100, such as `3f9a=90 latest=10`.", "VERSION=PERCENT")
    ] = None,
    clear: Annotated[bool, flag("--clear", "Remove the split, so that any deployed version takes calls.")] = False,
) -> None:
    """Show or set each version's share of a function's calls."""
    percents = {id: share.removesuffix("%") for id, share in parse_pairs(shares or [], "VERSION=PERCENT").items()}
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
        output.print_line(f"{function.name} has no split, so any version that is deployed takes calls.")
    else:
        previous = split.previous or {}
        shown = [it for it in function.versions if it.id in split.weights | previous or it.status != "INACTIVE"]
        rows = [
            (
                short_id(version.id),
                version.status,
                f"{split.weights.get(version.id, 0)}%",
                f"{previous.get(version.id, 0)}%" if previous else None,
            )
            for version in reversed(shown)
        ]
        output.print_table(("VERSION", "STATUS", "TRAFFIC>", "BEFORE>"), rows)


@app.command(cls=ApiCommand)
def delete(context: typer.Context, name: FunctionName, version: VersionId = None, yes: Yes = False) -> None:
    """Delete a function, or one version of it."""
    client = connect(context)
    function = client.function(name)
    to_delete = [function.version(version)] if version else function.versions
    description = (
        f"version {short_id(to_delete[0].id)} of {function.name}" if version else f"{function.name} ({function.id})"
    )
    output.confirm(f"Delete {description}?", yes)
    for target in to_delete:
        client.delete(target)
    report(context, {"id": function.id, "deleted": [it.id for it in to_delete]}, f"Deleted {description}.")
