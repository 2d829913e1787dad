"""Prints the commands' output.

Text from users and functions is always shown literally, and never interpreted as Rich markup or terminal codes.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

import typer

from fnplane.deploy.formatting import make_console, sanitise

_STATUS_STYLES = {
    **dict.fromkeys(("ACTIVE", "RUNNING", "READY", "COMPLETED"), "green"),
    **dict.fromkeys(("DEPLOYING", "DEGRADING", "STARTING", "QUEUED", "LAUNCHED", "NOT_READY"), "yellow"),
    **dict.fromkeys(("WAITING_FOR_GPUS", "UNKNOWN"), "yellow"),
    **dict.fromkeys(("ERROR", "ERRORED", "DEGRADED", "UNHEALTHY"), "red"),
    **dict.fromkeys(("START_FAILED", "CLUSTER_SILENT", "NO_CLUSTER", "NO_ROUTE", "UNAVAILABLE"), "red"),
}


def print_line(text: str) -> None:
    """Print text to standard output, with its control characters escaped."""
    typer.echo(sanitise(text))


def print_note(text: str) -> None:
    """Print text to standard error, so that it stays out of piped output. Control characters are escaped."""
    typer.echo(sanitise(text), err=True)


def fail(message: str, code: int = 1) -> NoReturn:
    """Print an error message, and exit with `code`."""
    print_note(f"fnplane: {message}")
    raise typer.Exit(code)


def confirm(question: str, yes: bool) -> None:
    """Ask for confirmation unless `yes` is set. Exit if the user declines, or there is no terminal to ask on."""
    if not yes and not sys.stdin.isatty():
        fail(f"{question} There is no terminal to ask on, so pass --yes.", 2)
    if not yes:
        typer.confirm(sanitise(question), abort=True, err=True)


def print_json(document: Any, *, one_line: bool = False) -> None:
    typer.echo(json.dumps(document, indent=None if one_line else 2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str = "") -> None:
    """Print a table or, if there are no rows, the message `if_empty`.

    A cell that is None is shown as a dash, and a datetime as a relative time such as "5m ago". End a heading with ">"
    to right-align its column.
    """
    from rich.table import Table
    from rich.text import Text

    rich_table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        rich_table.add_column(
            heading.rstrip(">"), justify="right" if heading.endswith(">") else "left", overflow="fold"
        )
    for row in rows:
        cells = zip(headings, map(_format_cell, row), strict=True)
        rich_table.add_row(
            *(Text(cell, _STATUS_STYLES.get(cell, "") if heading == "STATUS" else "") for heading, cell in cells)
        )
    if not rich_table.row_count:
        if if_empty:
            print_note(if_empty)
        return
    terminal = make_console()
    with terminal.capture() as captured:
        terminal.print(rich_table)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def short_id(id: str | None) -> str | None:
    """Return the first eight characters of an id, which the commands accept in place of the full id."""
    return id and id[:8]


def format_age(time: datetime) -> str:
    """Return a time relative to now, such as "5m ago" or "in 3d"."""
    seconds = (datetime.now(UTC) - time).total_seconds()
    size, unit = next(
        (pair for pair in ((86400, "d"), (3600, "h"), (60, "m")) if abs(seconds) >= 2 * pair[0]), (1, "s")
    )
    return f"{max(0, seconds) // size:.0f}{unit} ago" if seconds > -60 else f"in {-seconds // size:.0f}{unit}"


def _format_cell(value: object) -> str:
    if isinstance(value, datetime):
        return format_age(value)
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value in (None, "") else sanitise(" ".join(str(value).split("\n")))
