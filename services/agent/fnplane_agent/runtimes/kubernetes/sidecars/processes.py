"""Lets a sidecar stop the task in its pod.

A sidecar does so only for a task that uploads its result files. The containers of such a pod share one process
namespace.

A task that is told to stop has a grace period in which to exit. After that, the sidecar still needs time to upload the
task's files. Kubernetes cannot enforce the task's grace period, because it would kill the sidecar along with the task.
The pod therefore gets a much longer grace period, and the sidecar itself kills the task when the task's time is up.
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
    """Prevent the task from sending signals to the sidecar, by changing the sidecar's real user id.

    The task and the sidecar share a process namespace. If both ran as root, the task could kill the sidecar by
    accident, for example with `pkill python`. The sidecar's effective user stays root, so the sidecar keeps its own
    permissions.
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
    """Return the task's live processes.

    These are all processes in the pod, except the sidecar's own and process 1, which is Kubernetes' `pause` process.
    """
    excluded = {1, os.getpid(), os.getppid()}
    listed = psutil.process_iter(["ppid", "status"])
    return [
        process for process in listed if process.pid not in excluded and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def _signal(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
