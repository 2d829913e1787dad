"""Tells whether a process is still running, even if it is not a child of this process."""

import psutil


def is_running(pid: int) -> bool:
    """Return whether any thread of a process is still alive.

    A process shows as a zombie as soon as its main thread exits. But it keeps its ports and GPUs until its last thread
    has exited, so a zombie with other threads counts as running.
    """
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
