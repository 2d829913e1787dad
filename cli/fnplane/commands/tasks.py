"""The `fnplane task` commands."""

import json
import time
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.logs import Bare, printer
from fnplane.commands.options import Follow, Tail, Yes, argument, flag, option
from fnplane.commands.output import short
from fnplane.commands.remote import Remote, connect, report, wants_json

if TYPE_CHECKING:
    from fnplane.client import Client, Result, Task

app = typer.Typer()

_PATIENCE_SECONDS = 120
_REST = "the-rest"

TaskName = Annotated[str, argument("The task's id or name. A name selects the newest task that has it.", "TASK")]


@app.command("list", cls=Remote)
def list_tasks(context: typer.Context) -> None:
    """List the tasks, newest first."""
    tasks = connect(context).tasks()
    if wants_json(context):
        output.print_json([it.raw for it in tasks])
        return
    rows = [(it.name, it.status, _percent(it), it.created_at, short(it.id)) for it in tasks]
    output.table(("NAME", "STATUS", "DONE>", "MADE", "ID"), rows, "There are no tasks. `fnplane task run` starts one.")


@app.command(cls=Remote)
def status(context: typer.Context, name: TaskName) -> None:
    """Show a task's status, events and results."""
    client = connect(context)
    task = client.task(name)
    events, results = client.events(task), client.results(task)
    if wants_json(context):
        output.print_json(task.raw | {"events": [it.raw for it in events], "results": [it.raw for it in results]})
        return
    output.say(_summary(task))
    for headings, rows in (
        (("WHEN", "EVENT"), [(it.time, it.message.partition(" with error")[0]) for it in events]),
        (
            ("WHEN", "RESULT", "METADATA"),
            [(it.created_at, _name_of(it), json.dumps(it.metadata, ensure_ascii=False)) for it in results],
        ),
    ):
        if rows:
            output.say("")
            output.table(headings, rows)


@app.command(cls=Remote)
def logs(context: typer.Context, name: TaskName, follow: Follow = False, tail: Tail = 100, bare: Bare = False) -> None:
    """Print a task's logs."""
    client, show = connect(context), printer(context, bare)
    for line in client.logs(client.task(name), tail=tail, follow=follow):
        show(line)


@app.command(cls=Remote)
def wait(context: typer.Context, name: TaskName) -> None:
    """Wait for a task to end. The exit code is 0 only if the task completed successfully."""
    client = connect(context)
    report_end(context, client, client.task(name))


def watch(client: "Client", task: "Task", until: Callable[["Task"], bool]) -> "Task":
    """Poll a task until `until` is true for it, and return it.

    Print why the task is waiting, and tolerate a short outage such as a restart of the control plane.
    """
    from fnplane.client import Unavailable, Unreachable

    pause, heard_at = 0.05, time.monotonic()
    while not until(task):
        time.sleep(pause := min(2, pause * 1.5))
        try:
            before, task, heard_at = task, client.task(task.id), time.monotonic()
        except (Unavailable, Unreachable):
            if time.monotonic() - heard_at > _PATIENCE_SECONDS:
                raise
            continue
        if task.trouble and task.trouble != before.trouble and not task.has_ended:
            output.note(f"Waiting. {task.trouble.error}")
        if task.results_pending and task.results_error not in (None, before.results_error):
            output.note(f"Its files cannot be stored yet. {task.results_error}")
    return task


def report_end(context: typer.Context, client: "Client", task: "Task") -> None:
    """Wait for a task to end, and print its outcome. Exit with an error unless it completed."""
    task = watch(client, task, until=lambda it: it.has_ended)
    if wants_json(context):
        output.print_json(task.raw)
    if task.status != "COMPLETED":
        output.fail(_summary(task))
    output.note(_summary(task))


