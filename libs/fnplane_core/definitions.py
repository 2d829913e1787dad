"""The fields and validation rules that function and task definitions have in common."""

import json
import shlex
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from fnplane_core.clients.ess import MAX_SECRET_BYTES, SecretData
from fnplane_core.wire import Document, Text, Wire
from fnplane_core.workloads import PROCESS_SCHEME, PROCESS_VARIABLES

_ENVIRONMENT_BYTES = 120 * 1024


def require_unique(field: str, names: Iterable[str]) -> None:
    """Raise `ValueError`, naming `field`, if a name occurs twice."""
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{field} names {name} twice")
        seen.add(name)


def without_blanks(given: Any) -> Any:
    """Drop the fields whose value is an empty string, which Go clients send for fields that they did not set."""
    return {name: value for name, value in given.items() if value != ""} if isinstance(given, dict) else given


def _without_repeats(tags: list[str]) -> list[str]:
    return list(dict.fromkeys(tags))


def _splits(args: str) -> str:
    try:
        shlex.split(args)
    except ValueError as error:
        raise ValueError(f"must split as a shell would ({str(error).lower()})") from error
    return args


WorkloadName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=128)]
Description = Annotated[str, Field(max_length=256)]
Image = Annotated[Text, Field(min_length=1, max_length=4096)]
Args = Annotated[Text, Field(max_length=32 * 1024), AfterValidator(_splits)]
Tag = Annotated[str, Field(pattern=r"^[A-Za-z0-9_:=-]+$", max_length=128)]
Tags = Annotated[list[Tag], AfterValidator(_without_repeats), Field(max_length=64)]


class Variable(Document):
    """An environment variable of a function or task."""

    key: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]*$", max_length=256)]
    """The variable's name."""
    value: Text
    """The variable's value."""


def check_program(image: str | None, args: str | None, variables: list[Variable], reserved: tuple[str, ...]) -> None:
    """Raise `ValueError` unless an image, its arguments and its environment are valid together.

    `reserved_prefixes` are the prefixes of the variable names that the platform sets.
    """
    is_process = (image or "").startswith(PROCESS_SCHEME)
    if is_process and not (image or "").startswith(f"{PROCESS_SCHEME}/"):
        raise ValueError(f"containerImage must be {PROCESS_SCHEME} and an absolute directory")
    if is_process and not any(shlex.split(args or "")[:1]):
        raise ValueError(f"containerArgs must give the command for a {PROCESS_SCHEME} image")
    if sum(len(f"{variable.key}={variable.value}".encode()) for variable in variables) > _ENVIRONMENT_BYTES:
        raise ValueError(f"containerEnvironment can hold {_ENVIRONMENT_BYTES} bytes in all")
    keys = [variable.key for variable in variables]
    require_unique("containerEnvironment", keys)
    for key in keys:
        if key.startswith(reserved) or (is_process and key in PROCESS_VARIABLES):
            raise ValueError(f"containerEnvironment cannot set {key}, which is reserved for the platform")


def _has_content(value: Any) -> Any:
    if not (value.strip() if isinstance(value, str) else json.dumps(value, allow_nan=False)):
        raise ValueError("must not be blank")
    return value


class NamedSecret(Wire):
    """A secret that is given to a function or task."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=48)]
    """The secret's name."""
    value: Annotated[Any, AfterValidator(_has_content)] = Field(repr=False)
    """The secret's value: a non-blank string, or any other JSON value."""


def as_data(secrets: list[NamedSecret]) -> SecretData:
    return {secret.name: secret.value for secret in secrets}


def _fit_together(secrets: list[NamedSecret]) -> list[NamedSecret]:
    require_unique("secrets", (secret.name for secret in secrets))
    if len(json.dumps(as_data(secrets), separators=(",", ":"), ensure_ascii=False).encode()) > MAX_SECRET_BYTES:
        raise ValueError(f"can hold {MAX_SECRET_BYTES} bytes of JSON together")
    return secrets


NamedSecrets = Annotated[list[NamedSecret], AfterValidator(_fit_together)]


class SecretsUpdate(Wire):
    """A request to update the secrets of a function version or a task."""

    secrets: Annotated[NamedSecrets, Field(min_length=1)]
    """The secrets to set. Together they can hold at most 32 KiB of JSON."""
