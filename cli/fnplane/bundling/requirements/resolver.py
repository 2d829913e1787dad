"""Runs uv to pin a folder's requirements."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from uv import find_uv_bin

from fnplane.bundling.requirements.credentials import Credentials
from fnplane.bundling.requirements.inputs import Inputs
from fnplane.bundling.requirements.lock import LockWriter, packages_in
from fnplane.bundling.requirements.requirements_txt import write_copies
from fnplane.bundling.requirements.settings import may_mix_indexes, write_project
from fnplane.bundling.requirements.target import MACHINES, UNKNOWN_IMAGE_MINORS, Target
from fnplane.bundling.requirements.uv_lock import check_uv_lock, out_of_date
from fnplane.client import Invalid

_IGNORED_VARIABLES = {
    *("UV_FROZEN", "UV_LOCKED", "UV_MANAGED_PYTHON", "UV_NO_CONFIG", "UV_PROJECT", "UV_PYTHON"),
    *("UV_PYTHON_PREFERENCE", "UV_TORCH_BACKEND", "UV_WORKING_DIR", "VIRTUAL_ENV"),
}
"""The user's variables that describe this machine or another project, and not how to reach packages."""
_HINTS = {
    r"--index-strategy": (
        'If you trust all of these indexes equally, put `index-strategy = "unsafe-best-match"` in a uv.toml in the '
        "folder. Otherwise a package comes only from the first index that has its name."
    ),
    r"no Linux wheels": "If only your own system needs a package, add a marker to it: `; sys_platform != 'linux'`.",
    r"ssh://": "Instances do not have your SSH keys. Write `git+https://user:${TOKEN}@host/...` instead.",
    r"\b40[13] (Unauthorized|Forbidden)": (
        "A private index takes its credential from `secrets` in fnplane.yaml: write `https://user:${TOKEN}@host/...` "
        "in a requirements file, or add UV_INDEX_<NAME>_USERNAME and UV_INDEX_<NAME>_PASSWORD for a named index."
    ),
}


class _UvError(Exception):
    """uv failed, and this is what it printed."""

    def is_unsatisfiable(self, mentioning: str = "") -> bool:
        return "No solution found" in str(self) and mentioning in str(self).partition("\nhint:")[0]


