"""The `fnplane task run` command."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from fnplane.commands import output
from fnplane.commands.common import connect, report, wants_json
from fnplane.commands.logs import log_printer
from fnplane.commands.options import argument, duration_option, flag, option, parse_pairs, read_secret
from fnplane.commands.task_wait import poll_until, wait_and_report
from fnplane.deploy.formatting import iso_duration
from fnplane.deploy.notation import parse_gpu
from fnplane_contracts.enums import BundleRuntime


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
        str | None, option("The GPUs to use, such as `H100` or `H100:2`. Default: none.", "NAME[:N]")
    ] = None,
    cluster: Annotated[list[str] | None, option("A cluster that may run the task. Repeatable.", "NAME")] = None,
    env: Annotated[
        list[str] | None, option("Set an environment variable. Repeatable.", "NAME=VALUE", "--env", "-e")
    ] = None,
    secret: Annotated[
        list[str] | None, option("Add a secret variable, read from a file. Repeatable.", "NAME=FILE")
    ] = None,
    max_runtime: Annotated[timedelta | None, duration_option("Stop the task after this long.")] = None,
    file: Annotated[
        str | None,
        option("A task definition in the API's JSON or as YAML, for fields that have no option.", "FILE", "--file"),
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
    definition: dict[str, Any] = {"resultHandlingStrategy": "UPLOAD"}
    if file:
        from fnplane.deploy.task_file import read_task_file

        definition |= read_task_file(Path(file).expanduser(), image=image, has_command=bool(command))
    definition["name"] = name
    if not (image or command or file):
        raise typer.BadParameter("Give a command after --, an --image, or a --file.")
    if image:
        definition["containerImage"] = image
    runs_folder = not (definition.get("containerImage") or definition.get("helmChart"))
    if not runs_folder and (ignore or requirements or upgrade or python or base_image or runtime):
        options = "--ignore, --requirements, --upgrade, --python, --base-image and --runtime"
        raise typer.BadParameter(f"{options} are for a task that runs the current folder, not an image or a chart.")
    placement = definition.get("gpuSpecification", {})
    if gpu or "instanceType" not in placement:
        definition["gpuSpecification"] = placement | _gpu_specification(gpu or placement.get("gpu", "CPU"))
    if cluster:
        definition["gpuSpecification"] = definition["gpuSpecification"] | {"clusters": cluster}
    secret_files = parse_pairs(secret or [], "NAME=FILE")
    fields = {
        "containerArgs": command and _join_command(command, definition.get("containerImage"), runs_folder=runs_folder),
        "containerEnvironment": [
            {"key": key, "value": value} for key, value in parse_pairs(env or [], "NAME=VALUE").items()
        ],
        "secrets": [{"name": key, "value": read_secret(f"@{it}")} for key, it in secret_files.items()],
        "maxRuntimeDuration": None if max_runtime is None else iso_duration(max_runtime),
    }
    client, definition = connect(context), definition | {field: value for field, value in fields.items() if value}
    if secret_files and (variables := _secret_variables(definition)):
        definition["secretEnvironment"] = variables
    if runs_folder:
        from fnplane.deploy.task_folder import task_source, with_folder

        source = task_source(
            definition,
            ignore=ignore or [],
            requirements=requirements,
            runtime=runtime,
            python=python,
            base_image=base_image,
            secret_files=[Path(path).expanduser() for path in (*secret_files.values(), file) if path],
        )
        definition = with_folder(client, definition, source, upgrade=upgrade)
    task = client.launch(definition)
    if detach:
        report(context, task.raw, f"Started {task.name} ({task.id}).")
        return
    output.print_note(f"Started {task.name} ({task.id}).")
    task = poll_until(client, task, until=lambda it: it.status != "QUEUED")
    if not wants_json(context):
        show = log_printer(context, bare=True)
        for line in client.logs(task, tail=10_000, follow=True):
            show(line)
    wait_and_report(context, client, task)


def _join_command(words: list[str], image: str | None, *, runs_folder: bool) -> str:
    from fnplane.deploy.shell_syntax import CommandRules

    try:
        return CommandRules.of(image, is_folder=runs_folder, is_task=True).check_words(words)
    except ValueError as error:
        output.fail(f"The command {str(error).strip()}", 2)


def _secret_variables(definition: dict[str, Any]) -> list[str]:
    """Return the names of the `--secret` options that can be environment variables. The rest are only in the file."""
    from fnplane_contracts.definitions import suits_any_environment

    given = definition.get("containerEnvironment")
    taken = [it.get("key") for it in given if isinstance(it, dict)] if isinstance(given, list) else []
    names = [it["name"] for it in definition["secrets"] if suits_any_environment(it["name"], it["value"])]
    return [] if definition.get("helmChart") else [name for name in names if name not in taken]


def _gpu_specification(gpu: str) -> dict[str, str]:
    try:
        name, count = parse_gpu(gpu)
    except ValueError as error:
        raise typer.BadParameter(f"The GPU {error}.") from None
    return {"gpu": name, "instanceType": f"NCP.{'' if name.upper() == 'CPU' else 'GPU.'}{name}_{count or 1}x"}
