"""The `fnplane task run` command."""

import json
import shlex
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.calls import read_given
from fnplane.commands.logs import printer
from fnplane.commands.options import argument, duration_option, flag, iso, option, pairs
from fnplane.commands.remote import Remote, connect, report, wants_json
from fnplane.commands.secrets import secret_in
from fnplane.commands.tasks import report_end, watch

app = typer.Typer()


@app.command(cls=Remote)
def run(
    context: typer.Context,
    name: Annotated[str, argument("The task's name.", "NAME")],
    command: Annotated[list[str] | None, argument("After --, the command or the image's arguments.", "COMMAND")] = None,
    image: Annotated[
        str | None, option("The container image. Default: a process in this directory.", "IMAGE", "--image")
    ] = None,
    gpu: Annotated[str | None, option("The GPUs to use, such as H100 or H100=2. Default: none.", "NAME[=N]")] = None,
    env: Annotated[
        list[str] | None, option("Set an environment variable. Repeatable.", "NAME=VALUE", "--env", "-e")
    ] = None,
    secret: Annotated[list[str] | None, option("Add a secret, read from a file. Repeatable.", "NAME=FILE")] = None,
    max_runtime: Annotated[timedelta | None, duration_option("Stop the task after this long.")] = None,
    file: Annotated[
        str | None, option("A task definition in the API's JSON, for fields that have no option.", "FILE", "--file")
    ] = None,
    detach: Annotated[bool, flag("--detach", "Do not wait for the task to end.", "-d")] = False,
) -> None:
    """Start a task, print its output, and wait for it to end. Ctrl-C leaves the task running."""
    definition: dict[str, Any] = {"resultHandlingStrategy": "UPLOAD"} | _definition_in(file) | {"name": name}
    if not (image or command or file):
        raise typer.BadParameter("Give a command after --, an --image, or a --file.")
    if image or not definition.keys() & {"containerImage", "helmChart"}:
        definition["containerImage"] = image or f"process://{Path.cwd()}"
    if gpu or "gpuSpecification" not in definition:
        definition["gpuSpecification"] = definition.get("gpuSpecification", {}) | _placement(gpu or "CPU")
    given = {
        "containerArgs": shlex.join(command or ()),
        "containerEnvironment": [{"key": key, "value": value} for key, value in pairs(env or [], "NAME=VALUE").items()],
        "secrets": [
            {"name": key, "value": secret_in(f"@{it}")} for key, it in pairs(secret or [], "NAME=FILE").items()
        ],
        "maxRuntimeDuration": None if max_runtime is None else iso(max_runtime),
    }
    client = connect(context)
    task = client.launch(definition | {field: value for field, value in given.items() if value})
    if detach:
        report(context, task.raw, f"Started {task.name} ({task.id}).")
        return
    output.note(f"Started {task.name} ({task.id}).")
    if not wants_json(context):
        show = printer(context, bare=True)
        for line in client.logs(watch(client, task, until=lambda it: it.status != "QUEUED"), tail=10_000, follow=True):
            show(line)
    report_end(context, client, task)


def _definition_in(file: str | None) -> dict[str, Any]:
    try:
        definition = json.loads(read_given(f"@{file}")) if file else {}
    except ValueError as error:
        output.fail(f"{file} is not JSON: {error}.")
    if not isinstance(definition, dict) or not isinstance(definition.get("gpuSpecification", {}), dict):
        output.fail(f"{file} must hold a JSON object, as must its gpuSpecification.")
    return definition


def _placement(gpu: str) -> dict[str, str]:
    name, _, count = gpu.partition("=")
    return {"gpu": name, "instanceType": f"NCP.{'' if name.upper() == 'CPU' else 'GPU.'}{name}_{count or 1}x"}
