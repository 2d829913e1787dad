"""Watching processes that are not our children."""

import psutil


def is_running(pid: int) -> bool:
    """A process shows as a zombie once its first thread has gone, but holds its ports and GPUs until the last has."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
