"""Pins an image's tag to a digest, and builds and pushes an image with the user's own Docker or Podman."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from fnplane import client
from fnplane.deploy.progress import ProgressReporter
from fnplane_contracts.api.images import ResolvedImage
from fnplane_contracts.images import is_resolvable, qualified_name
from fnplane_contracts.workloads import registry_of

_BUILD_FILES = ("Dockerfile", "Containerfile")
_PROBE_SECONDS = 60
_KEPT_LINES = 20
_PUSHED_DIGEST = re.compile(r"\bdigest: (sha256:[0-9a-f]{64})")
_DENIED = re.compile(r"denied|unauthorized|forbidden|authentication required|no basic auth", re.IGNORECASE)


def pin_or_keep(api: client.Client, image: str, previous: str | None, progress: ProgressReporter) -> str:
    """Return `name:tag@digest` for an image's tag. If the control plane gets no digest, print why and return the tag.

    During a registry's outage, keep the digest in `previous`, so that the outage does not look like a change. A
    `process://` image, a `localhost/` image and a name with a digest are returned as they are. Raise `Invalid` if the
    image does not exist.
    """
    if not is_resolvable(image):
        return image
    try:
        resolved = ResolvedImage.model_validate(api.request("POST", "/v2/nvcf/images/resolve", json={"image": image}))
    except client.Forbidden as error:  # An API key may cover only tasks.
        resolved = ResolvedImage(image=image, reason=str(error))
    if resolved.is_outage and previous and previous.startswith(f"{image}@"):
        progress.print_line(f"Keeping the last digest of {image}. {resolved.reason}")
        return previous
    if resolved.reason:
        # A control plane without internet access says this at every deploy, so the details are left out.
        reason = "The control plane cannot reach its registry." if resolved.is_outage else resolved.reason
        progress.print_line(f"Using {image} by its tag. {reason}")
    return resolved.image


def build_and_push(context: Path, image: str, *, dry_run: bool) -> str:
    """Build the folder `context` as `image`, push it, and return `name:tag@digest`.

    The engine's output goes to standard error. A dry run only checks that a build could start, and returns `image`,
    because the digest is not known before a push.
    """
    if not is_resolvable(image):
        raise client.Invalid(f"`build` pushes the image, so `image` must be a tag in a registry, and {image} is not.")
    build_file = next((context / name for name in _BUILD_FILES if (context / name).is_file()), None)
    if build_file is None:
        raise client.Invalid(f"`build` needs a Dockerfile, and {context} has none.")
    engine = _find_engine()
    if dry_run:
        return image
    name = qualified_name(image)  # Podman would put a short name under localhost/.
    engine.build(build_file.resolve(), name)
    return f"{image}@{engine.push(name)}"


@dataclass(frozen=True)
class _Engine:
    """The command-line program of Docker or Podman."""

    program: str
    is_podman: bool

    @property
    def name(self) -> str:
        return "podman" if self.is_podman else "docker"

    def build(self, build_file: Path, image: str) -> None:
        options = ["--file", str(build_file), "--tag", image]
        # GPU hosts are mostly x86, and an Apple laptop would otherwise build for ARM.
        if platform := os.getenv("DOCKER_DEFAULT_PLATFORM") or ("" if sys.platform == "linux" else "linux/amd64"):
            options += ["--platform", platform]
        # A buildx builder may keep its result to itself, and the push would then send an older image of that name.
        if not self.is_podman and os.getenv("DOCKER_BUILDKIT") != "0" and _probe(self.program, "buildx", "version"):
            options.append("--load")
        succeeded, output = self._run("build", *options, str(build_file.parent))
        if not succeeded:
            raise client.Error(f"`{self.name} build` failed: {_last_line(output)}")

    def push(self, image: str) -> str:
        """Push an image, and return the digest that it has in the registry."""
        with tempfile.TemporaryDirectory() as directory:
            digest_file = Path(directory, "digest")
            options = ["--digestfile", str(digest_file)] if self.is_podman else []
            succeeded, output = self._run("push", *options, image)
            if not succeeded:
                login = f" Log in with `{self.name} login {registry_of(image)}`, as a user who may push to it."
                raise client.Error(
                    f"{image} cannot be pushed: {_last_line(output)}{login if _DENIED.search(output) else ''}"
                )
            digests = digest_file.read_text().split() if self.is_podman else _PUSHED_DIGEST.findall(output)
        if not digests:
            raise client.Error(f"`{self.name} push` did not say which digest it pushed as {image}.")
        return digests[-1]

    def _run(self, *arguments: str) -> tuple[bool, str]:
        """Run a command and copy its output to standard error. Return whether it succeeded, and its last lines."""
        # buildx's default attestations hold the time of the build, which would give each build a new digest.
        environment = os.environ | {"BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        last_lines = deque[str](maxlen=_KEPT_LINES)
        with subprocess.Popen(
            [self.program, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            assert process.stdout
            for line in process.stdout:
                sys.stderr.write(line)
                last_lines.append(line)
        return process.returncode == 0, "".join(last_lines)


def _find_engine() -> _Engine:
    """Return Docker if it is installed and running, and otherwise Podman."""
    installed = {name: program for name in ("docker", "podman") if (program := shutil.which(name))}
    if not installed:
        raise client.Invalid("`build` needs Docker or Podman, and neither is on the PATH.")
    for program in installed.values():
        if _probe(program, "version"):
            # Podman can be installed under the name `docker`, and only its help text then always says so.
            return _Engine(program, is_podman="--digestfile" in _probe(program, "push", "--help"))
    name = next(iter(installed))
    raise client.Error(f"`build` needs a running container engine, and `{name} version` fails. Start it.")


def _probe(*command: str) -> str:
    """Return a short command's output, or "" if it fails."""
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.decode(errors="replace")


def _last_line(output: str) -> str:
    return f"{output.strip().rpartition(chr(10))[2].rstrip('.')}."
