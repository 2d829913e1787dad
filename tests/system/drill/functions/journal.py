"""Logs the start and end of each call, in the processes of the functions that the drill calls.

Each process writes to a file of its own in its working directory. The functions' scripts import this module.
"""

import json
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

_PLACE = {
    "function": os.environ["NVCF_FUNCTION_NAME"],
    "cluster": os.environ["NVCF_BACKEND"],
    "instance": Path(os.environ["SECRETS_PATH"]).parent.name,
}
_path = Path(f"{os.getpid()}.journal")
_running = {}
_lock = threading.Lock()


@contextmanager
def running(call, door, is_cancelled):
    """Log that a call runs during the block. `is_cancelled()` must return whether its caller has gone."""
    with _lock:
        # A cancelled call has freed its slot, even if its thread has not noticed yet.
        for cancelled in [other for other in _running if other()]:
            _end(cancelled)
        _running[is_cancelled] = call
        _write(call=call, began=time.monotonic(), door=door, **_PLACE)
    try:
        yield
    finally:
        with _lock:
            _end(is_cancelled)


def halves(answer):
    """Split an answer in two. A streamed response sends one half before the work, so a fault can truncate it."""
    return answer[: len(answer) // 2], answer[len(answer) // 2 :]


def _end(key):
    if call := _running.pop(key, None):
        _write(call=call, ended=time.monotonic())


def _write(**entry):
    with _path.open("a") as file:
        file.write(json.dumps(entry) + "\n")
