"""Reads what a user wants deployed, from a file such as `fnplane.yaml` or from NVCF's JSON format."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import UUID

from fnplane.bundling.exclusions import real_path
from fnplane.bundling.folder import Folder
from fnplane.bundling.requirements import Requirements
from fnplane.client import Invalid
from fnplane.deploy.config_file import ConfigFile
from fnplane.deploy.description import FunctionDescription
from fnplane.deploy.description_secrets import find_secrets
from fnplane.deploy.env_file import check_left_out_of_build
from fnplane.deploy.nvcf_files import DEPLOYMENT_FIELDS, SPECIFICATIONS, DeploymentFile, parse_function
from fnplane.deploy.source import FolderSource
from fnplane.deploy.validation import ConfigError, as_error_of, validate_fields
from fnplane.deploy.yaml_loader import FieldPath
from fnplane_contracts.api.deployments import NewGpuSpec
from fnplane_contracts.api.function_requests import NewFunction
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.definitions import as_secret_data
from fnplane_contracts.secrets import SecretData
from fnplane_contracts.workloads import split_command

AvailableTypes = Callable[[], Mapping[str, list[str]] | None]
"""A callback that returns the names of the available instance types, by GPU model.

It returns None if the user's credential may not list them. It is a callback rather than a value so that the control
plane is asked only after the user's file has been validated.
"""

_PLACEHOLDER_IMAGE = "unknown"
_DESCRIPTION_FIELDS = {
    "containerEnvironment": "env",
    "containerArgs": "command",
    "containerImage": "image",
    "models": "models",
    "secretEnvironment": "secrets",
}


@dataclass(frozen=True)
class DesiredState:
    """The definition, deployment specifications, secrets and code that a user's files ask for."""

    definition: FunctionDefinition | None
    """None if the user gave only a deployment file, which names an existing version."""
    specs: list[NewGpuSpec]
    """The deployment specifications (instance types and counts) that the user's files ask for.

    If the files give none, this is empty. The deploy then reuses the specifications of the version that is serving, or
    asks for 0 to 1 CPU instances if no version is serving.
    """
    secrets: SecretData = field(default_factory=dict, repr=False)
    """The secrets for which the user has a value."""
    source: FolderSource | None = None
    """The folder to upload. Until it has been packaged, `definition` has no bundle, and a placeholder for an image."""
    build_context: Path | None = None
    """The folder from which to build the definition's image."""
    unset_secrets: Mapping[str, str] = field(default_factory=dict)
    """For each listed secret that has no value here, the error message to show if the function lacks it too."""
    authorized_parties: list[str] | None = None
    """The ids of the accounts to share the function with, besides those that it is already shared with."""
    function_id: UUID | None = None
    """The function that a deployment file names."""
    version_id: UUID | None = None
    """The version that a deployment file names."""


def read_desired_state(
    file: Path,
    deployment: Path | None,
    environment: Mapping[str, str],
    available_types: AvailableTypes,
) -> DesiredState:
    """Read what the user wants deployed from `file`.

    A file with an `inferenceUrl` field is read as a function definition in NVCF's JSON format. `deployment` may then
    name a second file, with the deployment specifications. A deployment file that names a version may also be given
    alone. Any other file is read in the format of `fnplane.yaml`, and the values of its secrets come from its
    `envFile` and from `environment`.
    """
    source = ConfigFile(file)
    if "inferenceUrl" in source.fields:
        return _from_nvcf_json(source, ConfigFile(deployment) if deployment else None, available_types)
    if deployment:
        raise Invalid(f"{deployment} goes with a definition in NVCF's JSON, and {file} has no inferenceUrl.")
    if SPECIFICATIONS in source.fields and "name" not in source.fields:
        return _from_deployment_alone(source, available_types)
    with source.locating_errors():
        return _from_description(
            validate_fields(FunctionDescription, source.fields), source, environment, available_types
        )


def _from_description(
    description: FunctionDescription,
    config: ConfigFile,
    environment: Mapping[str, str],
    available_types: AvailableTypes,
) -> DesiredState:
    file = config.path
    env_file = _path_from(file, description.env_file) if description.env_file else None
    secrets = find_secrets(description, config, env_file, environment)
    image = _PLACEHOLDER_IMAGE if description.runs_folder else description.image
    secret_fields = {
        "secrets": [{"name": name, "value": value} for name, value in secrets.values.items()],
        "secretEnvironment": None if description.chart else secrets.names,
    }
    try:
        function = validate_fields(NewFunction, description.to_api_definition(image) | secret_fields)
    except ConfigError as error:
        raise _translate_field_name(error) from None
    source = _folder_source(description, file, env_file, secrets.values) if description.runs_folder else None
    build_context = None if description.build is None else real_path(_path_from(file, description.build))
    if env_file and build_context:
        with as_error_of("envFile"):
            check_left_out_of_build(env_file, build_context)
    gpu, instance_type = _resolve_instance_type(
        (), description.gpu, description.instance_type, description.gpu_count or 1, available_types()
    )
    spec = validate_fields(NewGpuSpec, description.to_api_specification(gpu, instance_type))
    return DesiredState(function.to_definition(), [spec], dict(secrets.values), source, build_context, secrets.unset)


