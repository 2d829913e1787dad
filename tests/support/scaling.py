"""Helpers that put load on a function and read the autoscaler's decisions from its events."""

import re

from tests.support.waiting import DEADLINE


def scaling_events(function):
    return [event for event in function.events() if event["reason"].startswith("Scaled")]


def desired_counts(function):
    """Return the desired instance count after each scaling event, oldest first."""
    return [int(re.match(r"From \d+ to (\d+)", event["message"])[1]) for event in scaling_events(function)]


def hold_calls(function, calls, gate="go"):
    """Start calls that keep running until the file named `gate` exists, and return their futures."""
    options = {"headers": {"nvcf-poll-seconds": str(3 * DEADLINE)}, "timeout": 3 * DEADLINE}
    return [function.call_soon(f"/hold?gate={gate}&tag={gate}", **options) for _ in range(calls)]


def holding_pids(function, gate="go"):
    """Return the process ids of the instances that received one of the calls that `hold_calls` started.

    Those calls wait until a file named `gate` exists. Only the calls that wait for this `gate` count.
    """
    return {entry["pid"] for entry in function.journal("began") if entry["tag"] == gate}


def release_calls(function, calls, gate="go", limit=1):
    """Create the file `gate`, for which the `calls` are waiting, and assert that all of them succeed.

    Also assert that no instance ever ran more than `limit` calls at once.
    """
    function.touch(gate)
    assert [call.result().status_code for call in calls] == [200] * len(calls)
    assert max(entry["at_once"] for entry in function.journal("began")) <= limit
