"""Uploads the folder that a task runs in, and adds it to the task's definition."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fnplane import client
from fnplane.bundling.folder import Folder
from fnplane.bundling.requirements import Requirements
from fnplane.deploy.progress import ProgressReporter
from fnplane.deploy.source import FolderSource, package_folder
from fnplane_contracts.bundles import PythonVersion
from fnplane_contracts.definitions import Program
from fnplane_contracts.enums import BundleRuntime
from fnplane_contracts.workloads import Placement, split_command


class _TaskProgram(Program):
    reserved_prefixes = ("NVCF_", "NVCT_")


def task_source(
    definition: dict[str, Any],
    *,
    ignore: list[str],
    requirements: str | None,
    runtime: BundleRuntime | None,
    python: str | None,
    base_image: str | None,
    secret_files: list[Path],
) -> FolderSource:
    """List the current folder, for a task to run in. `secret_files`, which may hold secrets, are left out."""
    try:
        TypeAdapter(PythonVersion | None).validate_python(python)
    except ValidationError:
        raise client.Invalid("--python must be a version of Python from 3.9 on, such as 3.12.") from None
    if not (words := split_command(definition.get("containerArgs") or "")):
        raise client.Invalid("Give the command to run in this folder, after --.")
    folder = Folder.scan(Path.cwd(), ignore=ignore, skip=[path.absolute() for path in secret_files])
    folder.check_command(words)
    secrets = {
        str(secret.get("name")): secret["value"]
        for secret in definition.get("secrets") or ()
        if isinstance(secret, dict) and isinstance(secret.get("value"), str)
    }
    runtime = runtime or (BundleRuntime.CONTAINER if definition["gpuSpecification"].get("volumes") else None)
    return FolderSource(folder, Requirements.find(folder.directory, requirements), runtime, python, base_image, secrets)


def with_folder(
    api: client.Client, definition: dict[str, Any], source: FolderSource, *, upgrade: bool
) -> dict[str, Any]:
    """Upload a folder, and return a copy of the task's JSON definition that runs in it."""
    progress = ProgressReporter()
    wanted = {field: value for field, value in definition["gpuSpecification"].items() if value is not None}
    try:
        program = _TaskProgram.model_validate(definition | {"containerImage": None, "helmChart": None}, extra="ignore")
        placement = Placement.model_validate(wanted, extra="ignore")
    except ValidationError as error:  # The control plane would refuse it too, but only after the upload.
        first = error.errors(include_input=False)[0]
        message = first["msg"].removeprefix("Value error, ")
        raise client.Invalid(f"{'.'.join(map(str, first['loc']))}: {message}.") from None
    previous = _previous_run(api, program.name) if source.requirements else None
    folder = package_folder(api, source, placement, previous, progress, upgrade=upgrade)
    try:
        program.changed(container_image=folder.image, bundle=folder.reference).check_command()
    except ValueError as error:
        raise client.Invalid(f"{error}.") from None
    folder.upload(api, progress)
    bundle = folder.reference.model_dump(mode="json", exclude_none=True)
    return definition | {"containerImage": folder.image, "bundle": bundle}


def _previous_run(api: client.Client, name: str) -> Program | None:
    """Return what the newest task of this name ran, so that its pinned packages can be kept."""
    with suppress(client.Forbidden):
        if task := next((task for task in api.tasks() if task.name == name), None):
            return Program.model_validate(task.raw, extra="ignore")
    return None
