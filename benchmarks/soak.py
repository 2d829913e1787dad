"""Starts and stops instances for ten minutes, and checks that `fnplane up` leaks no resources.

Run `python -m benchmarks.soak`. Every instance is a real process. The run is divided into rounds. Resource use is
measured between rounds, when no instance is running, so that the measurements are comparable.

The same two functions are used throughout. One stays deployed, and the other is deployed and undeployed once in each
round. It is not redeployed more often, because the control plane keeps each ended deployment for a day. Hundreds of
ended deployments would slow the choice of a cluster for the function's instances. See docs/explanation/performance.md.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import backends
from tests.support.commands import Up
from tests.support.plane import Function, Plane, ok
from tests.support.waiting import until

MIB = 1024**2
ROUNDS = 10
WARM_UP_ROUNDS = 2
HEAP_WARM_UP_ROUNDS = ROUNDS // 2  # The heap grows until `api` has filled its window of recent stats.
MAX_GROWTH = 0.02
# A single-process nginx sometimes misses a SIGTERM until its next connection, so a short drain timeout is needed to
# kill it.
SCALE_TO_ZERO = {"minInstances": 0, "scaleToZeroAfter": "PT1S", "drainTimeout": "PT3S"}


class ResourceUsage(NamedTuple):
    """The memory, asyncio tasks, file descriptors, threads and child processes of `fnplane up` at one moment."""

    mib: float
    """Resident memory in MiB, not counting memory-mapped files.

    The kernel can drop file pages at any time, and such a drop could hide a leak.
    """
    tasks: int
    descriptors: int
    threads: int
    children: int


def measure_usage(up: Up) -> ResourceUsage:
    """Sample the server's resource use for a few seconds, and return the lowest value for each resource.

    Taking the lowest value excludes the asyncio tasks and open files that background loops hold only briefly. The
    benchmark's own connections to the server are not counted.
    """
    process, samples = psutil.Process(up.process.pid), []
    for _ in range(6):
        tasks = len(re.findall("^Task ", ok(up.plane.http.get("/debug/stacks")).decode(), re.MULTILINE))
        memory, children = process.memory_info(), len(process.children(recursive=True))
        own_connections = sum(
            connection.status == psutil.CONN_ESTABLISHED for connection in psutil.Process().net_connections()
        )
        mib = (memory.rss - memory.shared) / MIB
        samples.append((mib, tasks, process.num_fds() - own_connections, process.num_threads(), children))
        time.sleep(0.5)
    return ResourceUsage(*map(min, zip(*samples, strict=True)))


def register(control_plane: Plane, name: str) -> Function:
    directory = Path(tempfile.mkdtemp(dir=control_plane.directory)) / name
    return control_plane.register(
        backends.function_definition(directory, backends.static_kib_command(directory)), directory=directory
    )


def cycle_from_zero(function: Function) -> int:
    """Call a function that has no running instance, and wait until it has scaled back to zero instances.

    Always return 1, the number of instances started, for `repeat_until` to add up.
    """
    ok(function.call("/"))
    until(lambda: not function.instances(), every=0.2)
    return 1


def cycle_with_kill(function: Function) -> int:
    """Start an instance, kill it, call the instance that replaces it, and scale the function to zero.

    Always return 2, the number of instances started, for `repeat_until` to add up.
    """
    function.patch(minInstances=1)
    (first,) = until(lambda: function.instances("RUNNING"))
    for process in map(psutil.Process, function.pids()):
        if process.name() == "nginx":
            process.kill()
    until(
        lambda: {instance["instanceId"] for instance in function.instances("RUNNING")} - {first["instanceId"]},
        every=0.2,
    )
    ok(function.pexec())
    function.patch(minInstances=0)
    until(lambda: not (function.pids() or function.instances()), every=0.2)
    return 2


def repeat_until(work: Callable[[], int], end: float) -> int:
    """Call `work` repeatedly until the monotonic time `end`, and return the sum of its results.

    Each call of `work` returns the number of instances that it started.
    """
    instances = 0
    while time.monotonic() < end:
        instances += work()
    return instances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="how long to run")
    seconds = parser.parse_args().minutes * 60 / ROUNDS
    with tempfile.TemporaryDirectory() as directory, Up(Path(directory), debug_routes=True) as up:
        control_plane, started, instances, usages = up.plane, time.monotonic(), 0, []
        idle_function = register(control_plane, "sleeper").deploy(**SCALE_TO_ZERO)
        killed_function = register(control_plane, "victim")
        cycles = [lambda: cycle_from_zero(idle_function), lambda: cycle_with_kill(killed_function)]
        print("| Minutes | Instances so far | Heap | Tasks | Descriptors | Threads | Children |\n" + "|---" * 7 + "|")
        for round_number in range(1, ROUNDS + 1):
            killed_function.deploy(**SCALE_TO_ZERO)
            instances += sum(
                control_plane.threads.map(repeat_until, cycles, [started + round_number * seconds] * len(cycles))
            )
            killed_function.undeploy()
            usages.append(measure_usage(up))
            (mib, *counts), minutes = usages[-1], (time.monotonic() - started) / 60
            print(f"| {minutes:.1f} | {instances} | {mib:.1f} MiB | {' | '.join(map(str, counts))} |", flush=True)
        up.stop()
    warm = usages[WARM_UP_ROUNDS - 1]._replace(mib=usages[HEAP_WARM_UP_ROUNDS - 1].mib)
    last = ResourceUsage(*map(min, *usages[-2:]))
    allowed = warm._replace(mib=warm.mib * (1 + MAX_GROWTH))
    if grown := [name for name, now, limit in zip(ResourceUsage._fields, last, allowed, strict=True) if now > limit]:
        sys.exit(f"These have grown since the warm-up: {', '.join(grown)}.")
    print(f"\nSince warming up, no count has grown, and memory by {last.mib / warm.mib - 1:.1%}.")


if __name__ == "__main__":
    main()
