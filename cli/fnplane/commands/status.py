"""The commands that show functions: `list` and `status`."""

import textwrap
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, FunctionName, active_versions, connect, list_or_empty, wants_json
from fnplane.commands.options import duration_option
from fnplane.commands.output import short_id

if TYPE_CHECKING:
    from fnplane.client import Client, Deployment, Stats, Summary, Version, VersionSummary

app = typer.Typer()

_EVENTS_SHOWN, _VERSIONS_SHOWN = 5, 10
_NEEDS_NO_EXPLANATION = ("ACTIVE", "IDLE", "NOT_DEPLOYED")


@app.command("list", cls=ApiCommand)
def list_functions(context: typer.Context) -> None:
    """List the functions, and say why any of them cannot serve calls."""
    client = connect(context)
    listed, summaries = client.functions(), {it.function_id: it for it in client.summaries()}
    # A function can be deleted between the two requests.
    functions = [(it, summaries[it.id]) for it in listed if it.id in summaries]
    if wants_json(context):
        output.print_json(
            [
                {"id": it.id, "name": it.name, "versions": [v.raw for v in it.versions], "summary": summary.raw}
                for it, summary in functions
            ]
        )
        return
    deployments = {it.version_id: it for it in list_or_empty(client.deployments)}
    rows = []
    for function, summary in functions:
        deployed = [it for it in summary.versions if it.version_id in deployments]
        busiest = max(deployed, key=lambda it: it.share, default=None)
        name = function.name + (" (shared)" if function.latest.shared else "")
        placement = _placement_cells(deployments[busiest.version_id] if busiest else None)
        changed_at = function.latest.created_at
        rows.append((name, summary.state, *placement, len(function.versions), changed_at, short_id(function.id)))
    headings = ("NAME", "STATUS", "RUNS ON", "BOUNDS", "VERSIONS>", "CHANGED", "ID")
    output.print_table(headings, rows, "There are no functions yet. `fnplane init` writes a first one.")
    if notes := [f"{it.name}: {it.message}" for _, it in functions if it.state not in _NEEDS_NO_EXPLANATION]:
        output.print_note("\n" + "\n".join(notes))


@app.command(cls=ApiCommand)
def status(
    context: typer.Context,
    name: FunctionName,
    last: Annotated[timedelta | None, duration_option("The period of the stats, up to 15m. Default: 5m.")] = None,
) -> None:
    """Show whether a function serves calls, and each version's share, instances, errors and latency."""
    if last is not None and not timedelta(0) < last <= timedelta(minutes=15):
        raise typer.BadParameter("--last must be from 1s to 15m.")
    client = connect(context)
    function, seconds = client.function(name), int(last.total_seconds()) if last else 300
    summary = client.summary(function)
    deployments = {it.version_id: it for it in list_or_empty(client.deployments) if it.function_id == function.id}
    stats = {it.version_id: it for it in list_or_empty(lambda: client.stats(function, seconds=seconds))}
    # The service whose outage makes the state unknown also has the versions' instances and events.
    inspectable = [] if summary.state == "UNKNOWN" else active_versions(function)
    if wants_json(context):
        details = {it.id: client.describe(it) for it in inspectable}
        versions = [details.get(it.id, it) for it in reversed(function.versions)]
        documents = [_version_document(it, deployments.get(it.id), stats.get(it.id)) for it in versions]
        weights = dict(list_or_empty(lambda: list(client.traffic(function).weights.items())))
        output.print_json(
            {
                "id": function.id,
                "name": function.name,
                "weights": weights,
                "versions": documents,
                "summary": summary.raw,
            }
        )
        return
    _print_summary(summary)
    output.print_line(f"\nOver the last {seconds} s:")
    _print_versions(function.versions, summary, deployments, stats)
    _print_problems(summary, deployments)
    _print_events(client, inspectable)


def _print_summary(summary: "Summary") -> None:
    output.print_line(f"{summary.name} ({summary.function_id}): {summary.state}\n{summary.message}")
    if rollout := summary.rollout:
        waiting = f" ({rollout.waiting_for})" if rollout.waiting_for else ""
        output.print_line(
            f"Rollout {short_id(rollout.id)} ({rollout.action.lower()}) is {rollout.status}: {rollout.message}{waiting}"
        )