@dataclass(frozen=True)
class Resolver:
    """Resolves one folder, and writes only to the temporary directory `scratch`."""

    inputs: Inputs
    credentials: Credentials
    scratch: Path
    preferred: bytes | None
    """A lock file whose pins are kept where the requirements allow."""

    def resolve(self, targets: list[Target]) -> tuple[Target, bytes]:
        """Return the first of the targets that resolves, and its lock file."""
        requirements = self.inputs.requirements
        copies = write_copies(self.inputs.lines, requirements.directory, self.scratch)
        try:
            with _removing_new_egg_info(self.inputs.projects):
                if requirements.uv_lock:
                    target, output = targets[0], self._export(targets[0])
                else:
                    target, output = self._compile_widest(copies.get(requirements.path, requirements.path), targets)
        except _UvError as error:
            raise Invalid(self._explain(str(error), copies)) from None
        return target, LockWriter(self.inputs, target, self.scratch).write(output)

    @property
    def _output(self) -> Path:
        return self.scratch / "pylock.toml"

    def _compile_widest(self, source: Path, targets: list[Target]) -> tuple[Target, bytes]:
        """Resolve for one Python on one machine, and then for as much more of the target as the packages support.

        A single resolution would fail if a package had no wheels for a part of the target. Or it would go back to the
        package's oldest source distributions, and download all that they need to build.
        """
        target, output = self._compile_narrowest(source, targets)
        if (last_minor := targets[0].last_minor) > targets[0].minor:
            wheels_only = [f"--only-binary={it['name']}" for it in packages_in(output) if "wheels" in it]
            minors = [last_minor, *(it for it in reversed(UNKNOWN_IMAGE_MINORS) if it > target.minor)]
            wider = [replace(target, last_minor=minor) for minor in minors]
            target, output = self._widen(source, wider, wheels_only) or (target, output)
        constraints = self.scratch / "constraints.txt"
        constraints.write_text(_as_constraints(output), encoding="utf-8")
        both = replace(target, machines=MACHINES)
        return self._widen(source, [both], ["--constraints", constraints.as_uri()]) or (target, output)

    def _compile_narrowest(self, source: Path, targets: list[Target]) -> tuple[Target, bytes]:
        """Resolve for the first Python and the first machine that work. Raise the first error if none does."""
        errors: list[_UvError] = []
        for machine in MACHINES:
            for target in targets:
                narrowed = Target(target.lowest, target.minor, (machine,))
                try:
                    return narrowed, self._compile(source, narrowed, [])
                except _UvError as error:
                    errors.append(error)
                    if not error.is_unsatisfiable("Python"):
                        break
            if not errors[-1].is_unsatisfiable("wheel"):
                break
        raise errors[0]

    def _widen(self, source: Path, targets: list[Target], options: list[str]) -> tuple[Target, bytes] | None:
        for target in targets:
            try:
                return target, self._compile(source, target, options)
            except _UvError as error:
                if not error.is_unsatisfiable() and "Failed to build" not in str(error):
                    raise
        return None

    def _compile(self, source: Path, target: Target, options: list[str]) -> bytes:
        inputs = self.inputs
        write_project(self.scratch, inputs.settings, inputs.requirements.project_directory, target)
        # uv prefers the pins that it finds in its output file.
        self._output.unlink(missing_ok=True)
        if self.preferred:
            self._output.write_bytes(self.preferred)
        options = [*options, "--universal", "--python", sys.executable, "--python-version", target.lowest]
        if inputs.option("--pre"):
            options += ["--prerelease", "allow"]
        if inputs.has_dynamic_metadata:
            # uv's cache does not notice a change to a file that a build backend reads.
            options += ["--refresh"]
        if may_mix_indexes(inputs.option("--extra-index-url"), inputs.settings):
            options += ["--index-strategy", "unsafe-best-match"]
        # This variable would keep uv from reading the project, which has the file's settings.
        variables = {"UV_CONFIG_FILE": ""}
        # With pip, the file's index replaces the user's. With uv, it is the other way round.
        for url in [it for it in inputs.option("--index-url") if "://" in it]:
            variables |= {"UV_INDEX_URL": "", "UV_DEFAULT_INDEX": self.credentials.expand(url)}
        return self._run(["pip", "compile", str(source), "--project", str(self.scratch), *options], variables)

    def _export(self, target: Target) -> bytes:
        requirements = self.inputs.requirements
        check_uv_lock(requirements, target)
        command = ["export", "--project", str(requirements.project_directory), "--no-default-groups"]
        command += ["--no-emit-project", "--python", str(requirements.requires_python()) or sys.executable]
        try:
            return self._run([*command, "--locked"], {})
        except _UvError as error:
            if "needs to be updated" in str(error):
                raise out_of_date(requirements) from None
            if not re.search("No interpreter found|Required uv version", str(error)):
                raise
        # uv's own check needs a Python and a uv that the project allows. Without them, `check_uv_lock` has to do.
        return self._run([*command, "--frozen", "--no-config"], {"UV_CONFIG_FILE": ""})

    def _run(self, arguments: list[str], variables: dict[str, str]) -> bytes:
        inherited = {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
        defaults = {"UV_SYSTEM_CERTS": "1", "GIT_TERMINAL_PROMPT": "0", "PYTHONDONTWRITEBYTECODE": "1"}
        # uv's messages are searched for phrases and secrets, which a line break would split.
        environment = defaults | inherited | variables | self.credentials.variables | {"UV_NO_WRAP": "1"}
        output = ["--format", "pylock.toml", "--output-file", str(self._output), "--no-header"]
        finished = subprocess.run(
            [find_uv_bin(), *arguments, *output, "--no-python-downloads", "--quiet", "--color", "never"],
            cwd=self.inputs.requirements.directory,
            env={name: value for name, value in environment.items() if value},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if finished.returncode:
            raise _UvError(finished.stderr.decode(errors="replace").strip())
        return self._output.read_bytes()

    def _explain(self, message: str, copies: dict[Path, Path]) -> str:
        for original, copy in copies.items():
            message = re.sub(rf"[^\s`]*{re.escape(copy.name)}", original.name.replace("\\", r"\\"), message)
        # These parts describe the project in `scratch`, which the user has not seen.
        message = re.sub(r" for split \(.*\)|\nhint: While the active Python.*", "", self.credentials.redact(message))
        message = re.sub(r"`[^`]*sys_platform == 'linux'[^`]*`-compatible", "Linux", message)
        hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, message)]
        return "\n".join([f"Cannot resolve {self.inputs.requirements.path.name} for Linux:", message, *hints])


def _as_constraints(output: bytes) -> str:
    """Return constraints that give every machine the versions that were resolved for one."""
    lines = []
    for package in packages_in(output):
        if "version" in package and package.keys() & {"wheels", "sdist"}:
            marker = re.sub(r"platform_machine == '\w+'", "sys_platform == 'linux'", package.get("marker", ""))
            # A local version, such as `+cpu`, names a build, which may differ between machines.
            lines.append(f"{package['name']}=={package['version'].partition('+')[0]}{marker and f' ; {marker}'}\n")
    return "".join(lines)


@contextmanager
def _removing_new_egg_info(projects: list[Path]) -> Iterator[None]:
    """Remove the directories that setuptools leaves in a project when uv asks it for the project's metadata."""

    def existing() -> set[Path]:
        return {path for it in projects for pattern in ("*.egg-info", "*/*.egg-info") for path in it.glob(pattern)}

    before = existing()
    try:
        yield
    finally:
        for path in existing() - before:
            shutil.rmtree(path, ignore_errors=True)
