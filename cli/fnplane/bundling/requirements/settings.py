"""Reads a folder's settings for uv, and combines them with a target into the project that uv resolves in."""

import os
import re
from pathlib import Path

from packaging.utils import canonicalize_name

from fnplane.bundling.requirements.files import Table, as_list, local_path, read_toml, strings_in, table_at, toml_pairs
from fnplane.bundling.requirements.target import Target

_UNUSED = {
    *("build-backend", "conflicts", "default-groups", "dependency-groups", "dev-dependencies", "environments"),
    *("managed", "package", "python-preference", "required-environments", "required-version", "sources", "workspace"),
}
"""The settings that do not apply to the resolution, that the target replaces, or that uv reads from the project."""
_PYTORCH_INDEX = re.compile(r"https?://[^@/]+(/[\w-]+)*/whl(/nightly|/test)?(/(cpu|xpu|cu\d+|rocm[\d.]+))/?")
_BUILD_SETTINGS = ("config-settings", "no-build-isolation")
_PACKAGE_BUILD_SETTINGS = (
    *("config-settings-package", "extra-build-dependencies"),
    *("extra-build-variables", "no-build-isolation-package"),
)


def project_settings(directory: Path) -> Table:
    """Return the settings in a directory's `uv.toml` and in `tool.uv` of its `pyproject.toml`."""
    settings = table_at(read_toml(directory / "pyproject.toml"), "tool", "uv") | read_toml(directory / "uv.toml")
    return {key: value for key, value in settings.items() if key not in _UNUSED}


def write_project(scratch: Path, settings: Table, directory: Path, target: Target) -> None:
    """Write a `pyproject.toml` with the folder's settings, which limits the resolution to the target.

    uv takes `environments` only from a project, and the user's own project must not be changed.
    """
    settings = _with_absolute_paths(settings, directory)
    if named := os.environ.get("UV_CONFIG_FILE"):
        settings = _with_absolute_paths(read_toml(Path(named)), Path(named).resolve().parent) | settings
    limits = {"environments": target.markers(), "required-environments": target.markers()}
    (scratch / "pyproject.toml").write_text(f"[tool.uv]\n{toml_pairs(settings | limits)}", encoding="utf-8")


def may_mix_indexes(extra_index_urls: list[str], settings: Table) -> bool:
    """Return whether each package may come from whichever index has its best version, as it does with pip.

    By default, uv takes a package only from the first index that has its name, so that a public package cannot
    replace a private one. But PyTorch's indexes also hold old copies of common packages, which would then be the only
    ones. So indexes are mixed if all the extra ones are PyTorch's, which have no private packages.
    """
    if not extra_index_urls or not all("pytorch" in url and _PYTORCH_INDEX.fullmatch(url) for url in extra_index_urls):
        return False
    if any(os.environ.get(name) for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_INDEX_STRATEGY")):
        return False
    tables = [settings, *map(read_toml, _user_configuration_files())]
    return not any(
        table.keys() & {"extra-index-url", "index-strategy"}
        or any(not (isinstance(index, dict) and index.get("default")) for index in as_list(table.get("index")))
        for table in (*tables, *(table_at(it, "pip") for it in tables))
    )


def build_settings_for(package: str, settings: Table) -> list[str]:
    """Return the names of the settings that change how a package is built from its source."""
    tables = (settings, table_at(settings, "pip"))
    names = {key for table in tables for key in _BUILD_SETTINGS if table.get(key)}
    for table in tables:
        for key in _PACKAGE_BUILD_SETTINGS:
            listed = list(value) if isinstance(value := table.get(key), dict) else strings_in(value)
            if any(canonicalize_name(it) == package for it in listed):
                names.add(key)
    return sorted(names)


def excluded_packages(settings: Table) -> set[str]:
    """Return the packages that `exclude-dependencies` leaves out, whichever package requires them."""
    return {canonicalize_name(it) for it in as_list(settings.get("exclude-dependencies")) if isinstance(it, str)}


def _user_configuration_files() -> list[Path]:
    roots = [os.environ.get(name) for name in ("XDG_CONFIG_HOME", "APPDATA", "PROGRAMDATA")]
    roots += [str(Path.home() / ".config"), "/etc", *os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")]
    named = os.environ.get("UV_CONFIG_FILE")
    return [Path(named)] if named else [Path(root, "uv", "uv.toml") for root in roots if root]


def _with_absolute_paths(settings: Table, directory: Path) -> Table:
    def absolute(location: object) -> object:
        return str(local_path(location, directory) or location) if isinstance(location, str) else location

    changed = dict(settings)
    if "find-links" in settings:
        changed["find-links"] = [absolute(it) for it in strings_in(settings["find-links"])]
    if "index" in settings:
        indexes = as_list(settings["index"])
        changed["index"] = [it | {"url": absolute(it.get("url", ""))} if isinstance(it, dict) else it for it in indexes]
    if "pip" in settings:
        changed["pip"] = _with_absolute_paths(table_at(settings, "pip"), directory)
    return changed
