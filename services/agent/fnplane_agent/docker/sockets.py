"""Finds the socket of the host's container engine, without importing the Docker client, which is slow."""

import os
from pathlib import Path

_SCHEME = "unix://"


def engine_socket() -> Path | None:
    """Return the socket that DOCKER_HOST names, or else the first usable one of the standard sockets.

    Return None if there is none, or if DOCKER_HOST names a remote engine, which could not mount this host's files.
    """
    if given := os.getenv("DOCKER_HOST"):
        return Path(given.removeprefix(_SCHEME)) if given.startswith(_SCHEME) else None
    own = Path(os.getenv("XDG_RUNTIME_DIR") or "/run")
    usual = [
        Path("/var/run/docker.sock"),
        Path("~/.docker/run/docker.sock").expanduser(),
        own / "docker.sock",
        Path("/run/podman/podman.sock"),
        own / "podman/podman.sock",
    ]
    return next(filter(is_usable, usual), None)


def is_usable(socket: Path) -> bool:
    return os.access(socket, os.W_OK)
