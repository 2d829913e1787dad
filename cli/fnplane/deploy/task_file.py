"""Reads the task definition that `fnplane task run --file` is given."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from fnplane.deploy.config_file import ConfigFile
from fnplane.deploy.notation import parse_duration
from fnplane.deploy.nvcf_files import named_secret, with_checked_args
from fnplane.deploy.validation import validate_fields
from fnplane_contracts.definitions import NamedSecrets, WorkloadName, without_blanks
from fnplane_contracts.task_definition import ShortString, TaskDefinition, TaskDuration, TaskGpuSpecification

_Duration = Annotated[TaskDuration, BeforeValidator(lambda value: parse_duration(str(value)))]


def _to_named_secrets(value: Any) -> Any:
    return [named_secret(secret) for secret in value] if isinstance(value, list) else value


class _GpuSpecificationInFile(TaskGpuSpecification):
    gpu: ShortString | None = None  # type: ignore[assignment] # An option may give it.
    instance_type: ShortString | None = None  # type: ignore[assignment] # An option may give it.

    _blank_is_absent = model_validator(mode="before")(without_blanks)


class _TaskFile(TaskDefinition):
    """The API's request for a task, in which every field is optional."""

    name: WorkloadName | None = None  # type: ignore[assignment] # The command's argument gives it.
    gpu_specification: _GpuSpecificationInFile | None = None  # type: ignore[assignment] # An option may give it.
    secrets: Annotated[NamedSecrets, BeforeValidator(_to_named_secrets)] | None = None
    max_runtime_duration: _Duration | None = None
    max_queued_duration: _Duration | None = None  # type: ignore[assignment] # The API has the default.
    termination_grace_period_duration: _Duration | None = None  # type: ignore[assignment] # As above.

    _blank_is_absent = model_validator(mode="before")(without_blanks)


def read_task_file(path: Path, *, image: str | None, has_command: bool) -> dict[str, Any]:
    """Return the fields that a task file sets, as the API's JSON. `image` and the command are those of the options."""
    config = ConfigFile(path, prefer_json=True)
    fields = config.fields | ({"containerImage": image} if image else {})
    with config.locating_errors():
        fields = fields | {"containerArgs": None} if has_command else with_checked_args(fields, is_task=True)
        return validate_fields(_TaskFile, fields).model_dump(mode="json", exclude_unset=True)
