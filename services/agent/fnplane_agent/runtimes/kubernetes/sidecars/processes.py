"""Lets a sidecar stop the task in its pod. The pod's containers share one process namespace.

When a pod's grace period ends, Kubernetes kills all of its containers. If the pod had the task's grace period, the
sidecar could have no time left to upload the task's files. The pod therefore gets a much longer one, and the sidecar
itself kills the task when the task's grace period ends.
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
    """Stop the task from sending signals to the sidecar, by changing the sidecar's real user id.

    The two share a process namespace. A task that runs as root could otherwise kill the sidecar by accident, for
    example with `pkill python`. The sidecar's effective user stays root.
    """
    with suppress(PermissionError):
        os.setresuid(_SIDECAR_UID, -1, _SIDECAR_UID)


def terminate() -> None:
    """Send SIGTERM to the main process of each of the task's containers.

    A main process is recognised by its parent pid of 0, which means that its parent is outside the pod's process
    namespace.
    """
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
