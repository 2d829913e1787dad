"""Logs, as their users read them."""

import json
import threading
from contextlib import contextmanager, suppress

import httpx

from tests.waiting import DEADLINE


def path_of(subject):
    """A task's or a function's."""
    return f"/v2/nvcf/logs/{subject.ids}" if hasattr(subject, "ids") else f"{subject.path}/logs"


def read(plane, subject, **params):
    response = plane.http.get(path_of(subject), params=params)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.content.splitlines() if line]


def texts(entries):
    return [entry["line"] for entry in entries]


class Follower(threading.Thread):
    """It reads until the answer ends, or until the first keep-alive after `is_wanted` is cleared."""

    def __init__(self, response):
        super().__init__(daemon=True)
        self.entries, self.is_wanted, self.ended_whole, self._response = [], True, False, response

    def run(self):
        with suppress(httpx.TransportError):
            for line in self._response.iter_lines():
                if not self.is_wanted:
                    return
                self.entries += [json.loads(line)] if line else []
            self.ended_whole = True

    def until_it_ends(self):
        self.join(DEADLINE)
        assert not self.is_alive()


@contextmanager
def following(plane, subject, headers=None, **params):
    with plane.http.stream("GET", path_of(subject), params={"follow": True, **params}, headers=headers) as response:
        assert response.status_code == 200, response.read()
        (follower := Follower(response)).start()
        try:
            yield follower
        finally:
            follower.is_wanted = False
            follower.until_it_ends()
