"""Describes the machines that a lock file is for, and decides which packages and wheels they can use."""

from dataclasses import dataclass
from functools import cached_property

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename

MINOR_VERSIONS = range(9, 25)
"""The minor versions of Python 3 that are considered. The range ends well after the newest release."""
UNKNOWN_IMAGE_MINORS = range(10, 16)
"""The minor versions that are each tried for an image whose Python is unknown."""
MACHINES = ("x86_64", "aarch64")
_LAST_PATCH = 99


def lowest_allowed(python: str, required: SpecifierSet) -> str | None:
    """Return the first release of a version, such as `3.12.0` for `3.12`, that `required` allows."""
    releases = [python] if python.count(".") == 2 else [f"{python}.{patch}" for patch in range(_LAST_PATCH)]
    return next((release for release in releases if release in required), None)


@dataclass(frozen=True)
class Target:
    """CPython on Linux."""

    lowest: str
    """The lowest release of Python, such as `3.12.0`."""
    last_minor: int
    """The highest minor version of Python, such as 12."""
    machines: tuple[str, ...] = MACHINES

    @property
    def minor(self) -> int:
        return int(self.lowest.split(".")[1])

    @property
    def requires_python(self) -> str:
        return f">={self.lowest}, <3.{self.last_minor + 1}"

    def markers(self) -> list[str]:
        """Return one environment marker for each machine, as uv's `environments` setting takes them."""
        common = "sys_platform == 'linux' and implementation_name == 'cpython'"
        common += " and platform_python_implementation == 'CPython'"
        common += f" and python_version <= '3.{self.last_minor}'"
        return [f"{common} and platform_machine == '{machine}'" for machine in self.machines]

    def outcomes(self, marker: str) -> set[bool]:
        """Return the values that an environment marker takes on the target's machines and Python versions."""
        parsed = Marker(marker)
        releases = [self.lowest, *(f"3.{minor}.0" for minor in self._minors[1:])]
        releases += [f"3.{minor}.{_LAST_PATCH}" for minor in self._minors]
        return {parsed.evaluate(_environment(release, machine)) for release in releases for machine in self.machines}

    def can_install(self, wheel_name: str) -> bool:
        return any(
            (tag.interpreter, tag.abi) in self._python_tags
            and (tag.platform == "any" or ("linux" in tag.platform and tag.platform.endswith(self.machines)))
            for tag in parse_wheel_filename(wheel_name)[3]
        )

    @property
    def _minors(self) -> range:
        return range(self.minor, self.last_minor + 1)

    @cached_property
    def _python_tags(self) -> set[tuple[str, str]]:
        return {
            (tag.interpreter, tag.abi)
            for minor in self._minors
            for tags in (cpython_tags((3, minor), [f"cp3{minor}"], ["any"]), compatible_tags((3, minor), None, ["any"]))
            for tag in tags
        }


def _environment(release: str, machine: str) -> dict[str, str]:
    # Every variable is set, because `packaging` would take a missing one from this machine.
    return {
        "implementation_name": "cpython",
        "implementation_version": release,
        "os_name": "posix",
        "platform_machine": machine,
        "platform_python_implementation": "CPython",
        "platform_release": "6.0.0",
        "platform_system": "Linux",
        "platform_version": "",
        "python_full_version": release,
        "python_version": release.rpartition(".")[0],
        "sys_platform": "linux",
    }