def _print_versions(
    versions: "list[Version]", summary: "Summary", deployments: "dict[str, Deployment]", stats: "dict[str, Stats]"
) -> None:
    summaries = {it.version_id: it for it in summary.versions}
    rows = [
        (
            short_id(version.id),
            summaries[version.id].state if version.id in summaries else "NOT_DEPLOYED",
            _traffic_cell(summaries.get(version.id)),
            *_placement_cells(deployments.get(version.id)),
            _instances_cell(summaries.get(version.id)),
            *_stats_cells(stats.get(version.id)),
        )
        for number, version in enumerate(reversed(versions))
        if number < _VERSIONS_SHOWN or version.id in summaries
    ]
    output.print_table(
        ("VERSION", "STATUS", "TRAFFIC>", "RUNS ON", "BOUNDS", "UP", "CALLS>", "ERRORS>", "P50>", "P95>"), rows
    )
    if len(rows) < len(versions):
        output.print_line(f"--json also has {len(versions) - len(rows)} older.")


def _print_problems(summary: "Summary", deployments: "dict[str, Deployment]") -> None:
    """Print each troubled version's errors with their log lines, or else its summary if that adds anything."""
    for version in summary.versions:
        deployment = deployments.get(version.version_id)
        problems = deployment.troubles if deployment else []
        for problem in problems:
            output.print_line(f"\nVersion {short_id(version.version_id)} lacks instances:")
            output.print_line(textwrap.indent(problem.error, "  "))
        is_in_function_message = len(summary.versions) == 1 or version.share or version.weight
        if not (problems or is_in_function_message or version.state in _NEEDS_NO_EXPLANATION):
            output.print_line(f"\nVersion {short_id(version.version_id)}: {version.message}")


def _print_events(client: "Client", versions: "list[Version]") -> None:
    events = list_or_empty(lambda: [(it, event) for it in versions for event in client.events(it)])
    if latest := sorted(events, key=lambda pair: pair[1].time)[-_EVENTS_SHOWN:]:
        output.print_line("")
        rows = [(event.time, short_id(it.id), event.reason, event.message.partition("\n")[0]) for it, event in latest]
        output.print_table(("WHEN", "VERSION", "EVENT", "MESSAGE"), rows)


def _traffic_cell(version: "VersionSummary | None") -> str | None:
    if version is None:
        return None
    differs = version.weight is not None and version.weight != version.share
    return f"{version.share:g}%" + (f" (set to {version.weight}%)" if differs else "")


def _version_document(version: "Version", deployment: "Deployment | None", stats: "Stats | None") -> dict[str, object]:
    return version.raw | {"deployment": deployment and deployment.raw, "stats": stats and stats.raw}


def _placement_cells(deployment: "Deployment | None") -> tuple[str, str]:
    specifications = deployment.specifications if deployment else []
    types = ", ".join(spec.instance_type.rpartition(".")[2] for spec in specifications)
    return types, ", ".join(f"{spec.min_instances}-{spec.max_instances}" for spec in specifications)


def _instances_cell(version: "VersionSummary | None") -> str | None:
    if version is None or (counts := version.instances) is None:
        return None
    unready = counts.starting + counts.unhealthy
    return f"{counts.ready}" + (f" (+{unready})" if unready else "")


def _stats_cells(stats: "Stats | None") -> tuple[object, ...]:
    if stats is None or not stats.calls:
        return (stats and 0, None, None, None)
    errors = f"{stats.errors:,} ({stats.errors / stats.calls:.1%})" if stats.errors else 0
    return stats.calls, errors, _format_latency(stats.p50_ms), _format_latency(stats.p95_ms)


def _format_latency(ms: float | None) -> str | None:
    return None if ms is None else f"{ms / 1000:.1f} s" if ms >= 999.5 else f"{ms:.{0 if ms >= 10 else 1}f} ms"
