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
from fnplane.bundling.requirements.lock import LockWriter
from fnplane.bundling.requirements.requirements_txt import write_copies
from fnplane.bundling.requirements.settings import may_mix_indexes, write_project
from fnplane.bundling.requirements.target import MACHINES, Target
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
    r"ssh://": "Instances do not have your SSH keys. Write `git+https://user:${TOKEN}@host/...` instead.",
    r"\b40[13] (Unauthorized|Forbidden)": (
        "A private index takes its credential from `secrets` in fnplane.yaml: write `https://user:${TOKEN}@host/...` "
        "in a requirements file, or add UV_INDEX_<NAME>_USERNAME and UV_INDEX_<NAME>_PASSWORD for a named index."
    ),
}


class _UvError(Exception):
    """uv failed, and this is what it printed."""

    def is_unsatisfiable(self, mentioning: str) -> bool:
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
                    target, output = self._compile_first(copies.get(requirements.path, requirements.path), targets)
        except _UvError as error:
            raise Invalid(self._explain(str(error), copies)) from None
        return target, LockWriter(self.inputs, target, self.scratch).write(output)

    @property
    def _output(self) -> Path:
        return self.scratch / "pylock.toml"

    def _compile_first(self, source: Path, targets: list[Target]) -> tuple[Target, bytes]:
        errors: list[_UvError] = []
        for target in targets:
            try:
                return self._compile_for_any_machine(source, target)
            except _UvError as error:
                if not error.is_unsatisfiable("Python"):
                    raise
                errors.append(error)
        raise errors[0]

    def _compile_for_any_machine(self, source: Path, target: Target) -> tuple[Target, bytes]:
        """Resolve for both machines, or else for one, since some packages are built for only one."""
        errors: list[_UvError] = []
        for machines in (MACHINES, *((machine,) for machine in MACHINES)):
            narrowed = replace(target, machines=machines)
            try:
                return narrowed, self._compile(source, narrowed)
            except _UvError as error:
                # Where a machine has no wheels, uv goes back to old source distributions, which may not build.
                if not (errors or error.is_unsatisfiable("wheel") or "Failed to build" in str(error)):
                    raise
                errors.append(error)
        raise errors[1]

    def _compile(self, source: Path, target: Target) -> bytes:
        inputs = self.inputs
        write_project(self.scratch, inputs.settings, inputs.requirements.project_directory, target)
        if self.preferred:
            self._output.write_bytes(self.preferred)
        options = ["--universal", "--python", sys.executable, "--python-version", target.lowest]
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
            if "No interpreter found" not in str(error):
                raise
        # uv's own check needs a Python that the project allows. Without one, `check_uv_lock` has to do.
        return self._run([*command, "--frozen"], {})

    def _run(self, arguments: list[str], variables: dict[str, str]) -> bytes:
        inherited = {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
        defaults = {"UV_SYSTEM_CERTS": "1", "GIT_TERMINAL_PROMPT": "0", "PYTHONDONTWRITEBYTECODE": "1"}
        environment = defaults | inherited | variables | self.credentials.variables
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
        message = re.sub(r" for split \(.*\)", "", self.credentials.redact(message))
        hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, message)]
        return "\n".join([f"Cannot resolve {self.inputs.requirements.path.name} for Linux:", message, *hints])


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
