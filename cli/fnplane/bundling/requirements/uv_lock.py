"""Checks that a project's `uv.lock` is current and covers Linux, without the interpreter that uv needs for that."""

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from fnplane.bundling.requirements.discovery import Requirements, has_dynamic_dependencies
from fnplane.bundling.requirements.files import as_list, read_toml, strings_in, table_at
from fnplane.bundling.requirements.target import Target
from fnplane.client import Invalid


def out_of_date(requirements: Requirements) -> Invalid:
    return Invalid(f"{requirements.uv_lock} is out of date with {requirements.path.name}. Run `uv lock`.")


def check_uv_lock(requirements: Requirements, target: Target) -> None:
    """Raise `Invalid` if the lock file leaves out the target, or was made from other dependencies."""
    lock, pyproject = read_toml(requirements.path.with_name("uv.lock")), read_toml(requirements.path)
    supported = list(strings_in(lock.get("supported-markers")))
    if supported and not any(True in target.outcomes(marker) for marker in supported):
        raise Invalid(
            f"{requirements.uv_lock} has no pins for Linux. Change `tool.uv.environments`, and run `uv lock`."
        )
    if has_dynamic_dependencies(pyproject):
        return
    project = table_at(pyproject, "project")
    try:
        declared = [Requirement(it) for it in project.get("dependencies", [])]
    except InvalidRequirement:
        return  # uv says what is wrong with it.
    locked = [
        entry
        for package in as_list(lock.get("package"))
        if package.get("name") == canonicalize_name(str(project.get("name")))
        for entry in as_list(table_at(package, "metadata").get("requires-dist"))
        if "extra ==" not in entry.get("marker", "")
    ]
    wanted = {(canonicalize_name(it.name), frozenset(map(canonicalize_name, it.extras))) for it in declared}
    if wanted != {(it["name"], frozenset(it.get("extras", ()))) for it in locked}:
        raise out_of_date(requirements)
    # The lock file has no version specifier for a dependency on a path, a URL or a repository.
    specifiers = {(canonicalize_name(it.name), it.specifier) for it in declared}
    for entry in locked:
        is_from_index = entry.keys() <= {"name", "extras", "marker", "specifier", "index"}
        if is_from_index and (entry["name"], SpecifierSet(entry.get("specifier", ""))) not in specifiers:
            raise out_of_date(requirements)
