"""Reads a function's summary, and waits for one."""

from tests.support.plane import ok
from tests.support.waiting import DEADLINE, until

SUMMARIES = "/v2/nvcf/summaries/functions"


def summary(function, headers=None):
    return ok(function.plane.http.get(f"{SUMMARIES}/{function.id}", headers=headers))["summary"]


def until_summary(function, state, call, text=""):
    """Wait until the function's summary has this state and call outcome, and `text` in its message. Return it."""
    seen = []

    def matches():
        seen[:] = [found := summary(function)]
        return (found["state"], found["call"]) == (state, call) and text in found["message"]

    try:
        until(matches, within=2 * DEADLINE)
    finally:
        print(*seen)  # pytest shows it on a failure.
    return seen[0]
