"""The `fnplane task` commands."""

import json
import shlex
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.common import ApiCommand, connect, report, wants_json
from fnplane.commands.logs import Bare, log_printer
from fnplane.commands.options import (
    Follow,
    Tail,
    Yes,
    argument,
    duration_option,
    flag,
    option,
    parse_pairs,
    read_argument,
    read_secret,
)
from fnplane.commands.output import short_id
from fnplane.deploy.formatting import iso_duration
from fnplane_contracts.enums import BundleRuntime

if TYPE_CHECKING:
    from fnplane.client import Client, Result, Task

app = typer.Typer()

_MAX_OUTAGE_SECONDS = 120
_REMAINDER_RESULT = "the-rest"

TaskName = Annotated[str, argument("The task's id or name. A name selects the newest task that has it.", "TASK")]


@app.command(cls=ApiCommand)
def run(
    context: typer.Context,
    name: Annotated[str, argument("The task's name.", "NAME")],
    command: Annotated[
        list[str] | None, argument("The command to run, or the image's arguments. Put it after `--`.", "COMMAND")
    ] = None,
    image: Annotated[
        str | None,
        option(
            "The container image. Without one, the current folder is uploaded, and COMMAND runs in it.",
            "IMAGE",
            "--image",
        ),
    ] = None,
    gpu: Annotated[
        str | None, option("The GPUs to use, such as `H100` or `H100=2`. Default: none.", "NAME[=N]")
    ] = None,
    cluster: Annotated[list[str] | None, option("A cluster that may run the task. Repeatable.", "NAME")] = None,
    env: Annotated[
        list[str] | None, option("Set an environment variable. Repeatable.", "NAME=VALUE", "--env", "-e")
    ] = None,
    secret: Annotated[list[str] | None, option("Add a secret, read from a file. Repeatable.", "NAME=FILE")] = None,
    max_runtime: Annotated[timedelta | None, duration_option("Stop the task after this long.")] = None,
    file: Annotated[
        str | None, option("A task definition in the API's JSON, for fields that have no option.", "FILE", "--file")
    ] = None,
    ignore: Annotated[list[str] | None, option("Leave this out of the upload. Repeatable.", "PATTERN")] = None,
    requirements: Annotated[
        str | None, option("The packages to install, or `none`. Default: requirements.txt or pyproject.toml.", "FILE")
    ] = None,
    upgrade: Annotated[
        bool, flag("--upgrade", "Resolve the requirements anew, instead of keeping the pins of the last task so named.")
    ] = False,
    python: Annotated[
        str | None, option("The Python version for the folder, such as `3.12`.", "VERSION", "--python")
    ] = None,
    base_image: Annotated[str | None, option("The image to run the folder in.", "IMAGE")] = None,
    runtime: Annotated[BundleRuntime | None, typer.Option(help="How to run the folder.")] = None,
    detach: Annotated[bool, flag("--detach", "Do not wait for the task to end.", "-d")] = False,
) -> None:
    """Start a task, print its output, and wait for it to end. Ctrl-C leaves the task running."""
    definition: dict[str, Any] = {"resultHandlingStrategy": "UPLOAD"} | _read_definition(file) | {"name": name}
    if not (image or command or file):
        raise typer.BadParameter("Give a command after --, an --image, or a --file.")
    if image:
        definition["containerImage"] = image
    runs_folder = not definition.keys() & {"containerImage", "helmChart"}
    if not runs_folder and (ignore or requirements or upgrade or python or base_image or runtime):
        options = "--ignore, --requirements, --upgrade, --python, --base-image and --runtime"
        raise typer.BadParameter(f"{options} are for a task that runs the current folder, not an image or a chart.")
    if gpu or "gpuSpecification" not in definition:
        definition["gpuSpecification"] = definition.get("gpuSpecification", {}) | _gpu_specification(gpu or "CPU")
    if cluster:
        definition["gpuSpecification"] = definition["gpuSpecification"] | {"clusters": cluster}
    secret_files = parse_pairs(secret or [], "NAME=FILE")
    fields = {
        "containerArgs": shlex.join(command or ()),
        "containerEnvironment": [
            {"key": key, "value": value} for key, value in parse_pairs(env or [], "NAME=VALUE").items()
        ],
        "secrets": [{"name": key, "value": read_secret(f"@{it}")} for key, it in secret_files.items()],
        "maxRuntimeDuration": None if max_runtime is None else iso_duration(max_runtime),
    }
    client, definition = connect(context), definition | {field: value for field, value in fields.items() if value}
    if runs_folder:
        from fnplane.deploy.task_folder import task_source, with_folder

        source = task_source(
            definition,
            ignore=ignore or [],
            requirements=requirements,
            runtime=runtime,
            python=python,
            base_image=base_image,
            secret_files=[Path(name) for name in (*secret_files.values(), *([file] if file else []))],
        )
        definition = with_folder(client, definition, source, upgrade=upgrade)
    task = client.launch(definition)
    if detach:
        report(context, task.raw, f"Started {task.name} ({task.id}).")
        return
    output.print_note(f"Started {task.name} ({task.id}).")
    if not wants_json(context):
        show = log_printer(context, bare=True)
        for line in client.logs(
            _poll_until(client, task, until=lambda it: it.status != "QUEUED"), tail=10_000, follow=True
        ):
            show(line)
    _wait_and_report(context, client, task)


