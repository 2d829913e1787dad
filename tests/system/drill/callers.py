"""Sends a steady stream of calls while faults are injected, and reads the functions' own logs of those calls."""

import itertools
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tests.system.drill.history import Run
from tests.system.drill.workloads import WORKLOADS

_BURST_SECONDS = 0.5
_MAX_OPEN_CALLS = 120


class Callers:
    """Sends bursts of calls through `clients` at a fixed rate, and records each call's outcome.

    The constructor sends nothing. `run(done)` sends the bursts, and blocks until the event `done` is set and the calls
    have ended.

    A burst does not wait for earlier calls to finish, so a fault that stalls calls does not reduce the load until
    `_MAX_OPEN_CALLS` calls are open.
    """

    def __init__(self, clients, history):
        self._clients = clients
        self._history = history
        self._numbers = itertools.count()
        self._threads = ThreadPoolExecutor(_MAX_OPEN_CALLS)
        self._room = threading.Semaphore(_MAX_OPEN_CALLS)

    def run(self, done):
        with self._threads:
            for bursts in zip(*(itertools.cycle(workload.bursts) for workload in WORKLOADS), strict=True):
                for kind, seconds in itertools.chain(*bursts):
                    self.call(kind, seconds)
                due = time.monotonic() + _BURST_SECONDS
                if done.wait(_BURST_SECONDS):
                    return
                self._history.stall = max(self._history.stall, time.monotonic() - due)

    def call(self, kind, seconds):
        """Start a call that keeps its function busy for `seconds`, and return the call's id."""
        id = f"call-{next(self._numbers)}"
        self._room.acquire()
        self._history.sent.append(id)
        self._threads.submit(self._record, kind, id, seconds)
        return id

    def have_ended(self, count):
        """Return whether the first `count` calls that were sent have all ended."""
        return {call.id for call in self._history.calls} >= set(self._history.sent[:count])

    def _record(self, kind, id, seconds):
        self._history.calls.append(self._clients.send(kind, id, seconds))
        self._room.release()


class JournalReader:
    """Reads the journal files in which the functions' processes record each call's start and end."""

    def __init__(self, directory):
        self._directory = directory
        self._read = {}
        self._runs = []
        self._open = {}

    def runs(self):
        for path in self._directory.glob("*.journal"):
            with path.open("rb") as file:
                file.seek(self._read.setdefault(path, 0))
                for line in file:
                    if line.endswith(b"\n"):
                        self._read[path] += len(line)
                        self._take(path, json.loads(line))
        return self._runs

    def _take(self, path, entry):
        if "began" in entry:
            self._open[path, entry["call"]] = len(self._runs)
            self._runs.append(Run(**entry, ended=math.inf))
        else:
            index = self._open[path, entry["call"]]
            self._runs[index] = replace(self._runs[index], ended=entry["ended"])
