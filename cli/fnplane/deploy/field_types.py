"""The types of the fields of `fnplane.yaml` that can be written in several ways.

Each validator also declares the forms that it takes, for the file's JSON Schema.
"""

import re
from datetime import timedelta
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from fnplane.deploy.config_file import NO_EXPANSION
from fnplane.deploy.notation import parse_duration
from fnplane_contracts.base import Text
from fnplane_contracts.bundles import PythonVersion
from fnplane_contracts.definitions import Args
from fnplane_contracts.workloads import VolumeName

Item = TypeVar("Item")

_VARIABLE = r"\{\{?\s*[A-Za-z_]|\([A-Za-z_][^)]*\)|[A-Z_][A-Z0-9_]+\b|[A-Za-z_]\w*$"
_REFERENCE = re.compile(rf"(?<!\$)\$(?=\{{[A-Za-z_])|(?<![\w$])\$(?={_VARIABLE})")
_ESCAPED_REFERENCE = re.compile(rf"(?<!\$)\$\$(?=\{{[A-Za-z_])|(?<![\w$])\$\$(?={_VARIABLE})")


def shorthand_for(field: str, model: Any) -> BeforeValidator:
    """Return a validator that expands a plain string `s` to the mapping `{field: s}`."""
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value, str | model)


def _to_list(value: Any) -> Any:
    """Convert text to the list of its lines or, if it has only one, of its comma-separated parts."""
    if not isinstance(value, str):
        return value
    lines = [line.strip() for line in value.splitlines() if line.strip()]
    return lines if len(lines) > 1 else [part.strip() for part in value.split(",")]


ONE_OR_MANY = BeforeValidator(_to_list, str | list[str])


def not_a_switch(expected: str) -> BeforeValidator:
    """Return a validator that refuses `true` and its like, which would otherwise be taken for a name or a path."""

    def check(value: Any) -> Any:
        if isinstance(value, str | bool) and re.fullmatch("true|false|yes|no|on|off|none", str(value), re.IGNORECASE):
            raise ValueError(f"is not a switch; give {expected}, or leave the field out")
        return value

    return BeforeValidator(check)


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,47}", name) is not None


def _to_duration(value: object) -> timedelta:
    duration = parse_duration(str(value))
    if not timedelta(seconds=1) <= duration <= timedelta(days=364):
        raise ValueError("must be from 1s to 364d")
    return duration


def _to_mapping(value: Any, separator: str, form: str) -> Any:
    """Convert a list to a mapping. An item is text with the separator in it, or a mapping, as in Kubernetes."""
    if not isinstance(value, list):
        return value
    pairs: list[tuple[Any, Any]] = []
    for item in value:
        match item:
            case str() if separator in item:
                name, _, text = item.partition(separator)
                pairs.append((name.strip(), text.lstrip() if name.endswith(" ") else text))
            case {"name": str(name), "value": text} | {"key": str(name), "value": text} if len(item) == 2:
                pairs.append((name, text))
            case {"name": str(name), "mountPath": text} if len(item) == 2:
                pairs.append((name, text))
            case dict() if len(item) == 1 and "name" not in item:
                pairs += item.items()
            case _:
                raise ValueError(f"each item must be {form}")
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError("has a name twice")
    return dict(pairs)


def _to_variables(value: Any) -> Any:
    if isinstance(value, str):
        value = [line.strip() for line in value.splitlines() if line.strip()[:1] not in "#"]
        if any(re.search(r"=.*[ ,;][A-Za-z_]\w*=", line) for line in value):
            raise ValueError("seems to have several variables on one line; write each on its own, as `NAME: value`")
    return _to_mapping(value, "=", "NAME=value; list a variable under `secrets` to take its value from your shell")


def _require_value(value: Any) -> Any:
    if value is None:
        raise ValueError(
            'has no value; write "" for an empty one, or list it under `secrets` to take it from your shell'
        )
    return value


def _refuse_references(value: str) -> str:
    if _REFERENCE.search(value):
        raise ValueError(f"{NO_EXPANSION}, or write $$ if the function should get the $ itself")
    return _ESCAPED_REFERENCE.sub("$", value)


def _require_secret_names(value: Any) -> Any:
    if not (isinstance(value, list) and all(map(is_secret_name, value))):
        raise ValueError(
            "must be a list of the names of environment variables, such as [HF_TOKEN], with no values. "
            "A name starts with a letter, and has at most 48 letters, digits and underscores"
        )
    return value


def _require_python_version(value: Any) -> Any:
    try:
        return TypeAdapter(PythonVersion).validate_python(value)
    except ValidationError:
        raise ValueError("must be a version of Python from 3.9 on, such as 3.12") from None


_ListItems = list[str | dict[str, str]]
_VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]*$", max_length=256)]
_VariableValue = Annotated[Text, BeforeValidator(_require_value), AfterValidator(_refuse_references)]

Command = Annotated[Args, BeforeValidator(lambda text: text, str | list[str])]
"""A command. The description has already joined a list of words, so this validator only declares that form."""
ShortDuration = Annotated[timedelta, BeforeValidator(_to_duration, str)]
Labels = Annotated[list[Item], ONE_OR_MANY]
Python = Annotated[str, BeforeValidator(_require_python_version)]
SecretNames = Annotated[list[str], BeforeValidator(_require_secret_names), ONE_OR_MANY]
Variables = Annotated[
    dict[_VariableName, _VariableValue], BeforeValidator(_to_variables, dict[str, str] | _ListItems | str)
]
Volumes = Annotated[
    dict[VolumeName, str],
    BeforeValidator(lambda value: _to_mapping(value, ":", "NAME:/mount/path"), dict[str, str] | _ListItems),
]
