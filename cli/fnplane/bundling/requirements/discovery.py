"""Finds the file that lists a folder's requirements, and the Python version that the folder asks for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from fnplane.bundling.requirements.files import Table, as_list, read_text, read_toml, table_at
from fnplane.bundling.requirements.project import PYPROJECT, check_pins_are_readable, package_name
from fnplane.bundling.requirements.requirements_txt import read_lines
from fnplane.bundling.requirements.target import MINOR_VERSIONS, lowest_allowed
from fnplane.client import Invalid

_PYTHON_VERSION = re.compile(r"(?:(?:cpython|python|cp)[-@]?)?3\.?(\d+)(?:\.\d+)?(?:(?:a|b|rc)\d+)?(?:[-/].*)?")


@dataclass(frozen=True)
class Requirements:
    """A requirements file, or a `pyproject.toml` with something to install."""

    path: Path
    directory: Path
    """The root of the folder that is deployed."""

    @classmethod
    def find(cls, directory: Path, setting: str | None) -> "Requirements | None":
        """Return the folder's requirements, or None if there is nothing to install.

        `setting` is `requirements` in `fnplane.yaml`: a path relative to `directory`, `none`, or None to look for a
        `requirements.txt` and then a `pyproject.toml`.
        """
        if setting == "none":
            return None
        directory = directory.resolve()
        for name in ("requirements.txt", PYPROJECT) if setting is None else (setting,):
            path = _in_any_case(Path(os.path.normpath(directory / name)))
            if path is None and setting is not None:
                raise Invalid(f"`requirements` names {setting}, but {directory} has no such file.")
            if path and _installs_something(path, directory):
                return cls(path, directory)
        return None

    @property
    def is_project(self) -> bool:
        return self.path.name == PYPROJECT

    @property
    def project_directory(self) -> Path:
        """The directory whose `pyproject.toml` and `uv.toml` apply."""
        return self.path.parent if self.is_project else self.directory

    @property
    def uv_lock(self) -> Path | None:
        lock = self.path.with_name("uv.lock")
        return lock if self.is_project and lock.is_file() else None

    @property
    def own_package(self) -> str | None:
        """The project's name, if the project itself is installed with its dependencies."""
        return _own_package(self.path, self.directory) if self.is_project else None

    def requires_python(self) -> SpecifierSet:
        path = self.project_directory / PYPROJECT
        try:
            return SpecifierSet(str(table_at(read_toml(path), "project").get("requires-python", "")))
        except InvalidSpecifier as error:
            raise Invalid(f"`requires-python` in {path} is malformed: {error}.") from None


def wanted_python(directory: Path, requirements: Requirements | None) -> str | None:
    """Return the version in the folder's `.python-version`, such as `3.12`, if the folder has requirements."""
    path = directory / ".python-version"
    if requirements is None or not path.is_file():
        return None
    words = re.sub(r"#.*", "", read_text(path)).split()
    # pyenv also accepts `system`, and the name of a virtual environment. Neither says which version is meant.
    if not words or not re.match(r"[a-z]*[-@]?\d+\.\d|cp\d|pypy|graalpy", words[0]):
        return None
    match = _PYTHON_VERSION.fullmatch(words[0])
    if not match or int(match[1]) not in MINOR_VERSIONS:
        raise Invalid(
            f"{path} asks for {words[0]}, but functions run on CPython 3.{MINOR_VERSIONS[0]} or later. Change it, or "
            "set `python` in fnplane.yaml."
        )
    return f"3.{match[1]}"


def compatible_python(requirements: Requirements, default: str) -> str:
    """Return `default`, or else the nearest minor version that the project's `requires-python` allows."""
    required = requirements.requires_python()
    preferred = int(default.split(".")[1])
    nearest_first = sorted(MINOR_VERSIONS, key=lambda minor: (abs(minor - preferred), -minor))
    for version in (default, *(f"3.{minor}" for minor in nearest_first)):
        if lowest_allowed(version, required):
            return version
    raise Invalid(f"{PYPROJECT} requires Python {required}, but functions run on 3.{MINOR_VERSIONS[0]} or later.")


def has_dynamic_dependencies(pyproject: Table) -> bool:
    return "dependencies" in as_list(table_at(pyproject, "project").get("dynamic"))


def _in_any_case(path: Path) -> Path | None:
    """Return the file with this name in any case, so that a folder means the same on every file system."""
    siblings = sorted(path.parent.iterdir()) if path.parent.is_dir() else []
    matches = [it for it in siblings if it.name.lower() == path.name.lower() and not it.is_dir()]
    return next((it for it in matches if it.name == path.name), matches[0] if matches else None)


def _own_package(pyproject: Path, directory: Path) -> str | None:
    return package_name(pyproject.parent) if pyproject.is_relative_to(directory) else None


def _installs_something(path: Path, directory: Path) -> bool:
    if path.name.lower() == PYPROJECT:
        installs = _has_dependencies(path) or bool(_own_package(path, directory))
        if installs and path.name != PYPROJECT:
            raise Invalid(f"Rename {path} to {PYPROJECT}, in lower case.")
        return installs
    if path.suffix in (".toml", ".lock", ".py", ".cfg", ".yml", ".yaml") or path.name == "Pipfile":
        raise Invalid(f"`requirements` must name a file in pip's format or a {PYPROJECT}, not {path.name}.")
    lines = read_lines(path)
    return any(it.is_requirement or (it.option == "--requirement" and not it.included) for it in lines)


def _has_dependencies(path: Path) -> bool:
    pyproject = read_toml(path)
    listed = table_at(pyproject, "project").get("dependencies", [])
    if not isinstance(listed, list) or not all(isinstance(it, str) for it in listed):
        raise Invalid(f"`project.dependencies` in {path} must be a list of strings.")
    poetry = table_at(pyproject, "tool", "poetry")
    if table_at(poetry, "dependencies").keys() - {"python"} or (listed and "source" in poetry):
        raise Invalid(
            f"{path} has dependencies or sources under `tool.poetry`, which only Poetry reads. Run `poetry export "
            "--output requirements.txt`, or move them to `project.dependencies` and `tool.uv`."
        )
    if not listed and not has_dynamic_dependencies(pyproject):
        return False
    check_pins_are_readable(path)
    return True
