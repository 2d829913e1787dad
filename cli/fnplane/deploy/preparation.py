"""Turns a user's files into the request for a rollout. It pins the image and the packages, and uploads the folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fnplane import client
from fnplane.client.blocking import client_for_context
from fnplane.client.contexts import Context
from fnplane.deploy.config_file import find_description
from fnplane.deploy.desired_state import DesiredState, read_desired_state
from fnplane.deploy.images import build_and_push, pin_or_keep
from fnplane.deploy.progress import ProgressReporter
from fnplane.deploy.source import PackagedFolder, package_folder
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.base import ApiModel
from fnplane_contracts.enums import BundleRuntime
from fnplane_contracts.workloads import Placement


@dataclass(frozen=True, repr=False)
class PreparedDeploy:
    """A request to start a rollout, with what else the user's files say. The request holds the secrets' values."""

    request: dict[str, Any]
    definition: FunctionDefinition
    runtime: BundleRuntime | None
    authorized_parties: list[str] | None


def prepare(
    api: client.Client,
    file: Path,
    deployment: Path | None,
    options: dict[str, Any],
    progress: ProgressReporter,
    *,
    dry_run: bool = False,
    upgrade: bool = False,
) -> PreparedDeploy:
    """Build the request to deploy what `file` describes, with `options` as further fields.

    With `upgrade`, resolve the requirements anew. A dry run builds and uploads nothing.
    """
    desired = read_desired_state(file, deployment, os.environ, lambda: _available_types(api))
    if upgrade and not (desired.source and desired.source.requirements):
        raise client.Invalid(f"--upgrade is for a folder with requirements, and {file} describes none.")
    function = _find_function(api, desired)
    request = options | {"deploymentSpecifications": [_to_json(spec) for spec in desired.specs] or None}
    request["functionId"] = desired.function_id and str(desired.function_id)
    if desired.definition is None:
        assert function
        version = function.version(str(desired.version_id))
        return PreparedDeploy(request | {"versionId": version.id}, _definition_of(version), None, None)

    known = api.secret_names(function) if function and desired.unset_secrets else ()
    if missing := [message for name, message in desired.unset_secrets.items() if name not in known]:
        raise client.Invalid(missing[0])
    definition, folder = _pin(api, desired, desired.definition, function, progress, dry_run=dry_run, upgrade=upgrade)
    secrets = [{"name": name, "value": value} for name, value in desired.secrets.items()]
    request |= {"function": _to_json(definition) | {"secrets": secrets}, "keepSecrets": list(desired.unset_secrets)}
    if folder and not dry_run:
        api.plan_rollout(request)  # If the control plane will refuse the rollout, it says so before the upload.
        folder.upload(api, progress)
    return PreparedDeploy(request, definition, folder.runtime if folder else None, desired.authorized_parties)


def prepare_quietly(
    context_name: str | None, context: Context, path: Path, options: dict[str, Any], upgrade: bool
) -> PreparedDeploy:
    """Do as `prepare` does, for the Python client: on a blocking connection of its own, and printing nothing."""
    with client_for_context(context_name, context) as api:
        return prepare(api, find_description(path), None, options, ProgressReporter(quiet=True), upgrade=upgrade)


def _available_types(api: client.Client) -> dict[str, list[str]] | None:
    try:
        types = api.instance_types()
    except client.Forbidden:  # An API key can deploy, but cannot list instance types.
        return None
    return {it.gpu: [each.name for each in types if each.gpu == it.gpu] for it in types}


def _find_function(api: client.Client, desired: DesiredState) -> client.Function | None:
    if desired.function_id or desired.definition is None:
        return api.function(str(desired.function_id))
    return next((it for it in api.functions() if it.name == desired.definition.name and not it.latest.shared), None)


def _pin(
    api: client.Client,
    desired: DesiredState,
    definition: FunctionDefinition,
    function: client.Function | None,
    progress: ProgressReporter,
    *,
    dry_run: bool,
    upgrade: bool,
) -> tuple[FunctionDefinition, PackagedFolder | None]:
    """Return the definition with its image and bundle named by content, and the folder to upload, if there is one."""
    # The pins to keep are those of the newest deployed version or, if none is deployed, of the newest version.
    versions = sorted(function.versions if function else [], key=lambda version: version.status != "INACTIVE")
    previous = _definition_of(versions[-1]) if versions else None
    if desired.source:
        placement = Placement.from_request(desired.specs[0])
        folder = package_folder(api, desired.source, placement, previous, progress, upgrade=upgrade)
        definition = definition.changed(container_image=folder.image, bundle=folder.reference)
        try:
            definition.check_command()  # A process has more reserved variables than a container.
        except ValueError as error:
            raise client.Invalid(f"{error}.") from None
        return definition, folder
    if (image := definition.container_image) and desired.build_context:
        image = build_and_push(desired.build_context, image, dry_run=dry_run)
        if dry_run:
            progress.print_line("A dry run builds nothing, so it takes the image to have changed.")
    elif image:
        image = pin_or_keep(api, image, previous.container_image if previous else None, progress)
    return definition.changed(container_image=image), None


def _definition_of(version: client.Version) -> FunctionDefinition:
    return FunctionDefinition.model_validate(version.raw, extra="ignore")


def _to_json(value: ApiModel) -> dict[str, Any]:
    return value.model_dump(mode="json", exclude_none=True)
