"""The commands that show and change a function: `list`, `status`, `scale`, `traffic` and `delete`."""

import textwrap
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from fnplane.commands import output
from fnplane.commands.options import duration_option
from fnplane.commands.output import short
from fnplane.commands.remote import FunctionName, Remote, connect, live, wants_json

if TYPE_CHECKING:
    from fnplane.client import Deployment, Stats, Version

app = typer.Typer()

_EVENTS_SHOWN, _VERSIONS_SHOWN = 5, 10
_FROM_BEST = ("ACTIVE", "DEGRADING", "DEPLOYING", "DEGRADED", "ERROR")
T = TypeVar("T")


def if_allowed(ask: Callable[[], list[T]]) -> list[T]:
    """Return `fetch()`, or an empty list if the API responds with Forbidden or NotFound.

    This is for optional details that a narrow credential, or a function shared by another account, does not expose.
    """
    from fnplane.client import Forbidden, NotFound

    try:
        return ask()
    except (Forbidden, NotFound):
        return []


@app.command("list", cls=Remote)
def list_functions(context: typer.Context) -> None:
    """List the functions."""
    client = connect(context)
    functions = client.functions()
    if wants_json(context):
        output.print_json(
            [{"id": it.id, "name": it.name, "versions": [v.raw for v in it.versions]} for it in functions]
        )
        return
    deployments = {it.version_id: it for it in if_allowed(client.deployments)}
    rows = []
    for function in functions:
        shown = min(reversed(live(function)), key=lambda it: (*_FROM_BEST, it.status).index(it.status))
        name = function.name + (" (shared)" if shown.shared else "")
        placed = _placed(deployments.get(shown.id))
        made = function.latest.created_at
        rows.append((name, shown.status, *placed, len(function.versions), made, short(function.id)))
    headings = ("NAME", "STATUS", "RUNS ON", "BOUNDS", "VERSIONS>", "CHANGED", "ID")
    output.table(headings, rows, "There are no functions yet. `fnplane init` writes a first one.")


@app.command(cls=Remote)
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
    details = {it.id: client.describe(it) for it in live(function)}
    versions = [details.get(it.id, it) for it in reversed(function.versions)]
    deployments = {it.version_id: it for it in if_allowed(client.deployments) if it.function_id == function.id}
    weights = dict(if_allowed(lambda: list(client.traffic(function).weights.items())))
    stats = {it.version_id: it for it in if_allowed(lambda: client.stats(function, seconds=seconds))}
    if wants_json(context):
        described = [_document(it, deployments.get(it.id), stats.get(it.id)) for it in versions]
        output.print_json({"id": function.id, "name": function.name, "weights": weights, "versions": described})
        return
    output.say(f"{function.name} ({function.id}), over the last {seconds} s\n")
    rows = [
        (
            short(it.id),
            it.status,
            f"{weights.get(it.id, 0)}%" if weights else None,
            *_placed(deployments.get(it.id)),
            _instances(it),
            *_figures(stats.get(it.id)),
        )
        for number, it in enumerate(versions)
        if number < _VERSIONS_SHOWN or it.id in details
    ]
    output.table(
        ("VERSION", "STATUS", "TRAFFIC>", "RUNS ON", "BOUNDS", "UP", "CALLS>", "ERRORS>", "P50>", "P95>"), rows
    )
    if len(rows) < len(versions):
        output.say(f"--json also has {len(versions) - len(rows)} older.")
    for deployment in deployments.values():
        for trouble in deployment.troubles:
            output.say(f"\nVersion {short(deployment.version_id)} lacks instances:")
            output.say(textwrap.indent(trouble.error, "  "))
    events = if_allowed(lambda: [(it, event) for it in details.values() for event in client.events(it)])
    if latest := sorted(events, key=lambda pair: pair[1].time)[-_EVENTS_SHOWN:]:
        output.say("")
        told = [(event.time, short(it.id), event.reason, event.message.partition("\n")[0]) for it, event in latest]
        output.table(("WHEN", "VERSION", "EVENT", "MESSAGE"), told)


def _document(version: "Version", deployment: "Deployment | None", stats: "Stats | None") -> dict[str, object]:
    return version.raw | {"deployment": deployment and deployment.raw, "stats": stats and stats.raw}


def _placed(deployment: "Deployment | None") -> tuple[str, str]:
    specifications = deployment.specifications if deployment else []
    types = ", ".join(it.instance_type.rpartition(".")[2] for it in specifications)
    return types, ", ".join(f"{it.min_instances}-{it.max_instances}" for it in specifications)


def _instances(version: "Version") -> str | None:
    if "activeInstances" not in version.raw:
        return None
    running = sum(it.status == "RUNNING" for it in version.instances)
    starting = sum(it.status == "STARTING" for it in version.instances)
    return f"{running}" + (f" (+{starting})" if starting else "")


def _figures(stats: "Stats | None") -> tuple[object, ...]:
    if stats is None or not stats.calls:
        return (stats and 0, None, None, None)
    errors = f"{stats.errors:,} ({stats.errors / stats.calls:.1%})" if stats.errors else 0
    return stats.calls, errors, _latency(stats.p50_ms), _latency(stats.p95_ms)


def _latency(ms: float | None) -> str | None:
    return None if ms is None else f"{ms / 1000:.1f} s" if ms >= 999.5 else f"{ms:.{0 if ms >= 10 else 1}f} ms"
