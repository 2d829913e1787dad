"""The `fnplane usage` command."""

import sys
from collections import defaultdict
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.functions import if_allowed
from fnplane.commands.options import argument, duration, flag, option
from fnplane.commands.remote import Remote, connect, wants_json

app = typer.Typer()

_AMOUNTS = ("requests", "gpuSeconds", "inputTokens", "outputTokens")


class By(StrEnum):
    FUNCTION = "function"
    VERSION = "version"
    HOUR = "hour"


def _moment(text: str) -> datetime:
    """Parse an ISO date or time, in UTC unless it has a zone, or an age such as 7d."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        if "-" in text:
            raise typer.BadParameter(f"{text!r} is not a date such as 2026-01-31, or an age such as 7d.") from None
        return datetime.now(UTC) - duration(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _when(name: str, help: str) -> Any:
    return typer.Option(name, help=help, metavar="WHEN", parser=_moment, show_default=False)


@app.command(cls=Remote)
def usage(
    context: typer.Context,
    name: Annotated[str | None, argument("Show only this function's usage.", "FUNCTION")] = None,
    start: Annotated[
        datetime | None, _when("--from", "The start: a UTC date, or an age such as 7d. Default: this month's start.")
    ] = None,
    end: Annotated[datetime | None, _when("--to", "The end, in the same form as --from. Default: now.")] = None,
    by: Annotated[By, option("Group rows by function (default), version or hour.", "KIND")] = By.FUNCTION,
    as_csv: Annotated[bool, flag("--csv", "Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show the account's requests, GPU time and tokens."""
    client = connect(context)
    only = client.function(name).id if name else None
    used = [it for it in client.usage(start=start, end=end, hourly=by is By.HOUR) if only in (None, it.function_id)]
    names = {it.id: it.name for it in if_allowed(client.functions)}
    names |= {it.id: it.name for it in if_allowed(client.tasks)} if any(it.task_id for it in used) else {}
    columns = ["hour"] * (by is By.HOUR) + ["functionId"] + ["functionVersionId"] * (by is By.VERSION) + ["taskId"]
    sums: dict[tuple[str | None, ...], dict[str, float]] = defaultdict(lambda: dict.fromkeys(_AMOUNTS, 0))
    for each in used:
        for amount in _AMOUNTS:
            sums[tuple(map(each.raw.get, columns))][amount] += each.raw.get(amount, 0)
    rows: list[dict[str, Any]] = [dict(zip(columns, key, strict=True)) | amounts for key, amounts in sums.items()]
    rows = [{"name": names.get(row["functionId"] or row["taskId"])} | row for row in rows]
    rows.sort(key=lambda row: (row.get("hour", ""), -row["gpuSeconds"], -row["requests"]))
    if wants_json(context):
        output.print_json(rows)
    elif as_csv:
        import csv  # Cells need no escaping against spreadsheet formulas, as names start with a letter or digit.

        writer = csv.DictWriter(sys.stdout, ["name", *columns, *_AMOUNTS], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    else:
        _print(rows, by)


def _print(rows: list[dict[str, Any]], by: By) -> None:
    def cells(row: dict[str, Any]) -> tuple[object, ...]:
        part = row.get("hour") or output.short(row.get("functionVersionId")) or " "
        amounts = (row["requests"], f"{row['gpuSeconds'] / 3600:,.2f}", row["inputTokens"], row["outputTokens"])
        name = (row["name"] or row["functionId"] or row["taskId"]) + (" (task)" if row.get("taskId") else "")
        return name, *[part] * (by is not By.FUNCTION), *amounts

    total = {"name": "total"} | {amount: sum(row[amount] for row in rows) for amount in _AMOUNTS}
    headings = (
        "NAME",
        *[by.upper()] * (by is not By.FUNCTION),
        "REQUESTS>",
        "GPU HOURS>",
        "TOKENS IN>",
        "TOKENS OUT>",
    )
    output.table(headings, map(cells, rows + [total] * (len(rows) > 1)), "Nothing was used in that time.")
