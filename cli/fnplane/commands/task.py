"""The `fnplane task` commands. `run` and `download` have modules of their own."""

import json
from typing import Any

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, connect, report, wants_json
from fnplane.commands.logs import Bare, log_printer
from fnplane.commands.options import Follow, Tail, Yes
from fnplane.commands.output import short_id
from fnplane.commands.task_download import download, result_name
from fnplane.commands.task_run import run
from fnplane.commands.task_wait import (
    TaskName,
    describe_event,
    format_progress,
    instance_events,
    summary,
    wait_and_report,
)

app = typer.Typer()
app.command(cls=ApiCommand)(run)


@app.command("list", cls=ApiCommand)
def list_tasks(context: typer.Context) -> None:
    """List the tasks, newest first."""
    tasks = connect(context).tasks()
    if wants_json(context):
        output.print_json([task.raw for task in tasks])
        return
    rows = [(task.name, task.status, format_progress(task), task.created_at, short_id(task.id)) for task in tasks]
    output.print_table(
        ("NAME", "STATUS", "DONE>", "MADE", "ID"), rows, "There are no tasks. `fnplane task run` starts one."
    )


@app.command(cls=ApiCommand)
def status(context: typer.Context, name: TaskName) -> None:
    """Show a task's status, events and results."""
    client = connect(context)
    task = client.task(name)
    changes, events, results = client.events(task), instance_events(client, task), client.results(task)
    if wants_json(context):
        lists: dict[str, list[Any]] = {"events": changes, "instanceEvents": events, "results": results}
        output.print_json(task.raw | {field: [it.raw for it in items] for field, items in lists.items()})
        return
    output.print_line(summary(task))
    for headings, rows in (
        (
            ("WHEN", "EVENT"),
            [(it.time, describe_event(it)) for it in sorted([*changes, *events], key=lambda it: it.time)],
        ),
        (
            ("WHEN", "RESULT", "METADATA"),
            [(it.created_at, result_name(it), json.dumps(it.metadata, ensure_ascii=False)) for it in results],
        ),
    ):
        if rows:
            output.print_line("")
            output.print_table(headings, rows)


@app.command(cls=ApiCommand)
def logs(context: typer.Context, name: TaskName, follow: Follow = False, tail: Tail = 100, bare: Bare = False) -> None:
    """Print a task's logs."""
    client, show = connect(context), log_printer(context, bare)
    for line in client.logs(client.task(name), tail=tail, follow=follow):
        show(line)


@app.command(cls=ApiCommand)
def wait(context: typer.Context, name: TaskName) -> None:
    """Wait for a task to end. The exit code is 0 only if the task succeeded."""
    client = connect(context)
    wait_and_report(context, client, client.task(name))


app.command(cls=ApiCommand)(download)


@app.command(cls=ApiCommand)
def cancel(context: typer.Context, name: TaskName) -> None:
    """Stop a task."""
    client = connect(context)
    task = client.cancel_task(client.task(name))
    report(context, task.raw, summary(task))


@app.command(cls=ApiCommand)
def delete(context: typer.Context, name: TaskName, yes: Yes = False) -> None:
    """Stop a task, and delete it with its results."""
    client = connect(context)
    task = client.task(name)
    output.confirm(f"Delete {task.name} ({short_id(task.id)}) and its results?", yes)
    client.delete_task(task)
    report(context, {"deleted": task.id}, f"Deleted {task.name} ({short_id(task.id)}).")
