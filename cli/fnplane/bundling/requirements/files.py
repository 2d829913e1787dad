"""Reads and writes the text files that describe requirements, and checks the paths that they name."""

import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from fnplane.client import Invalid

Table = dict[str, Any]


def read_text(path: Path) -> str:
    """Return the text of a file. Raise `Invalid` if it cannot be read, or is not UTF-8."""
    try:
        # UTF-16 without a byte order mark can be valid UTF-8, with a NUL beside each letter.
        if "\0" not in (text := path.read_text(encoding="utf-8-sig")):
            return text
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        pass
    raise Invalid(f"{path} is not UTF-8 text. Save it as UTF-8, which Windows PowerShell's `>` does not write.")


def read_toml(path: Path) -> Table:
    """Return the contents of a TOML file, or an empty table if there is no such file."""
    try:
        return tomllib.loads(read_text(path)) if path.is_file() else {}
    except OSError as error:  # Its directory cannot be searched.
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{path} is not valid TOML: {error}.") from None


def table_at(table: Table, *keys: str) -> Table:
    """Return a nested table, or an empty one if it is missing."""
    for key in keys:
        table = value if isinstance(value := table.get(key), dict) else {}
    return table


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def strings_in(value: object) -> Iterator[str]:
    """Yield every string in nested tables and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def toml_pairs(table: Table) -> str:
    """Return a table's keys and values as lines of TOML, with nested tables inline."""
    return "".join(f"{_pair(key, value)}\n" for key, value in table.items())


def _pair(key: str, value: object) -> str:
    return f"{key if key.isascii() and key.replace('-', '_').isidentifier() else _value(key)} = {_value(value)}"


def _value(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(_pair(key, item) for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + "".join(f"\n    {_value(item)}," for item in value) + ("\n]" if value else "]")
    return json.dumps(value, ensure_ascii=False, default=str)


def local_path(location: str, base: Path) -> Path | None:
    """Return the absolute path that a path or a `file:` URL names, or None for any other URL."""
    location = location.replace("file:///${PROJECT_ROOT}", ".").replace("file://${PROJECT_ROOT}", ".")
    location = location.replace("${PROJECT_ROOT}", ".")
    if location.startswith("file:"):
        location = url2pathname(urlsplit(location).path)
    elif "://" in location:
        return None
    return Path(os.path.normpath(base / (Path(location).expanduser() if location.startswith("~/") else location)))


def path_in_bundle(path: Path, directory: Path, named_by: str) -> str:
    """Return a path relative to the folder's root. Raise `Invalid` if it is outside, and so will not be uploaded."""
    if not (real := path.resolve()).is_relative_to(directory):
        raise Invalid(
            f"{named_by} installs from {real}, which is outside {directory} and so is not uploaded. Copy it into the "
            "folder, or require the package by its name and version."
        )
    return real.relative_to(directory).as_posix()
