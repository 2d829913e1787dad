"""Reads a user's YAML or JSON file. Errors give the line and field, but never a value, which may be secret."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from fnplane.client import Invalid

FieldPath = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

DESCRIPTION_NAMES = ("fnplane.yaml", "fnplane.yml")

_YAML_TAG_PREFIX = "tag:yaml.org,2002:"
_TYPED_PATH = ("values",)
"""The path of the field that holds a Helm chart's values in a user's YAML file.

Under this field, numbers and booleans keep their YAML types, as they would in Helm. Everywhere else in the file they
are first read as text, so that `1.10` does not become 1.1.
"""
_ERROR_MESSAGES = {
    "missing": "is required",
    "model_type": "must be a mapping of fields",
    "dict_type": "must be a mapping",
    "list_type": "must be a list",
    "too_short": "must not be empty",
    "string_type": "must be text",
    "int_parsing": "must be a whole number",
    "string_unicode": "has an escape that is no character",
}


class ConfigError(Exception):
    """An error in one field of a user's configuration file, such as `fnplane.yaml`."""

    def __init__(self, field_path: FieldPath, message: str) -> None:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in field_path)
        super().__init__(f"{field.removeprefix('.')}: {message}" if field else message)
        self.field_path = field_path


def find_description(path: Path) -> Path:
    """Return the description file in the folder `path`, or `path` itself if it is not a folder."""
    if not path.is_dir():
        return path
    found = [path / name for name in DESCRIPTION_NAMES if (path / name).exists()]
    if len(found) > 1:
        raise Invalid(f"{found[0]} and {found[1]} both exist. Delete one, or name the one to deploy.")
    if not found:
        raise Invalid(f"{path.resolve()} has no {DESCRIPTION_NAMES[0]}. `fnplane init` writes one.")
    return found[0]


class ConfigFile:
    """A parsed YAML or JSON file, which remembers the line of each field."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[FieldPath, int] = {}
        try:
            content = path.read_bytes()
        except OSError as error:
            raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
        with self.locating_errors():
            fields = self._parse(content.decode(json.detect_encoding(content)))
            if not isinstance(fields, dict):
                raise ConfigError((), "must be a mapping of fields, such as `name: hello`")
        self.fields: dict[str, Any] = fields

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Give errors in the `with` block the name of this file and the line that caused them.

        Parse errors and `ConfigError` are caught, and raised again as `Invalid`.
        """
        try:
            yield
        except ConfigError as config_error:
            raise Invalid(self.describe(config_error)) from None
        except json.JSONDecodeError as error:
            line, message = error.lineno, f"is not JSON ({error.msg})"
        except yaml.MarkedYAMLError as error:
            # The parser notices an unclosed quote or bracket only later, so report where it was opened.
            is_open = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
            mark = error.context_mark if is_open else error.problem_mark
            line, message = (mark.line + 1 if mark else 1), f"is not YAML ({error.problem})"
        except UnicodeDecodeError as error:
            line, message = error.object[: error.start].count(b"\n") + 1, "is not UTF-8 text; save the file as that"
        except RecursionError:
            line, message = 1, "is nested too deep"
        else:
            return
        raise Invalid(f"{self.path}, line {line}: {message.rstrip('.')}.") from None

    def describe(self, error: ConfigError) -> str:
        """Return the message for an error in one of this file's fields, with the file's name and the line."""
        prefixes = (error.field_path[:depth] for depth in range(len(error.field_path), 0, -1))
        line = next((self._lines[field_path] for field_path in prefixes if field_path in self._lines), 1)
        return f"{self.path}, line {line}: {str(error).rstrip('.')}."

    def _parse(self, text: str) -> object:
        if self.path.suffix.lower() != ".json":
            return self._yaml(text)
        fields = json.loads(text)
        self._yaml(text.replace("\t", " "))  # Also parsed as YAML, to get each field's line.
        return fields

    def _yaml(self, text: str) -> object:
        try:
            loader = yaml.SafeLoader(text)
        except yaml.reader.ReaderError as error:
            mark = yaml.Mark("", 0, text[: error.position].count("\n"), 0, None, 0)
            raise yaml.MarkedYAMLError(problem="it has a control character", problem_mark=mark) from None
        try:
            if (root := loader.get_single_node()) is None:
                return None
            self._index_node(root, ())
            return loader.construct_document(root)
        except (OverflowError, ValueError):
            raise yaml.MarkedYAMLError(problem="a number is out of range", problem_mark=loader.get_mark()) from None

    def _index_node(self, node: yaml.Node, field_path: FieldPath) -> None:
        """Record the line number of each field under a YAML node, and reject duplicate keys.

        This also marks scalars to be loaded as text, so that YAML does not turn `1.10` into 1.1 or `no` into False.
        Validation later converts each value to its field's type.
        """
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._lines[*field_path, index] = item.start_mark.line + 1
                self._index_node(item, (*field_path, index))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                child_path = (*field_path, key.value if isinstance(key, yaml.ScalarNode) else "?")
                is_repeated, self._lines[child_path] = child_path in self._lines, key.start_mark.line + 1
                if is_repeated:
                    raise ConfigError(child_path, "is given twice")
                key.tag = key.tag if key.tag == f"{_YAML_TAG_PREFIX}merge" else f"{_YAML_TAG_PREFIX}str"
                self._index_node(value, child_path)
        elif node.tag.startswith(_YAML_TAG_PREFIX):
            kept_tags = ("null", "int", "float", "bool") if field_path[:1] == _TYPED_PATH else ("null",)
            node.tag = node.tag if node.tag.removeprefix(_YAML_TAG_PREFIX) in kept_tags else f"{_YAML_TAG_PREFIX}str"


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
    field_path = tuple(part for part in first["loc"] if part != "[key]")
    if first["type"] != "extra_forbidden":
        raise ConfigError(field_path, _ERROR_MESSAGES.get(first["type"]) or first["msg"].removeprefix("Value error, "))
    known = [field.alias or name for name, field in model.model_fields.items()] if len(field_path) == 1 else []
    suggestions = difflib.get_close_matches(str(field_path[-1]).lower(), known, 1)
    raise ConfigError(
        field_path, "there is no such field" + (f"; {suggestions[0]} may be meant" if suggestions else "")
    )
