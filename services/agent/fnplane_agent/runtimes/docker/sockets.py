"""Finds the socket of the host's container engine, without importing the Docker client, which is slow."""

import os
from pathlib import Path

_SCHEME = "unix://"


def engine_socket() -> Path | None:
    """Return the socket that DOCKER_HOST names, or else the first usable one of the standard sockets.

    Return None if there is none, or if DOCKER_HOST names a remote engine, which could not mount this host's files.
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
