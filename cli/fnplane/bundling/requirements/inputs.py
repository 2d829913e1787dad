"""Collects everything in a folder that decides how its requirements resolve, without running uv."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fnplane.bundling.requirements.discovery import Requirements, has_dynamic_dependencies
from fnplane.bundling.requirements.files import (
    Table,
    as_list,
    local_path,
    path_in_bundle,
    read_toml,
    strings_in,
    table_at,
)
from fnplane.bundling.requirements.project import PYPROJECT
from fnplane.bundling.requirements.requirements_txt import Line, read_lines
from fnplane.bundling.requirements.settings import project_settings
from fnplane.client import Invalid
from fnplane_contracts.bundles import sha256_of

_ARCHIVES = (".whl", ".tar.gz", ".zip")
_NAMED_URL = re.compile(r"[\w.-]+\s*(\[[^]]*\])?\s*@\s*")
_AFTER_LOCATION = re.compile(r"(\[[^]/]*\])?(\s*;.*|\s+--.*|#.*)?$")
_BUILD_TOOLS = ("setuptools", "hatch", "pdm", "poetry", "flit")


@dataclass
class Inputs:
    """What a folder declares about its requirements."""

    requirements: Requirements
    settings: Table
    """The folder's settings for uv."""
    lines: list[Line] = field(default_factory=list)
    """The lines of the requirements file and its includes. A project has none."""
    declarations: list[tuple[str, str]] = field(default_factory=list)
    """Each requirement and option, after the place that it is written in. Their URLs may refer to secrets."""
    projects: list[Path] = field(default_factory=list)
    """The directories of the local projects whose metadata uv reads."""
    has_dynamic_metadata: bool = False
    """Whether a build backend computes the metadata of one of those projects."""
    _facts: dict[str, object] = field(default_factory=dict)

    @classmethod
    def read(cls, requirements: Requirements) -> "Inputs":
        """Read the folder. Raise `Invalid` if it installs from a path that is missing or outside it."""
        inputs = cls(requirements, project_settings(requirements.project_directory))
        if requirements.is_project:
            inputs._add_project(requirements.path.parent, is_installed=False)
            inputs._facts["own package"] = requirements.own_package
        else:
            inputs._add_requirements_file()
        if lock := requirements.uv_lock:
            inputs._facts["uv.lock"] = read_toml(lock)
        for location in strings_in([inputs.settings.get("find-links"), [it.get("url") for it in inputs.indexes]]):
            inputs._add_path(local_path(location, requirements.project_directory), "uv's settings", is_source=True)
        return inputs

    @property
    def indexes(self) -> list[Table]:
        return [it for it in as_list(self.settings.get("index")) if isinstance(it, dict)]

    def option(self, name: str) -> list[str]:
        """Return the values that the requirements file gives an option."""
        return [line.value for line in self.lines if line.option == name]

    def names(self, package: str) -> bool:
        """Return whether the folder requires or constrains a package by its name."""
        return any(_name(text) == package for _, text in self.declarations)

    def digest(self, *more: object) -> str:
        """Return a hash of the inputs and of `more`, which is the same on every machine."""
        return sha256_of(json.dumps([self._facts, self.settings, more], sort_keys=True, default=str).encode())

    def _add_requirements_file(self) -> None:
        directory = self.requirements.directory
        self.lines = read_lines(self.requirements.path)
        options = [it for it in self.lines if it.option and not it.included]
        self._facts["options"] = [(it.option, it.value) for it in options]
        self._facts["requirements"] = sorted(
            {(it.is_constraint, _normalized(it.value)) for it in self.lines if not it.option}
        )
        for line in self.lines:
            place = f"{line.file.name}, line {line.number},"
            self.declarations.append((place, line.value))
            if not line.option:
                self._add_path(_required_path(line.value, directory), place)
            elif "${" not in line.value:
                self._add_path(line.local_source(directory), place, is_source=True)

    def _add_project(self, directory: Path, *, is_installed: bool) -> None:
        """Add a project's metadata. A project that is not installed contributes only its dependencies."""
        self.projects.append(directory)
        pyproject = read_toml(directory / PYPROJECT)
        project, uv = table_at(pyproject, "project"), table_at(pyproject, "tool", "uv")
        listed = list(strings_in(project.get("dependencies")))
        facts: Table = {"dependencies": sorted(map(_normalized, listed))}
        facts |= {key: project.get(key) for key in ("name", "requires-python")}
        facts |= {key: uv.get(key) for key in ("sources", "index", "workspace")}
        # A project can depend on its own extras.
        if is_installed or any(_name(it) == _name(str(project.get("name"))) for it in listed):
            facts |= {key: project.get(key) for key in ("version", "optional-dependencies")}
        if not project or has_dynamic_dependencies(pyproject) or (is_installed and "dynamic" in project):
            facts["build"] = _build_inputs(directory, pyproject)
            self.has_dynamic_metadata = True
        self._facts[f"project {len(self.projects)}"] = facts

        place = str(directory / PYPROJECT)
        listed += strings_in(facts.get("optional-dependencies"))
        for requirement in listed:
            self.declarations.append((place, requirement))
            self._add_path(_required_path(requirement, directory), place)
        # The sources of development dependencies are not used, so they may be anywhere.
        names = {_name(it) for it in listed}
        for name, sources in table_at(uv, "sources").items():
            for source in as_list(sources) if _name(name) in names or "build" in facts else ():
                if isinstance(source, dict) and isinstance(source.get("path"), str):
                    self._add_path(local_path(source["path"], directory), place)
        for pattern in strings_in(table_at(uv, "workspace").get("members")):
            for member in sorted(directory.glob(f"{pattern}/{PYPROJECT}")):
                self._add_path(member.parent, place)

    def _add_path(self, path: Path | None, place: str, *, is_source: bool = False) -> None:
        """Add a local archive or project, or with `is_source` a directory of archives."""
        if path is None:
            return
        name = path_in_bundle(path, self.requirements.directory, place)
        if not path.exists():
            raise Invalid(f"{place} installs from {path}, which does not exist.")
        if path.is_file():
            with path.open("rb") as file:
                self._facts[f"file {name}"] = hashlib.file_digest(file, "sha256").hexdigest()
        elif is_source:
            for archive in [*path.glob("*"), *path.glob("*/*")]:
                self._add_path(archive if archive.name.endswith(_ARCHIVES) else None, place)
        elif path not in self.projects:
            self._add_project(path, is_installed=True)


