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

Place = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

_TAG = "tag:yaml.org,2002:"
_TYPED = ("values",)
"""A chart's values keep their YAML types, as they do in Helm."""
_PLAINLY = {
    "missing": "is required",
    "model_type": "must be a mapping of fields",
    "dict_type": "must be a mapping",
    "list_type": "must be a list",
    "too_short": "must not be empty",
    "string_type": "must be text",
    "int_parsing": "must be a whole number",
    "string_unicode": "has an escape that is no character",
}


class Mistake(Exception):
    """An error in one field of a user's file."""

    def __init__(self, place: Place, trouble: str) -> None:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
        super().__init__(f"{field.removeprefix('.')}: {trouble}" if field else trouble)
        self.place = place


class Source:
    """A parsed YAML or JSON file, which remembers the line of each field."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Place, int] = {}
        try:
            given = path.read_bytes()
        except OSError as error:
            raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
        with self.blamed():
            fields = self._parse(given.decode(json.detect_encoding(given)))
            if not isinstance(fields, dict):
                raise Mistake((), "must be a mapping of fields, such as `name: hello`")
        self.fields: dict[str, Any] = fields

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Convert parse errors and `ConfigError` in the block to `Invalid`, with the file's name and the line."""
        try:
            yield
        except Mistake as mistake:
            around = (mistake.place[:depth] for depth in range(len(mistake.place), 0, -1))
            line, trouble = next((self._lines[place] for place in around if place in self._lines), 1), str(mistake)
        except json.JSONDecodeError as error:
            line, trouble = error.lineno, f"is not JSON ({error.msg})"
        except yaml.MarkedYAMLError as error:
            # The parser notices an unclosed quote or bracket only later, so report where it was opened.
            is_open = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
            mark = error.context_mark if is_open else error.problem_mark
            line, trouble = (mark.line + 1 if mark else 1), f"is not YAML ({error.problem})"
        except UnicodeDecodeError as error:
            line, trouble = error.object[: error.start].count(b"\n") + 1, "is not UTF-8 text; save the file as that"
        except RecursionError:
            line, trouble = 1, "is nested too deep"
        else:
            return
        raise Invalid(f"{self.path}, line {line}: {trouble.rstrip('.')}.") from None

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
            self._survey(root, ())
            return loader.construct_document(root)
        except (OverflowError, ValueError):
            raise yaml.MarkedYAMLError(problem="a number is out of range", problem_mark=loader.get_mark()) from None

    def _survey(self, node: yaml.Node, place: Place) -> None:
        """Record the line of each field under `node`, and reject duplicate keys.

        Scalars are kept as text until validation gives them their field's type, so `1.10` and `no` keep their spelling.
        """
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._lines[*place, index] = item.start_mark.line + 1
                self._survey(item, (*place, index))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                here = (*place, key.value if isinstance(key, yaml.ScalarNode) else "?")
                is_repeated, self._lines[here] = here in self._lines, key.start_mark.line + 1
                if is_repeated:
                    raise Mistake(here, "is given twice")
                key.tag = key.tag if key.tag == f"{_TAG}merge" else f"{_TAG}str"
                self._survey(value, here)
        elif node.tag.startswith(_TAG):
            kept = ("null", "int", "float", "bool") if place[:1] == _TYPED else ("null",)
            node.tag = node.tag if node.tag.removeprefix(_TAG) in kept else f"{_TAG}str"


def validated(model: type[Model], fields: object) -> Model:
    """Validate fields against a model, and raise `ConfigError` for the most useful of any errors."""
    try:
        return model.model_validate(fields, extra="forbid", by_name=False)
    except ValidationError as error:
        # Prefer an unknown field: a misspelt field is also reported as missing, but only the misspelling has a line.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    place = tuple(part for part in first["loc"] if part != "[key]")
    if first["type"] != "extra_forbidden":
        raise Mistake(place, _PLAINLY.get(first["type"]) or first["msg"].removeprefix("Value error, "))
    known = [field.alias or name for name, field in model.model_fields.items()] if len(place) == 1 else []
    near = difflib.get_close_matches(str(place[-1]).lower(), known, 1)
    raise Mistake(place, "there is no such field" + (f"; {near[0]} may be meant" if near else ""))
