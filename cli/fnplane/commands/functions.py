"""The commands that show and change a function: `list`, `status`, `scale`, `traffic` and `delete`."""

import textwrap
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import (
    ApiCommand,
    FunctionName,
    VersionId,
    active_versions,
    connect,
    list_or_empty,
    report,
    wants_json,
)
from fnplane.commands.options import Yes, argument, duration_option, flag, option, parse_pairs
from fnplane.commands.output import short_id
from fnplane.deploy.formatting import iso_duration

if TYPE_CHECKING:
    from fnplane.client import Client, Deployment, Function, Specification, Stats, Version

app = typer.Typer()

_EVENTS_SHOWN, _VERSIONS_SHOWN = 5, 10
_STATUSES_BEST_FIRST = ("ACTIVE", "DEGRADING", "DEPLOYING", "DEGRADED", "ERROR")


@app.command("list", cls=ApiCommand)
def list_functions(context: typer.Context) -> None:
    """List the functions."""
    client = connect(context)
    functions = client.functions()
    if wants_json(context):
        output.print_json(
            [{"id": it.id, "name": it.name, "versions": [v.raw for v in it.versions]} for it in functions]
        )
        return
    deployments = {it.version_id: it for it in list_or_empty(client.deployments)}
    rows = []
    for function in functions:
        shown = min(
            reversed(active_versions(function)), key=lambda it: (*_STATUSES_BEST_FIRST, it.status).index(it.status)
        )
        name = function.name + (" (shared)" if shown.shared else "")
        placement = _placement_cells(deployments.get(shown.id))
        changed_at = function.latest.created_at
        rows.append((name, shown.status, *placement, len(function.versions), changed_at, short_id(function.id)))
    headings = ("NAME", "STATUS", "RUNS ON", "BOUNDS", "VERSIONS>", "CHANGED", "ID")
    output.print_table(headings, rows, "There are no functions yet. `fnplane init` writes a first one.")


@app.command(cls=ApiCommand)
def status(
    context: typer.Context,
    name: FunctionName,
    last: Annotated[timedelta | None, duration_option("The period of the stats, up to 15m. Default: 5m.")] = None,
) -> None:
    """Show each version's instances, errors and latency."""
    if last is not None and not timedelta(0) < last <= timedelta(minutes=15):
        raise typer.BadParameter("--last must be from 1s to 15m.")
    client = connect(context)
    function, seconds = client.function(name), int(last.total_seconds()) if last else 300
    details = {it.id: client.describe(it) for it in active_versions(function)}
    versions = [details.get(it.id, it) for it in reversed(function.versions)]
    deployments = {it.version_id: it for it in list_or_empty(client.deployments) if it.function_id == function.id}
    weights = dict(list_or_empty(lambda: list(client.traffic(function).weights.items())))
    stats = {it.version_id: it for it in list_or_empty(lambda: client.stats(function, seconds=seconds))}
    if wants_json(context):
        documents = [_version_document(it, deployments.get(it.id), stats.get(it.id)) for it in versions]
        output.print_json({"id": function.id, "name": function.name, "weights": weights, "versions": documents})
        return
    output.print_line(f"{function.name} ({function.id}), over the last {seconds} s\n")
    rows = [
        (
            short_id(version.id),
            version.status,
            f"{weights.get(version.id, 0)}%" if weights else None,
            *_placement_cells(deployments.get(version.id)),
            _instances_cell(version),
            *_stats_cells(stats.get(version.id)),
        )
        for number, version in enumerate(versions)
        if number < _VERSIONS_SHOWN or version.id in details
    ]
    output.print_table(
        ("VERSION", "STATUS", "TRAFFIC>", "RUNS ON", "BOUNDS", "UP", "CALLS>", "ERRORS>", "P50>", "P95>"), rows
    )
    if len(rows) < len(versions):
        output.print_line(f"--json also has {len(versions) - len(rows)} older.")
    for deployment in deployments.values():
        for problem in deployment.troubles:
            output.print_line(f"\nVersion {short_id(deployment.version_id)} lacks instances:")
            output.print_line(textwrap.indent(problem.error, "  "))
    events = list_or_empty(lambda: [(it, event) for it in details.values() for event in client.events(it)])
    if latest := sorted(events, key=lambda pair: pair[1].time)[-_EVENTS_SHOWN:]:
        output.print_line("")
        event_rows = [
            (event.time, short_id(it.id), event.reason, event.message.partition("\n")[0]) for it, event in latest
        ]
        output.print_table(("WHEN", "VERSION", "EVENT", "MESSAGE"), event_rows)


def _version_document(version: "Version", deployment: "Deployment | None", stats: "Stats | None") -> dict[str, object]:
    return version.raw | {"deployment": deployment and deployment.raw, "stats": stats and stats.raw}


def _placement_cells(deployment: "Deployment | None") -> tuple[str, str]:
    specifications = deployment.specifications if deployment else []
    types = ", ".join(spec.instance_type.rpartition(".")[2] for spec in specifications)
    return types, ", ".join(f"{spec.min_instances}-{spec.max_instances}" for spec in specifications)


def _instances_cell(version: "Version") -> str | None:
    if "activeInstances" not in version.raw:
        return None
    running = sum(instance.status == "RUNNING" for instance in version.instances)
    starting = sum(instance.status == "STARTING" for instance in version.instances)
    return f"{running}" + (f" (+{starting})" if starting else "")


def _stats_cells(stats: "Stats | None") -> tuple[object, ...]:
    if stats is None or not stats.calls:
        return (stats and 0, None, None, None)
    errors = f"{stats.errors:,} ({stats.errors / stats.calls:.1%})" if stats.errors else 0
    return stats.calls, errors, _format_latency(stats.p50_ms), _format_latency(stats.p95_ms)


def _format_latency(ms: float | None) -> str | None:
    return None if ms is None else f"{ms / 1000:.1f} s" if ms >= 999.5 else f"{ms:.{0 if ms >= 10 else 1}f} ms"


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
