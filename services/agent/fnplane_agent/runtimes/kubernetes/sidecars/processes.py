"""Stops a task from its sidecar, in a pod whose containers share one process namespace.

Kubernetes kills all of a pod's containers when its grace period ends, which would leave the sidecar no time to upload
the task's files. So such a pod has a longer grace period, and its sidecar enforces the task's own.
"""

import asyncio
import os
import signal
from contextlib import suppress
from datetime import timedelta

import psutil

_POLL_SECONDS = 0.1
_SIDECAR_UID = 65533


def protect_from_signals() -> None:
    """Change the sidecar's real user id, so that a root task cannot signal it, as `pkill python` would.

    The effective user stays root.
    """
    with suppress(PermissionError):
        os.setresuid(_SIDECAR_UID, -1, _SIDECAR_UID)


def terminate() -> None:
    """Send SIGTERM to each container's main process, which is recognised by its parent being outside the namespace."""
    _signal([process for process in _task_processes() if process.info["ppid"] == 0], signal.SIGTERM)


async def wait_or_kill(grace: timedelta) -> None:
    """Wait until the task's processes have exited, and kill those that are left after `grace`."""
    deadline = asyncio.get_running_loop().time() + grace.total_seconds()
    while remaining := await asyncio.to_thread(_task_processes):
        if asyncio.get_running_loop().time() >= deadline:
            _signal(remaining, signal.SIGKILL)
        await asyncio.sleep(_POLL_SECONDS)


def _task_processes() -> list[psutil.Process]:
    """Return the pod's live processes, except the sidecar's own and process 1, which holds the pod's namespaces."""
    excluded = {1, os.getpid(), os.getppid()}
    listed = psutil.process_iter(["ppid", "status"])
    return [
        process for process in listed if process.pid not in excluded and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def _signal(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
