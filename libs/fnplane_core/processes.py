"""Checks on processes that are not children of this one."""

import psutil


def is_running(pid: int) -> bool:
    """Return whether any thread of a process is still alive.

    A process shows as a zombie once its main thread exits, but holds its ports and GPUs until its last one does.
    """
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
