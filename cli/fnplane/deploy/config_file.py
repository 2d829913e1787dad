"""Reads a user's YAML or JSON file. Errors give the line and field, but never a value, which may be secret."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from fnplane.client import Invalid
from fnplane.deploy import yaml_loader
from fnplane.deploy.validation import ConfigError
from fnplane.deploy.yaml_loader import FieldPath, RefusedYaml

DESCRIPTION_NAMES = ("fnplane.yaml", "fnplane.yml")
NO_EXPANSION = "variables are not expanded here; list a variable under `secrets` to take its value from your shell"

_SYNTAX_ADVICE = {
    rb"\$\{": NO_EXPANSION,
    rb"\xc2\xa0": "replace its no-break spaces, which web pages have, with ordinary ones",
    rb"^```": "remove the Markdown fence",
    rb"^ *\t": "indent with spaces, not tabs",
    rb"-\t": "write a space after `-`, not a tab",
    rb"[ \[,][&*][\w-]+[.:/]": "use only letters, digits, _ and - in an anchor's name",
    rb"[\[,] *:": "quote text in a list that starts with a colon",
    rb"[:\[,-] *[*!@`%]": "quote text that starts with * ! @ ` or %",
    rb": .*: ": "quote text that has a colon and a space in it",
}
"""What to tell the user about a line that the parser refuses, by what the line contains."""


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
    """A parsed YAML or JSON file, which remembers the line of each field.

    A file whose name ends in neither `.json`, `.yaml` nor `.yml` is read as YAML, unless `prefer_json` is set.
    """

    def __init__(self, path: Path, *, prefer_json: bool = False) -> None:
        self.path = path
        self._lines: dict[FieldPath, int] = {}
        try:
            content = path.read_bytes()
        except OSError as error:
            raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
        suffix = path.suffix.lower()
        fields = self._parse(content, is_json=suffix == ".json" or (prefer_json and suffix not in (".yaml", ".yml")))
        if not isinstance(fields, dict):
            raise Invalid(self._at(1, "must be a mapping of fields, such as `name: hello`"))
        self.fields: dict[str, Any] = fields

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Raise a `ConfigError` from the `with` block again as `Invalid`, with this file's name and the line."""
        try:
            yield
        except ConfigError as error:
            raise Invalid(self.describe(error)) from None

    def describe(self, error: ConfigError) -> str:
        """Return the message for an error in one of this file's fields, with the file's name and the line."""
        prefixes = (error.field_path[:depth] for depth in range(len(error.field_path), 0, -1))
        return self._at(next((self._lines[path] for path in prefixes if path in self._lines), 1), str(error))

    def _at(self, line: int, message: str) -> str:
        return f"{self.path}, line {line}: {message.rstrip('.')}."

    def _parse(self, content: bytes, *, is_json: bool) -> object:
        not_utf8 = "is not UTF-8 text, or has a control character; save the file as UTF-8"
        try:
            if not is_json:
                fields, self._lines = yaml_loader.load(content)
                return fields
            fields = json.loads(content)
            # JSON is also YAML, whose parser gives each field's line. But libyaml refuses escaped surrogate pairs.
            with suppress(yaml.YAMLError):
                self._lines = yaml_loader.load(re.sub(rb"\\u[dD]", rb"\\u0", content))[1]
            return fields
        except RefusedYaml as error:
            line, message = error.line, str(error)
        except json.JSONDecodeError as error:
            line, message = error.lineno, f"is not JSON ({error.msg})"
        except yaml.MarkedYAMLError as error:
            line, message = _describe_syntax_error(error, content)
        except yaml.reader.ReaderError as error:
            line, message = content[: error.position].count(b"\n") + 1, not_utf8
        except UnicodeDecodeError as error:
            line, message = content[: error.start].count(b"\n") + 1, not_utf8
        except RecursionError:
            line, message = 1, "is nested too deep"
        except ValueError:
            line, message = 1, "has a number that is too long"
        raise Invalid(self._at(line, message))


def _describe_syntax_error(error: yaml.MarkedYAMLError, content: bytes) -> tuple[int, str]:
    # The parser notices an unclosed quote or bracket only later, so report where it was opened.
    is_open = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
    mark = error.context_mark if is_open else error.problem_mark
    index, last_index = (mark.line if mark else 0), (error.problem_mark.line if error.problem_mark else 0)
    text = b"".join(content.splitlines()[last_index : last_index + 1])
    advice = next((f"; {advice}" for pattern, advice in _SYNTAX_ADVICE.items() if re.search(pattern, text)), "")
    return index + 1, f"is not YAML ({error.problem}){advice}"
