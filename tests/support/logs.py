"""Helpers that read and follow the logs of functions and tasks through the API."""

import json
import re
import threading
from contextlib import contextmanager, suppress

import httpx2 as httpx

from tests.support.waiting import DEADLINE, until

PROGRESS_BAR_PROGRAM = """
print("plain")
for percent in range(51):
    sys.stderr.write(f"\\r{percent}% done")
    time.sleep(0.01)
while not os.path.exists("go"):
    time.sleep(0.02)
sys.stderr.write("\\r99% done\\r100% done\\n")
"""


def logs_path(subject):
    """Return the API path of the logs of a function or a task."""
    return f"/v2/nvcf/logs/{subject.ids}" if hasattr(subject, "ids") else f"{subject.path}/logs"


def read_logs(plane, subject, **params):
    response = plane.http.get(logs_path(subject), params=params)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.content.splitlines() if line]


def log_lines(entries):
    return [entry["line"] for entry in entries]


def check_prints_and_progress_bar(plane, task, release):
    """Check that a task's log keeps an ordinary printed line, and reduces a progress bar to a few lines.

    The task must run `PROGRESS_BAR_PROGRAM`. That program pauses until a file named `go` exists, and the callback
    `release(task)` must create that file.
    """
    until(lambda: log_lines(read_logs(plane, task))[-1:] == ["50% done"])
    release(task)
    task.until("COMPLETED")
    first, *states, last = log_lines(read_logs(plane, task))
    assert (first, last) == ("plain", "100% done")
    assert len(states) < 10
    assert all(re.fullmatch(r"\d+% done", state) for state in states), states


class LogFollower(threading.Thread):
    """A thread that collects the entries of a streaming log response.

    The constructor does not start the thread, but `follow_logs` yields one that is running. It stops when the response
    ends. A test can stop it earlier by setting `is_wanted` to False, which takes effect when the next line or
    keep-alive arrives.
    """

    def __init__(self, response):
        super().__init__(daemon=True)
        self.entries, self.is_wanted, self.ended_cleanly, self._response = [], True, False, response

    def run(self):
        with suppress(httpx.TransportError):
            for line in self._response.iter_lines():
                if not self.is_wanted:
                    return
                self.entries += [json.loads(line)] if line else []
            self.ended_cleanly = True

    def until_stream_ends(self):
        self.join(DEADLINE)
        assert not self.is_alive()


@contextmanager
def follow_logs(plane, subject, headers=None, **params):
    with plane.http.stream("GET", logs_path(subject), params={"follow": True, **params}, headers=headers) as response:
        assert response.status_code == 200, response.read()
        (follower := LogFollower(response)).start()
        try:
            yield follower
        finally:
            follower.is_wanted = False
            follower.until_stream_ends()
