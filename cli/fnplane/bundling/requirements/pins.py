"""Resolves requirements to pins, or reuses the previous pins if nothing that decides them has changed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from packaging.specifiers import SpecifierSet

from fnplane.bundling.requirements.access import check_access
from fnplane.bundling.requirements.credentials import Credentials
from fnplane.bundling.requirements.discovery import Requirements, compatible_python
from fnplane.bundling.requirements.inputs import Inputs
from fnplane.bundling.requirements.lock import packages_in, sources_of
from fnplane.bundling.requirements.project import PYPROJECT, package_name
from fnplane.bundling.requirements.resolver import Resolver
from fnplane.bundling.requirements.target import MINOR_VERSIONS, UNKNOWN_IMAGE_MINORS, Target, lowest_allowed
from fnplane.client import Invalid
from fnplane_contracts.bundles import CHUNK_BYTES, PythonEnvironment, sha256_of

_MAX_LOGINS = 16


@dataclass(frozen=True)
class Pins:
    """Resolved requirements."""

    environment: PythonEnvironment
    lock: bytes
    """The lock file, in the format of PEP 751."""
    notes: list[str] = field(default_factory=list, compare=False)
    """Sentences for the user, about what is likely to fail once the packages are installed."""

    @property
    def local_paths(self) -> list[str]:
        """The files and directories that packages are installed from, relative to the folder's root, which is `.`."""
        return sorted({it["path"] for package in packages_in(self.lock) for it in sources_of(package) if "path" in it})

    @property
    def package_count(self) -> int:
        return len({package["name"] for package in packages_in(self.lock)})


def resolve(
    requirements: Requirements,
    python: str | None,
    *,
    previous: Pins | None,
    secrets: Mapping[str, str],
    has_custom_image: bool = False,
    on_resolving: Callable[[], None] = lambda: None,
) -> Pins:
    """Pin requirements for a Python version on Linux, or for a range of versions if `python` is None.

    Return `previous`, without using the network, if it was resolved from the same inputs. Otherwise call
    `on_resolving`, and keep as many of its pins as the requirements allow. `has_custom_image` says that the packages
    are installed in an image that may have packages of its own.
    """
    inputs = Inputs.read(requirements)
    credentials = Credentials.find(inputs, secrets)
    logins = [login for _, login in sorted(credentials.logins.items())]
    targets = _targets(requirements, python)
    digest = inputs.digest(python, targets[0].lowest, [(it.host, it.username, it.password) for it in logins])
    has_custom_image = has_custom_image or python is None  # Only such an image's Python can be unknown.
    if previous and previous.environment.inputs == digest:
        notes = _notes(inputs, previous.lock, has_custom_image=has_custom_image)
        return previous if notes == previous.notes else replace(previous, notes=notes)

    on_resolving()
    with TemporaryDirectory(prefix="fnplane-") as scratch:
        resolver = Resolver(inputs, credentials, Path(scratch).resolve(), previous.lock if previous else None)
        target, lock = resolver.resolve(targets)
    name, packages = requirements.path.name, packages_in(lock)
    sources = [source for package in packages for source in sources_of(package)]
    hosts = {urlsplit(source["url"]).hostname for source in sources if "url" in source}
    logins = [login for login in logins if login.host in hosts]
    if len(lock) >= CHUNK_BYTES:
        raise Invalid(f"The pins of {name} take {len(lock):,} bytes, and must take less than {CHUNK_BYTES:,}.")
    if len(logins) > _MAX_LOGINS:
        raise Invalid(f"{name} needs logins for {len(logins)} hosts, and may have at most {_MAX_LOGINS}.")
    if credentials.is_password_in(lock.decode()):
        raise Invalid(f"An index of {name} puts its credential in the URLs of its files, so they cannot be stored.")
    check_access(packages, credentials)
    environment = PythonEnvironment(
        python=python or f">={target.lowest.removesuffix('.0')}",
        lock=sha256_of(lock),
        inputs=digest,
        has_local_packages=any("path" in source for source in sources),
        logins=logins,
    )
    return Pins(environment, lock, _notes(inputs, lock, has_custom_image=has_custom_image))


def _notes(inputs: Inputs, lock: bytes, *, has_custom_image: bool) -> list[str]:
    requirements, notes = inputs.requirements, []
    if has_custom_image and not inputs.names("torch") and any(it["name"] == "torch" for it in packages_in(lock)):
        place = f"under `tool.uv` in {PYPROJECT}" if requirements.is_project else "in a uv.toml in the folder"
        notes.append(
            "A requirement depends on torch, which is installed over any that the image has. To use the image's, put "
            f'`exclude-dependencies = ["torch"]` {place}.'
        )
    is_installed = requirements.is_project or requirements.directory in inputs.projects
    if not is_installed and (name := package_name(requirements.directory)):
        notes.append(
            f"{PYPROJECT} describes the package {name}, which {requirements.path.name} does not install. If the "
            "command needs it, add a line with only `.` to that file."
        )
    return notes


def _targets(requirements: Requirements, python: str | None) -> list[Target]:
    """Return the targets to try, in order."""
    required = requirements.requires_python() if requirements.is_project or not python else SpecifierSet()
    bounds = [f"3.{minor}" for minor in UNKNOWN_IMAGE_MINORS]
    versions = [python] if python else [compatible_python(requirements, bounds[0]), *bounds]
    releases = dict.fromkeys(release for version in versions if (release := lowest_allowed(version, required)))
    if not releases:
        raise Invalid(
            f"{requirements.path.name} requires Python {required}, but the function is set to run on {python}. Change "
            "`requires-python`, or `python` in fnplane.yaml."
        )
    return [Target(it, last_minor=int(it.split(".")[1]) if python else MINOR_VERSIONS[-1]) for it in releases]
