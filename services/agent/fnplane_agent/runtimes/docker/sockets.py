"""Finds the API socket of Docker or Podman on this host.

This module does not import the Docker client library, because that import is slow.
"""

import os
from pathlib import Path

_SCHEME = "unix://"


def engine_socket() -> Path | None:
    """Return the path of the API socket of Docker or Podman, or None if there is none.

    If DOCKER_HOST is set, use the socket that it names. Otherwise use the first accessible socket among the standard
    locations. Return None if DOCKER_HOST names a remote engine, because a remote engine could not mount this host's
    files.
    """
    if docker_host := os.getenv("DOCKER_HOST"):
        return Path(docker_host.removeprefix(_SCHEME)) if docker_host.startswith(_SCHEME) else None
    runtime_dir = Path(os.getenv("XDG_RUNTIME_DIR") or "/run")
    candidates = [
        Path("/var/run/docker.sock"),
        Path("~/.docker/run/docker.sock").expanduser(),
        runtime_dir / "docker.sock",
        Path("/run/podman/podman.sock"),
        runtime_dir / "podman/podman.sock",
    ]
    return next(filter(is_usable, candidates), None)


def is_usable(socket: Path) -> bool:
    return os.access(socket, os.W_OK)
