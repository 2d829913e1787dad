"""Prints the commands' output.

Text from users and functions is always shown literally, and never interpreted as Rich markup or terminal codes.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NoReturn

import typer

if TYPE_CHECKING:
    from rich.console import Console

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {
    **dict.fromkeys(("ACTIVE", "RUNNING", "READY", "COMPLETED"), "green"),
    **dict.fromkeys(("DEPLOYING", "DEGRADING", "STARTING", "QUEUED", "LAUNCHED", "NOT_READY"), "yellow"),
    **dict.fromkeys(("ERROR", "ERRORED", "DEGRADED", "UNHEALTHY"), "red"),
}


def plain(text: str) -> str:
    """Remove colour codes from text, and escape its control characters other than tab and newline."""
    bare = _COLOURS.sub("", text).replace("\r\n", "\n")
    return _OBEYED.sub(lambda found: found[0].encode("unicode_escape").decode(), bare)


def say(text: str) -> None:
    """Print sanitised text to standard output."""
    typer.echo(plain(text))


def note(text: str) -> None:
    """Print sanitised text to standard error, so that it stays out of piped output."""
    typer.echo(plain(text), err=True)


def fail(message: str, code: int = 1) -> NoReturn:
    """Print an error message, and exit with `code`."""
    note(f"fnplane: {message}")
    raise typer.Exit(code)


def confirm(question: str, yes: bool) -> None:
    """Ask for confirmation unless `yes` is set. Exit if the user declines, or there is no terminal to ask on."""
    if not yes and not sys.stdin.isatty():
        fail(f"{question} There is no terminal to ask on, so pass --yes.", 2)
    if not yes:
        typer.confirm(plain(question), abort=True, err=True)


def print_json(document: Any, *, one_line: bool = False) -> None:
    typer.echo(json.dumps(document, indent=None if one_line else 2))


def console(*, stderr: bool = False) -> "Console":
    """Return a Rich console that ignores markup. Pass text through `sanitise` before printing it."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if is_terminal else 10_000)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str = "") -> None:
    """Print a table, or the note `if_empty` if there are no rows.

    None is shown as a dash, and a datetime as its age. A heading that ends in ">" marks a right-aligned column.
    """
    from rich.table import Table
    from rich.text import Text

    shown = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        shown.add_column(heading.rstrip(">"), justify="right" if heading.endswith(">") else "left", overflow="fold")
    for row in rows:
        cells = zip(headings, map(_cell, row), strict=True)
        shown.add_row(*(Text(cell, _STYLES.get(cell, "") if heading == "STATUS" else "") for heading, cell in cells))
    if not shown.row_count:
        if if_empty:
            note(if_empty)
        return
    screen = console()
    with screen.capture() as captured:
        screen.print(shown)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def short(id: str | None) -> str | None:
    """Return the first eight characters of an id, which the commands accept in place of the full id."""
    return id and id[:8]


def age(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    size, unit = next((it for it in ((86400, "d"), (3600, "h"), (60, "m")) if abs(seconds) >= 2 * it[0]), (1, "s"))
    return f"{max(0, seconds) // size:.0f}{unit} ago" if seconds > -60 else f"in {-seconds // size:.0f}{unit}"


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return age(value)
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value in (None, "") else plain(" ".join(str(value).split("\n")))