@app.command(cls=Remote)
def download(
    context: typer.Context,
    name: TaskName,
    result: Annotated[
        str | None, argument("A result's name or id. Default: the latest that has files.", "RESULT")
    ] = None,
    file: Annotated[Path | None, option("The file to create. Default: RESULT.zip.", "FILE", "--output", "-o")] = None,
    no_wait: Annotated[bool, flag("--no-wait", "Do not wait for an ended task's last files.")] = False,
) -> None:
    """Download a task's result as a zip file. If an ended task's files are still being stored, wait for them."""
    from fnplane.client.names import one_of

    client = connect(context)
    task = client.task(name)
    if task.has_ended and task.results_pending and not no_wait:
        output.note(f"Waiting for its last files, which --no-wait skips. {task.results_error or ''}".strip())
        task = watch(client, task, until=lambda it: not it.results_pending)
    if not (results := [it for it in client.results(task) if it.download_url]):
        yet = " yet" if task.results_pending else ""
        output.fail(f"{task.name} has no result with files{yet}. {task.results_error or ''}".strip(), 3)
    firsts = [it for it in results if it.part == 1]
    named = [it for it in firsts if result in (None, _name_of(it))]
    chosen = named[-1] if named else one_of(results, result or "", "result")
    parts = _parts_of(chosen, results) if named else [chosen]
    file = file or Path(f"{Path(_name_of(chosen)).name}.zip")
    files = [file, *(file.with_stem(f"{file.stem}.{number}") for number in range(2, len(parts) + 1))]
    for part, path in zip(parts, files, strict=True):
        _save(client, part, path)
    written = [str(path) for path in files]
    report(context, chosen.raw | {"file": written[0], "files": written}, f"Wrote {', '.join(written)}.")
    if result is None and len(results) > len(parts):
        output.note(f"It has other results with files, which `fnplane task status {name}` lists.")
    if task.results_pending:
        output.note("More results may come.")
    elif task.results_error:
        output.note(task.results_error)


def _parts_of(first: "Result", results: list["Result"]) -> list["Result"]:
    """Return `first` and the later results that hold the rest of its files."""
    # Each pod of a chart uploads its own remainder, and a later one holds only what changed.
    if _name_of(first) == _REST:
        return [it for it in results if _name_of(it) == _REST]
    later = (it for it in results[results.index(first) + 1 :] if _name_of(it) == _name_of(first))
    return [first, *takewhile(lambda it: it.part > 1, later)]


def _save(client: "Client", result: "Result", file: Path) -> None:
    try:
        with file.open("xb") as saved:
            try:
                saved.writelines(client.download(result))
            except BaseException:
                file.unlink()  # Do not leave a partial file that looks complete.
                raise
    except OSError as error:
        output.fail(f"{file} cannot be written: {error.strerror}.")


@app.command(cls=Remote)
def cancel(context: typer.Context, name: TaskName) -> None:
    """Stop a task."""
    client = connect(context)
    task = client.cancel_task(client.task(name))
    report(context, task.raw, _summary(task))


@app.command(cls=Remote)
def delete(context: typer.Context, name: TaskName, yes: Yes = False) -> None:
    """Stop a task, and delete it with its results."""
    client = connect(context)
    task = client.task(name)
    output.confirm(f"Delete {task.name} ({short(task.id)}) and its results?", yes)
    client.delete_task(task)
    report(context, {"deleted": task.id}, f"Deleted {task.name} ({short(task.id)}).")


def _name_of(result: "Result") -> str:
    return result.name.removesuffix(f"_{result.id}")


def _percent(task: "Task") -> str | None:
    return None if task.percent_complete is None else f"{task.percent_complete}%"


def _summary(task: "Task") -> str:
    progress = f", {_percent(task)} done" if task.percent_complete and task.status != "COMPLETED" else ""
    sentences = [
        f"{task.name} ({short(task.id)}) is {task.status}{progress}.",
        "Its last files are still to be stored." if task.has_ended and task.results_pending else None,
        task.results_error,
        task.trouble.error if task.trouble else None,
    ]
    return " ".join(filter(None, sentences))