def _path_from(file: Path, text: str) -> Path:
    """Return the path that a field of `file` gives. It is relative to that file, and may start with `~`."""
    return file.parent / os.path.expanduser(text)  # noqa: PTH111 (`Path.expanduser` raises for an unknown user.)


def _folder_source(
    description: FunctionDescription, file: Path, env_file: Path | None, secrets: Mapping[str, str]
) -> FolderSource:
    directory = real_path(_path_from(file, description.directory or "."))
    # The description is not uploaded, so that a change of `maxInstances`, for example, needs no new version.
    skip = [path.absolute() for path in (file, env_file) if path]
    with as_error_of("directory" if description.directory else None):
        folder = Folder.scan(directory, ignore=description.ignore or (), skip=skip)
    with as_error_of("command"):
        folder.check_command(split_command(description.command or ""))
    with as_error_of("requirements" if description.requirements else None):
        requirements = Requirements.find(directory, description.requirements)
    return FolderSource(
        folder, requirements, description.wanted_runtime, description.python, description.base_image, secrets
    )


def _translate_field_name(error: ConfigError) -> ConfigError:
    """Reword an error that starts with an API field name, to use that field's name in `fnplane.yaml`.

    For example, `containerImage` becomes `image`. Such errors come from the API's models, which check the rules that
    involve several fields.
    """
    first, _, rest = str(error).partition(" ")
    return ConfigError((_DESCRIPTION_FIELDS[first],), rest) if first in _DESCRIPTION_FIELDS else error


def _from_nvcf_json(source: ConfigFile, deployment: ConfigFile | None, available_types: AvailableTypes) -> DesiredState:
    inline = {name: value for name, value in source.fields.items() if name in DEPLOYMENT_FIELDS and value is not None}
    with source.locating_errors():
        function, parties = parse_function({k: v for k, v in source.fields.items() if k not in DEPLOYMENT_FIELDS})
        if deployment and inline:
            raise ConfigError((next(iter(inline)),), f"is also given by {deployment.path}")
    desired = DesiredState(None, [])
    if deployment or inline:
        with (deployment or source).locating_errors():
            desired = _from_deployment(deployment.fields if deployment else inline, available_types)
    if function.llm_invocation_config and not function.llm_invocation_config.priority:
        function = function.changed(llm_invocation_config=None)  # The control plane stores an empty one as None.
    secrets = as_secret_data(function.secrets or [])
    return replace(desired, definition=function.to_definition(), secrets=secrets, authorized_parties=parties)


def _from_deployment_alone(source: ConfigFile, available_types: AvailableTypes) -> DesiredState:
    with source.locating_errors():
        desired = _from_deployment(source.fields, available_types)
        for name, id in (("functionId", desired.function_id), ("versionId", desired.version_id)):
            if id is None:
                raise ConfigError((name,), "must be a UUID, unless the function's definition is given before this file")
    return desired


def _from_deployment(fields: object, available_types: AvailableTypes) -> DesiredState:
    deployment, offered, specs = validate_fields(DeploymentFile, fields), available_types(), []
    for index, spec in enumerate(deployment.deployment_specifications):
        gpu, instance_type = _resolve_instance_type((SPECIFICATIONS, index), spec.gpu, spec.instance_type, 1, offered)
        specs.append(NewGpuSpec.from_request(spec, gpu=gpu, instance_type=instance_type))
    return DesiredState(None, specs, function_id=deployment.function_id, version_id=deployment.version_id)


def _resolve_instance_type(
    field_path: FieldPath,
    gpu: str,
    instance_type: str | None,
    count: int,
    available_types: Mapping[str, list[str]] | None,
) -> tuple[str, str]:
    """Match the user's GPU and instance type to those that the clusters offer, ignoring case.

    If `instance_type` is None, look for the type that has `count` GPUs. Return both names in the clusters' spelling.
    Raise `ConfigError` unless exactly one instance type matches.

    `available_types` is None if the user may not list the instance types. Nothing is checked then. If `instance_type`
    is None too, a name such as `NCP.GPU.H100_2x` is built from `gpu` and `count`.
    """
    if available_types is None:
        # Use the agents' naming scheme. The control plane rejects a type that no cluster offers.
        return gpu, instance_type or (f"NCP.CPU_{count}x" if gpu.upper() == "CPU" else f"NCP.GPU.{gpu}_{count}x")
    name = next((it for it in available_types if it.lower() == gpu.lower()), None)
    if name is None:
        raise ConfigError(
            (*field_path, "gpu"),
            f"no cluster offers {gpu}; on offer: {', '.join(sorted(available_types)) or 'nothing'}",
        )
    pattern = re.escape(instance_type) if instance_type else f".*_{count}x"
    matches = sorted({it for it in available_types[name] if re.fullmatch(pattern, it, re.IGNORECASE)})
    if len(matches) > 1:
        raise ConfigError((*field_path, "gpu"), f"could be {' or '.join(matches)}, so give instanceType too")
    if not matches:
        field = "instanceType" if instance_type else "gpuCount"
        raise ConfigError(
            (*field_path, field), f"no cluster offers that; {name} comes as {', '.join(available_types[name])}"
        )
    return name, matches[0]
