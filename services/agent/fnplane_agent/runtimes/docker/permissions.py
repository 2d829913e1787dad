"""Lets an agent that is not root read and remove the files that a container has left."""

import asyncio
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from fnplane_agent.runtimes.docker.engine import ContainerEngine, EngineError

log = logging.getLogger(__name__)

HELPER_SUFFIX = "-chmod"
_HELPER_TIMEOUT_SECONDS = 120


async def make_accessible(
    engine: ContainerEngine, container: str, image_id: str, labels: Mapping[str, str], directory: Path
) -> None:
    """Let the agent read and delete the files in a directory to which a container, now exited, could write.

    If the agent lacks permission, this runs `chmod` as root in a helper container that is made from the same image. The
    tenant controls that image, and so the `chmod` program. The helper therefore gets no network, and mounts only this
    directory.

    Raises `Unavailable` if the container engine does not respond.
    """
    if not directory.exists() or await asyncio.to_thread(_is_accessible, directory):
        return
    host_config = {
        "Binds": [f"{directory}:/var/task:Z"],
        "NetworkMode": "none",
        "CapDrop": ["ALL"],
        "CapAdd": ["DAC_OVERRIDE", "FOWNER"],
        "SecurityOpt": ["no-new-privileges"],
        "Memory": 256 << 20,
        "PidsLimit": 16,
        "LogConfig": {"Type": "none"},
    }
    helper = {
        "Image": image_id,
        "Entrypoint": ["chmod"],
        "Cmd": ["-R", "a+rwX", "/var/task"],
        "User": "0",
        "Env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "Labels": labels,
        "HostConfig": host_config,
    }
    try:
        await engine.run_to_completion(container + HELPER_SUFFIX, helper, _HELPER_TIMEOUT_SECONDS)
    except EngineError as error:
        log.warning("Some files in %s may stay unreadable: %s", directory, error)


def _is_accessible(root: Path) -> bool:
    """Return whether the agent can read every file under `root`, and write to every directory."""
    pending = [str(root)]
    try:
        while pending:
            if not os.access(directory := pending.pop(), os.R_OK | os.W_OK | os.X_OK):
                return False
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif entry.is_file(follow_symlinks=False) and not os.access(entry, os.R_OK):
                        return False
    except OSError:
        return False
    return True
