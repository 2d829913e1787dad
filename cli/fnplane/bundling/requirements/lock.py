"""Turns the `pylock.toml` that uv wrote into one that is small, and the same on every machine."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fnplane.bundling.requirements.credentials import without_login
from fnplane.bundling.requirements.files import Table, as_list, local_path, path_in_bundle, toml_pairs
from fnplane.bundling.requirements.inputs import Inputs
from fnplane.bundling.requirements.settings import build_settings_for, excluded_packages
from fnplane.bundling.requirements.target import Target
from fnplane.client import Invalid

_SOURCES = ("vcs", "directory", "archive", "sdist", "wheels")
_DROPPED = ("editable", "upload-time")


def packages_in(lock: bytes) -> list[Table]:
    return as_list(tomllib.loads(lock.decode()).get("packages"))


def sources_of(package: Table) -> Iterator[Table]:
    """Yield the repositories, directories and files that a package can be installed from."""
    for kind in _SOURCES:
        yield from as_list(package.get(kind))


@dataclass(frozen=True)
class LockWriter:
    """Rewrites uv's output for a target."""

    inputs: Inputs
    target: Target
    base: Path
    """The directory that the paths in uv's output are relative to."""

    def write(self, output: bytes) -> bytes:
        """Return the lock file. Raise `Invalid` if an instance could not install one of its packages."""
        packages = [it for it in packages_in(output) if "marker" not in it or any(self.target.outcomes(it["marker"]))]
        requirements = self.inputs.requirements
        if (own := requirements.own_package) and all(it["name"] != own for it in packages):
            packages.append({"name": own, "directory": {"path": str(requirements.project_directory)}})
        head: Table = {"lock-version": "1.0", "created-by": "fnplane", "requires-python": self.target.requires_python}
        # Any other machine then refuses the file, instead of installing packages that were not resolved for it.
        head["environments"] = [f"platform_machine == '{machine}'" for machine in self.target.machines]
        tables = [f"\n[[packages]]\n{toml_pairs(self._package(it))}" for it in packages]
        return (toml_pairs(head) + ("".join(tables) or "packages = []\n")).encode()

    def _package(self, package: Table) -> Table:
        name = package["name"]
        kept: Table = {key: package[key] for key in ("name", "version") if key in package}
        if "marker" in package and not all(self.target.outcomes(package["marker"])):
            kept["marker"] = package["marker"]
        hashes = self._required_hashes(package)
        for kind in _SOURCES:
            sources = [it for it in as_list(package.get(kind)) if kind != "wheels" or self._is_usable(it)]
            sources = [self._source(name, it) for it in sources if _has_one_of(hashes, it)]
            if sources:
                kept[kind] = sources if kind == "wheels" else sources[0]
        if not any(sources_of(kept)):
            python = f"3.{self.target.minor}{' or later' * (self.target.last_minor > self.target.minor)}"
            raise Invalid(
                f"{(self.inputs.requirements.uv_lock or self.inputs.requirements.path).name} pins {name} "
                f"{package.get('version', '')}, which has no file for Python {python} on Linux"
                f"{' with one of the listed hashes' if hashes else ''}."
            )
        self._check_settings(kept)
        return kept

    def _check_settings(self, package: Table) -> None:
        """Raise `Invalid` if one of uv's settings for a package would have no effect."""
        name, settings = package["name"], self.inputs.settings
        if self.inputs.requirements.uv_lock and name in excluded_packages(settings):
            raise Invalid(
                f"`exclude-dependencies` lists {name}, but uv.lock pins it. Put the setting under `tool.uv` in "
                "pyproject.toml, and run `uv lock`."
            )
        archive = package.get("archive", {})
        has_wheel = "wheels" in package or urlsplit(archive.get("url", archive.get("path", ""))).path.endswith(".whl")
        if not has_wheel and (keys := build_settings_for(name, settings)):
            raise Invalid(
                f"{name} has no wheel, and the cluster would build it without `{'` and `'.join(keys)}` from uv's "
                "settings. Require a wheel of it, by URL or from the folder. Or install it in a `baseImage`, and list "
                "it in `exclude-dependencies`."
            )

    def _is_usable(self, wheel: Table) -> bool:
        location = wheel.get("name") or wheel.get("path") or unquote(urlsplit(wheel["url"]).path)
        return self.target.can_install(re.split(r"[/\\]", location)[-1])

    def _required_hashes(self, package: Table) -> set[str]:
        """Return the hashes that `--hash` allows for a package. uv checks them when it installs, not when it pins."""
        return {
            digest
            for line in self.inputs.lines
            if "--hash" in line.value and _is_satisfied_by(package, line.value)
            for digest in re.findall(r"--hash[=\s]+sha256:(\w+)", line.value)
        }

    def _source(self, name: str, source: Table) -> Table:
        kept = {key: value for key, value in source.items() if key not in (*_DROPPED, "path", "url")}
        location = str(source.get("path", source.get("url")))
        path = local_path(location, self.base)
        if "commit-id" in source and not location.startswith(("https://", "http://")):
            raise Invalid(
                f"{name} comes from a Git repository that instances cannot reach, because they have neither your SSH "
                "keys nor your files. Write `git+https://user:${TOKEN}@host/...`, and add TOKEN to `secrets`."
            )
        if path:
            return {"path": path_in_bundle(path, self.inputs.requirements.directory, f"The package {name}")} | kept
        return {"url": without_login(location)} | kept


def _is_satisfied_by(package: Table, line: str) -> bool:
    try:
        requirement = Requirement(re.split(r";|\s--", line)[0].strip())
    except InvalidRequirement:
        return False
    is_named = canonicalize_name(requirement.name) == package["name"]
    return is_named and "version" in package and requirement.specifier.contains(package["version"], prereleases=True)


def _has_one_of(hashes: set[str], source: Table) -> bool:
    return not hashes or source.get("hashes", {}).get("sha256") in hashes
