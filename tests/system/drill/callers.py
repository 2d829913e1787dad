"""Sends a steady stream of calls while faults are injected, and reads the function's own log of those calls."""

import itertools
import json
import math
import shlex
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.support.plane import bearer
from tests.system.drill.history import Call, Run

INSTANCES, CONCURRENCY_LIMIT = 4, 2
_BURST_SECONDS = 0.5
_BURST = (0.8, *[0.08] * 9)
"""The durations, in seconds, of the calls in one burst: a group of calls that the test sends together.

A burst has more calls than the instances can run at once, so some calls queue. Only one call is long, so that the
instances can keep up even when a fault stops half of them.
"""
_MAX_OPEN_CALLS = 80


def definition(name, directory):
    command = [sys.executable, "-S", str(Path(__file__).with_name("function.py"))]
    image = f"process://{directory}"
    return {"name": name, "inferenceUrl": "/", "containerImage": image, "containerArgs": shlex.join(command)}


class Callers:
    """Sends bursts of calls at a fixed rate, and records each call's outcome.

    The constructor only creates an API key. `run(done)` sends the bursts, and blocks until the event `done` is set and
    the calls have ended.

    A burst does not wait for earlier calls to finish, so a fault that stalls calls does not reduce the load until
    `_MAX_OPEN_CALLS` calls are open.
    """

    def __init__(self, site, history, function_id):
        self._site = site
        self._history = history
        self._headers = bearer(site.plane.key("invoke_function")["value"]) | {"function-id": function_id}
        self._numbers = itertools.count()
        self._threads = ThreadPoolExecutor(_MAX_OPEN_CALLS)
        self._room = threading.Semaphore(_MAX_OPEN_CALLS)

    def run(self, done):
        with self._threads:
            while not done.is_set():
                for seconds in _BURST:
                    self.call(seconds)
                due = time.monotonic() + _BURST_SECONDS
                done.wait(_BURST_SECONDS)
                self._history.stall = max(self._history.stall, time.monotonic() - due)

    def call(self, seconds):
        """Start a call that keeps the function busy for `seconds`, and return the call's id.

        For every third call, the function sends its response headers before it does the work. A fault can then also hit
        a response that has already begun.
        """
        id = f"call-{(number := next(self._numbers))}"
        self._room.acquire()
        self._history.sent.append(id)
        self._threads.submit(self._record, id, seconds, number % 3 == 0)
        return id

    def send(self, id, seconds, streamed=False):
        headers = self._headers | {"x-call": id, "x-seconds": str(seconds)}
        return self._site.request("POST", "/", headers=headers | ({"x-stream": "1"} if streamed else {}))

    def have_ended(self, count):
        """Return whether the first `count` calls that were sent have all ended."""
        return {call.id for call in self._history.calls} >= set(self._history.sent[:count])

    def _record(self, id, seconds, streamed):
        reply = self.send(id, seconds, streamed)
        self._history.calls.append(Call(id, reply.began, reply.ended, reply.via, reply.status, reply.text))
        self._room.release()


class JournalReader:
    """Reads the journal files in which the function's processes record each call's start and end."""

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
