"""Checks of assets, telemetry and logs that must pass for any container, in an engine or in a pod."""

import shlex
from itertools import pairwise

from tests.e2e.logs import following, read, texts
from tests.e2e.plane import ok
from tests.e2e.tasks import Task, python
from tests.waiting import until

FLOOD = 60_000


def check_a_functions_log(rig, gpu):
    """Check that following a function's log gives the same entries as reading it, across a crash."""
    function = rig.function()
    with following(rig.plane, function) as follower:
        function.deploy(**gpu)
        ok(function.call("/say", params={"words": f"twice\ntwice\n{'x' * 40_000}"}))
        function.call("/crash")
        until(lambda: texts(follower.entries).count("loading the model") == 2, within=120)
    *of_first, of_second = entries = read(rig.plane, function)
    assert entries == follower.entries
    assert "".join(texts(of_first)) == f"loading the modeltwicetwice{'x' * 40_000}out of cheese"
    assert of_second["instanceId"] not in {entry["instanceId"] for entry in of_first}


def start_a_flood(rig, image, gpu):
    """Start a task that prints `FLOOD_LINES` numbered lines as fast as it can."""
    arguments = shlex.join(python(f"for number in range({FLOOD}): print(number)"))
    return Task(rig.plane, {"containerImage": image, "containerArgs": arguments, "gpuSpecification": gpu})


def check_the_flood(rig, task, *, keeps_the_end=True):
    """Check that the log of a `start_log_flood` task is in order, with every gap marked as dropped.

    Pass `keeps_the_end=False` for containerd, which drops what is still in a container's pipes when it exits, even in
    the middle of a line.
    """
    task.until("COMPLETED")
    if keeps_the_end:
        until(lambda: texts(read(rig.plane, task, tail=1)) == [str(FLOOD - 1)])
    entries = read(rig.plane, task, tail=10_000)[: None if keeps_the_end else -1]
    assert int(entries[-1]["line"]) > FLOOD / 2
    for before, after in pairwise(entries):
        assert "dropped" in before | after or int(after["line"]) == int(before["line"]) + 1