def _name(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])


def _normalized(text: str) -> str:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return " ".join(text.split())
    requirement.name = canonicalize_name(requirement.name)
    return str(requirement)


def _required_path(requirement: str, base: Path) -> Path | None:
    """Return the local archive or project that a requirement names, if it names one."""
    named = _NAMED_URL.match(requirement)
    location = _AFTER_LOCATION.sub("", requirement[named.end() if named else 0 :], count=1)
    is_path = named or location.startswith((".", "file:")) or location.endswith(_ARCHIVES) or {*"/\\"} & {*location}
    return local_path(location, base) if is_path and not re.search(r"\$\{(?!PROJECT_ROOT)", location) else None


def _build_inputs(directory: Path, pyproject: Table) -> Table:
    """Return what a build backend is likely to compute a project's dependencies from."""
    tables = {tool: table_at(pyproject, "tool", tool) for tool in _BUILD_TOOLS}
    named = [name for name in strings_in(tables) if re.fullmatch(r"[\w./-]+\.(txt|in)", name)]
    files = {directory / name for name in ("setup.py", "setup.cfg", *named)}
    files |= {*directory.glob("requirements*.txt"), *directory.glob("requirements*.in")}
    files |= set(directory.glob("requirements/*"))
    return tables | {
        file.relative_to(directory).as_posix(): _without_comments(file.read_bytes()) for file in files if file.is_file()
    }


def _without_comments(content: bytes) -> list[str]:
    lines = (re.sub(r"(^|\s)#.*", "", line).rstrip() for line in content.decode(errors="replace").splitlines())
    return [line for line in lines if line]
