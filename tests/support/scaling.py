"""Helpers that put load on a function, and read the autoscaler's decisions from the function's events."""

import re

from tests.support.plane import ok
from tests.support.waiting import DEADLINE, until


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
    """Return the process ids of the instances that received calls from `hold_calls`.

    Each such call keeps running until a certain file exists, and `gate` is that file's name. Calls that wait for a
    different file are ignored.
    """
    return {entry["pid"] for entry in function.journal("began") if entry["tag"] == gate}


def release_calls(function, calls, gate="go", limit=1):
    """Let the blocked `calls` to a test function finish, and assert that all of them succeed.

    The calls are waiting for a file named `gate` to exist, so this creates that file. It also asserts that no instance
    ever ran more than `limit` calls at once.
    """
    function.touch(gate)
    assert [call.result().status_code for call in calls] == [200] * len(calls)
    assert max(entry["at_once"] for entry in function.journal("began")) <= limit


def call_until_scaled_to(function, count):
    """Keep one instance busy with short calls until the autoscaler's first decision is `count` instances."""
    # The pause between polls is short, as it would otherwise leave the instance idle for most of the time.
    until(lambda: ok(function.call("/work?seconds=0.2")) and desired_counts(function)[:1] == [count], every=0.01)
