"""Validates the fields of a user's file, and words the first mistake so that it says what to write."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from fnplane.client import Invalid
from fnplane.deploy.yaml_loader import FieldPath

Model = TypeVar("Model", bound=BaseModel)

_ERROR_MESSAGES = {
    "missing": "is required",
    "model_type": "must be a mapping of fields",
    "dict_type": "must be a mapping",
    "list_type": "must be a list",
    "too_short": "must not be empty",
    "string_type": "must be text",
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "uuid_parsing": "must be a UUID",
    "string_unicode": "has an escape that is no character",
}
_PATTERNS_IN_WORDS = {
    "tags": "may have only letters, digits, and any of _ : = -",
    "env key": "must start with a letter or _, and have only letters, digits, and any of _ . -",
    "name": "must start with a letter or a digit, and have only those, and any of _ . -",
    "service helmChartServiceName volumes": "may have only lower-case letters, digits and hyphens between them",
    "path routes uri uris inferenceUrl healthUri": "must be written as in a URL, with no spaces",
    "header cookie": "may have only letters, digits, and any of _ . -",
    "chart helmChart": "must be a URL that starts with oci://, https:// or http://",
}
"""The rule that a field's regular expression stands for, by the names of the fields that have it."""
_OTHER_NAMES = {
    ("minInstances", "maxInstances"): "replicas instances scale scaling",
    ("minInstances",): "minreplicas minscale mincontainers minworkers keepwarm",
    ("maxInstances",): "maxreplicas maxscale maxcontainers maxworkers",
    ("concurrency",): "maxconcurrency maxrequestconcurrency containerconcurrency",
    ("command",): "cmd args entrypoint run script containerargs",
    ("env",): "environment envs envvars variables containerenvironment",
    ("envFile",): "dotenv",
    ("gpu",): "accelerator accelerators gputype",
    ("gpuCount",): "numgpus",
    ("health",): "healthcheck healthpath healthuri readinessprobe livenessprobe",
    ("image",): "containerimage dockerimage",
    ("build",): "dockerfile",
    ("directory",): "dir folder workdir workingdir source",
    ("ignore",): "exclude",
    ("requirements",): "dependencies packages pip",
    ("port",): "containerport inferenceport",
    ("path",): "url uri route endpoint",
    ("scaleToZeroAfter",): "idle idletimeout scaledownwindow scaledowndelay",
    ("startupTimeout", "drainTimeout"): "timeout",
    ("tags",): "labels",
    ("containerEnvironment",): "env environment",
    ("containerArgs",): "command args",
    ("containerImage",): "image",
    ("gpuSpecification",): "gpu",
}
"""The names that other tools have for some fields, in lower case and without separators."""


class ConfigError(Exception):
    """An error in one field of a user's configuration file, such as `fnplane.yaml`."""

    def __init__(self, field_path: FieldPath, message: str) -> None:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in field_path)
        super().__init__(f"{field.removeprefix('.')}: {message}" if field else message)
        self.field_path = field_path


@contextmanager
def as_error_of(field: str | None) -> Iterator[None]:
    """Attribute a `ValueError` or an `Invalid` from the `with` block to a top-level field, if one is named."""
    try:
        yield
    except (ValueError, Invalid) as error:
        if field is None:
            raise
        raise ConfigError((field,), str(error).strip()) from None


def validate_fields(model: type[Model], fields: object) -> Model:
    """Validate fields against a pydantic model, and return the model instance.

    If validation fails, raise `ConfigError` for just one of the errors, preferring an unknown (probably misspelt)
    field.
    """
    try:
        return model.model_validate(fields, extra="forbid", by_name=False)
    except ValidationError as error:
        # Prefer an unknown field: a misspelt field is also reported as missing, but only the misspelling has a line.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    path = tuple(part for part in first["loc"] if part != "[key]")
    message = _ERROR_MESSAGES.get(first["type"]) or first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        meant = _fields_meant(str(path[-1]), _fields_at(model, path[:-1]))
        message = "there is no such field" + (f"; {' and '.join(meant)} may be meant" if meant else "")
    elif first["type"] == "string_pattern_mismatch":
        rules = (rule for part in path[::-1] for names, rule in _PATTERNS_IN_WORDS.items() if part in names.split())
        message = next(rules, message)
    raise ConfigError(path, message)


def _fields_meant(name: str, known: list[str]) -> tuple[str, ...]:
    plain, by_plain_name = re.sub(r"[\W_]", "", name).lower(), {field.lower(): field for field in known}
    for fields, other_names in _OTHER_NAMES.items():
        if plain in other_names.split() and fields[0] in known:
            return fields
    return tuple(by_plain_name[match] for match in difflib.get_close_matches(plain, by_plain_name, 1, cutoff=0.7))


def _fields_at(model: type[BaseModel], path: FieldPath) -> list[str]:
    """Return the names of the fields that `model` allows in the mapping at `path`."""
    fields = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    if not (names := tuple(part for part in path if isinstance(part, str))):
        return list(fields)
    return [name for inner in _models_in(fields.get(names[0])) for name in _fields_at(inner, names[1:])]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
