"""Decides whether a Python project must itself be installed, and whether its pins and indexes can be read."""

from pathlib import Path

from packaging.utils import canonicalize_name

from fnplane.bundling.requirements.files import read_toml, strings_in, table_at
from fnplane.client import Invalid

PYPROJECT = "pyproject.toml"
_PDM_EXPORT = "pdm export --prod --output requirements.txt"
_EXPORTS = {"poetry.lock": "poetry export --output requirements.txt", "pdm.lock": _PDM_EXPORT}


def package_name(directory: Path) -> str | None:
    """Return the name of the project in a directory, if it cannot run without being installed.

    Any other project runs from the folder, so that a change to its code installs nothing.
    """
    pyproject = read_toml(directory / PYPROJECT)
    project = table_at(pyproject, "project")
    is_package = table_at(pyproject, "tool", "uv").get("package")
    if is_package is None:
        can_build = "build-system" in pyproject and table_at(pyproject, "tool", "poetry").get("package-mode", True)
        has_src_layout = any(directory.glob("src/*/__init__.py")) and not (directory / "src/__init__.py").exists()
        is_package = can_build and (has_src_layout or project.get("scripts"))
    return canonicalize_name(str(project["name"])) if is_package and "name" in project else None


def check_pins_are_readable(path: Path) -> None:
    """Raise `Invalid` if resolving a `pyproject.toml` by itself would lose its lock file or its indexes."""
    pyproject = read_toml(path)
    if table_at(pyproject, "tool", "pdm").get("source"):
        raise Invalid(f"{path} has indexes under `tool.pdm.source`, which only PDM reads. Run `{_PDM_EXPORT}`.")
    for name, command in _EXPORTS.items():
        if path.with_name(name).is_file() and not path.with_name("uv.lock").is_file():
            raise Invalid(f"{path} is pinned by {name}, which fnplane cannot read. Run `{command}`.")
    if "workspace" not in table_at(pyproject, "tool", "uv") and (root := _workspace_root(path.parent)):
        raise Invalid(
            f"{path} is a member of the uv workspace in {root}, whose uv.lock and indexes are not read for a member. "
            f"In {path.parent}, run `uv export --no-dev --no-emit-project --emit-index-url --output-file "
            "requirements.txt`."
        )


def _workspace_root(member: Path) -> Path | None:
    """Return the workspace that includes a directory. Like uv, consider only the nearest project above it."""
    root = next((it for it in member.parents if (it / PYPROJECT).is_file()), None)
    if root is None:
        return None
    workspace = table_at(read_toml(root / PYPROJECT), "tool", "uv", "workspace")

    def lists_member(key: str) -> bool:
        patterns = [it for it in strings_in(workspace.get(key)) if not Path(it).anchor]
        return any(member / PYPROJECT in root.glob(f"{pattern}/{PYPROJECT}") for pattern in patterns)

    return root if lists_member("members") and not lists_member("exclude") else None
