"""Where this machine's engine listens. Finding out imports no client."""

import os
from pathlib import Path

_SCHEME = "unix://"


def engine_socket() -> Path | None:
    """As DOCKER_HOST says, or else the first usual one that is usable. A remote engine could not mount our files."""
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
