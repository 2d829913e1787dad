"""The `fnplane usage` command."""

import sys
from collections import defaultdict
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, connect, list_or_empty, wants_json
from fnplane.commands.options import argument, flag, option, parse_duration

app = typer.Typer()

_AMOUNTS = ("requests", "gpuSeconds", "inputTokens", "outputTokens")


class GroupBy(StrEnum):
    """What the usage report's rows are grouped by: function, version or hour."""

    FUNCTION = "function"
    VERSION = "version"
    HOUR = "hour"


def _parse_time(text: str) -> datetime:
    """Parse an ISO date or time, or a duration such as `7d`, which means that long ago.

    A time without a time zone is taken as UTC.
    """
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        if "-" in text:
            raise typer.BadParameter(f"{text!r} is not a date such as 2026-01-31, or an age such as 7d.") from None
        return datetime.now(UTC) - parse_duration(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _time_option(name: str, help: str) -> Any:
    return typer.Option(name, help=help, metavar="WHEN", parser=_parse_time, show_default=False)


@app.command(cls=ApiCommand)
def usage(
    context: typer.Context,
    name: Annotated[str | None, argument("Show only this function's usage.", "FUNCTION")] = None,
    start: Annotated[
        datetime | None,
        _time_option("--from", "The start: a UTC date, or an age such as 7d. Default: this month's start."),
    ] = None,
    end: Annotated[datetime | None, _time_option("--to", "The end, in the same form as --from. Default: now.")] = None,
    by: Annotated[
        GroupBy, option("Group rows by `function` (default), `version` or `hour`.", "KIND")
    ] = GroupBy.FUNCTION,
    as_csv: Annotated[bool, flag("--csv", "Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show account usage: requests, GPU time, LLM tokens."""
    client = connect(context)
    function_id = client.function(name).id if name else None
    records = [
        record
        for record in client.usage(start=start, end=end, hourly=by is GroupBy.HOUR)
        if function_id in (None, record.function_id)
    ]
    names = {it.id: it.name for it in list_or_empty(client.functions)}
    names |= {it.id: it.name for it in list_or_empty(client.tasks)} if any(it.task_id for it in records) else {}
    columns = (
        ["hour"] * (by is GroupBy.HOUR) + ["functionId"] + ["functionVersionId"] * (by is GroupBy.VERSION) + ["taskId"]
    )
    sums: dict[tuple[str | None, ...], dict[str, float]] = defaultdict(lambda: dict.fromkeys(_AMOUNTS, 0))
    for record in records:
        for amount in _AMOUNTS:
            sums[tuple(map(record.raw.get, columns))][amount] += record.raw.get(amount, 0)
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
        _print_usage(rows, by)


def _print_usage(rows: list[dict[str, Any]], by: GroupBy) -> None:
    def cells(row: dict[str, Any]) -> tuple[object, ...]:
        group = row.get("hour") or output.short_id(row.get("functionVersionId")) or " "
        amounts = (row["requests"], f"{row['gpuSeconds'] / 3600:,.2f}", row["inputTokens"], row["outputTokens"])
        name = (row["name"] or row["functionId"] or row["taskId"]) + (" (task)" if row.get("taskId") else "")
        return name, *[group] * (by is not GroupBy.FUNCTION), *amounts

    total = {"name": "total"} | {amount: sum(row[amount] for row in rows) for amount in _AMOUNTS}
    headings = (
        "NAME",
        *[by.upper()] * (by is not GroupBy.FUNCTION),
        "REQUESTS>",
        "GPU HOURS>",
        "TOKENS IN>",
        "TOKENS OUT>",
    )
    output.print_table(headings, map(cells, rows + [total] * (len(rows) > 1)), "Nothing was used in that time.")