def _read_definition(file: str | None) -> dict[str, Any]:
    try:
        definition = json.loads(read_argument(f"@{file}")) if file else {}
    except ValueError as error:
        output.fail(f"{file} is not JSON: {error}.")
    if not isinstance(definition, dict) or not isinstance(definition.get("gpuSpecification", {}), dict):
        output.fail(f"{file} must hold a JSON object, as must its gpuSpecification.")
    return definition


def _gpu_specification(gpu: str) -> dict[str, str]:
    name, _, count = gpu.partition("=")
    return {"gpu": name, "instanceType": f"NCP.{'' if name.upper() == 'CPU' else 'GPU.'}{name}_{count or 1}x"}


@app.command("list", cls=ApiCommand)
def list_tasks(context: typer.Context) -> None:
    """List the tasks, newest first."""
    tasks = connect(context).tasks()
    if wants_json(context):
        output.print_json([task.raw for task in tasks])
        return
    rows = [(task.name, task.status, _format_progress(task), task.created_at, short_id(task.id)) for task in tasks]
    output.print_table(
        ("NAME", "STATUS", "DONE>", "MADE", "ID"), rows, "There are no tasks. `fnplane task run` starts one."
    )


@app.command(cls=ApiCommand)
def status(context: typer.Context, name: TaskName) -> None:
    """Show a task's status, events and results."""
    client = connect(context)
    task = client.task(name)
    events, results = client.events(task), client.results(task)
    if wants_json(context):
        output.print_json(task.raw | {"events": [it.raw for it in events], "results": [it.raw for it in results]})
        return
    output.print_line(_summary(task))
    for headings, rows in (
        (("WHEN", "EVENT"), [(it.time, it.message.partition(" with error")[0]) for it in events]),
        (
            ("WHEN", "RESULT", "METADATA"),
            [(it.created_at, _result_name(it), json.dumps(it.metadata, ensure_ascii=False)) for it in results],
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
    _wait_and_report(context, client, client.task(name))


def _poll_until(client: "Client", task: "Task", until: Callable[["Task"], bool]) -> "Task":
    """Poll a task until `until(task)` is true, and return the task.

    While the task waits to start, print the reason. Keep polling through a short outage, such as a restart of the
    control plane.
    """
    from fnplane.client import Unavailable, Unreachable

    pause, last_success_at = 0.05, time.monotonic()
    while not until(task):
        time.sleep(pause := min(2, pause * 1.5))
        try:
            previous, task, last_success_at = task, client.task(task.id), time.monotonic()
        except (Unavailable, Unreachable):
            if time.monotonic() - last_success_at > _MAX_OUTAGE_SECONDS:
                raise
            continue
        if task.trouble and task.trouble != previous.trouble and not task.has_ended:
            output.print_note(f"Waiting. {task.trouble.error}")
        if task.results_pending and task.results_error not in (None, previous.results_error):
            output.print_note(f"Its files cannot be stored yet. {task.results_error}")
    return task


def _wait_and_report(context: typer.Context, client: "Client", task: "Task") -> None:
    """Wait for a task to end, and print its outcome. Exit with an error unless it completed."""
    task = _poll_until(client, task, until=lambda it: it.has_ended)
    if wants_json(context):
        output.print_json(task.raw)
    if task.status != "COMPLETED":
        output.fail(_summary(task))
    output.print_note(_summary(task))


@app.command(cls=ApiCommand)
def download(
    context: typer.Context,
    name: TaskName,
    result: Annotated[
        str | None, argument("A result's name or id. Default: the latest that has files.", "RESULT")
    ] = None,
    file: Annotated[Path | None, option("The file to create. Default: RESULT.zip.", "FILE", "--output", "-o")] = None,
    no_wait: Annotated[bool, flag("--no-wait", "Do not wait for an ended task's last files.")] = False,
) -> None:
    """Download a task's result as zip files. If an ended task's files are still being stored, wait for them."""
    from fnplane.client.lookup import find_one

    client = connect(context)
    task = client.task(name)
    if task.has_ended and task.results_pending and not no_wait:
        output.print_note(f"Waiting for its last files, which --no-wait skips. {task.results_error or ''}".strip())
        task = _poll_until(client, task, until=lambda it: not it.results_pending)
    if not (results := [it for it in client.results(task) if it.download_url]):
        yet = " yet" if task.results_pending else ""
        output.fail(f"{task.name} has no result with files{yet}. {task.results_error or ''}".strip(), 3)
    first_parts = [it for it in results if it.part == 1]
    named = [it for it in first_parts if result in (None, _result_name(it))]
    chosen = named[-1] if named else find_one(results, result or "", "result")
    parts = _result_parts(chosen, results) if named else [chosen]
    file = file or Path(f"{Path(_result_name(chosen)).name}.zip")
    files = [file, *(file.with_stem(f"{file.stem}.{number}") for number in range(2, len(parts) + 1))]
    for part, path in zip(parts, files, strict=True):
        _download_to(client, part, path)
    written = [str(path) for path in files]
    report(context, chosen.raw | {"file": written[0], "files": written}, f"Wrote {', '.join(written)}.")
    if result is None and len(results) > len(parts):
        output.print_note(f"It has other results with files, which `fnplane task status {name}` lists.")
    if task.results_pending:
        output.print_note("More results may come.")
    elif task.results_error:
        output.print_note(task.results_error)


def _result_parts(first: "Result", results: list["Result"]) -> list["Result"]:
    """Return the results that together hold one set of a task's output files, starting from `first`.

    A result is a record that the task reported, with one zip file. Files that do not fit in one zip file continue in
    later results with the same name. Those are looked up in `results`, the list of all the task's results.

    Files that are not yet uploaded when the task exits are stored in results named `the-rest`. If `first` has that
    name, all results with that name are returned.
    """
    # Each pod of a chart uploads its own leftover files, and a later upload holds only what changed.
    if _result_name(first) == _REMAINDER_RESULT:
        return [result for result in results if _result_name(result) == _REMAINDER_RESULT]
    later = (result for result in results[results.index(first) + 1 :] if _result_name(result) == _result_name(first))
    return [first, *takewhile(lambda result: result.part > 1, later)]


def _download_to(client: "Client", result: "Result", file: Path) -> None:
    try:
        with file.open("xb") as stream:
            try:
                stream.writelines(client.download(result))
            except BaseException:
                file.unlink()  # Do not leave a partial file that looks complete.
                raise
    except OSError as error:
        output.fail(f"{file} cannot be written: {error.strerror}.")


@app.command(cls=ApiCommand)
def cancel(context: typer.Context, name: TaskName) -> None:
    """Stop a task."""
    client = connect(context)
    task = client.cancel_task(client.task(name))
    report(context, task.raw, _summary(task))


@app.command(cls=ApiCommand)
def delete(context: typer.Context, name: TaskName, yes: Yes = False) -> None:
    """Stop a task, and delete it with its results."""
    client = connect(context)
    task = client.task(name)
    output.confirm(f"Delete {task.name} ({short_id(task.id)}) and its results?", yes)
    client.delete_task(task)
    report(context, {"deleted": task.id}, f"Deleted {task.name} ({short_id(task.id)}).")


def _result_name(result: "Result") -> str:
    return result.name.removesuffix(f"_{result.id}")


def _format_progress(task: "Task") -> str | None:
    return None if task.percent_complete is None else f"{task.percent_complete}%"


def _summary(task: "Task") -> str:
    progress = f", {_format_progress(task)} done" if task.percent_complete and task.status != "COMPLETED" else ""
    sentences = [
        f"{task.name} ({short_id(task.id)}) is {task.status}{progress}.",
        "Its last files are still to be stored." if task.has_ended and task.results_pending else None,
        task.results_error,
        task.trouble.error if task.trouble else None,
    ]
    return " ".join(filter(None, sentences))
