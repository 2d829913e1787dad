"""Benchmarks calls to functions that have no instance: one at a time, and hundreds at once.

Run `python -m benchmarks.cold [PART...]`. It needs nginx and go.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from benchmarks import backends
from benchmarks.calls import print_table
from benchmarks.harness import BenchmarkedControlPlane, Harness, Target
from tests.support.idle_functions import call_at_once, deploy_at_zero
from tests.support.plane import ok
from tests.support.servers.programs import require_program
from tests.support.teams import Team
from tests.support.waiting import until

ROUNDS = int(os.getenv("ROUNDS", "9"))
FEW, MANY = 30, int(os.getenv("FUNCTIONS", "300"))
_ROUNDS_OF_FEW = 3
_PAUSE_SECONDS = 0.01


def connect(target: Target) -> closing[HTTPConnection]:
    return closing(HTTPConnection(urlsplit(target.url).netloc, timeout=120))


def timed_call(connection: HTTPConnection, target: Target) -> float:
    """Make one request, and return the seconds that it took."""
    started = time.monotonic()
    connection.request("GET", "/", headers=target.headers)
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body
    return time.monotonic() - started


def one(harness: Harness, control_plane: BenchmarkedControlPlane) -> dict[str, str]:
    """Measure the time that fnplane adds to a cold start.

    That is the duration of a call to a function with no running instance, minus the time that the function needs to
    start and respond without fnplane.
    """
    command = backends.static_kib_command(workdir := control_plane.directory / "cold")
    function = control_plane.deploy(workdir, command, minInstances=0, scaleToZeroAfter="PT1S")
    boots, calls = [], []
    for _ in range(ROUNDS):
        started = time.monotonic()
        process, port = harness.serve(workdir, command)
        with connect(target := Target(f"http://127.0.0.1:{port}/")) as connection:
            timed_call(connection, target)
        boots.append(time.monotonic() - started)
        process.terminate()
        with connect(target := control_plane.target_for(function)) as connection:
            calls.append(timed_call(connection, target))
        until(lambda: not function.instances())
        time.sleep(0.5)  # The control plane finishes its records of the stopped instance.
    overhead = median(call - boot for call, boot in zip(calls, boots, strict=True))
    figures = {"Call": median(calls), "Function start-up": median(boots), "Overhead": overhead}
    return {"Cold start": control_plane.name} | {name: f"{it * 1000:.0f} ms" for name, it in figures.items()}


@contextmanager
def calling(target: Target) -> Iterator[list[float]]:
    """Call a warm function again and again during the block, and yield the list that gets each call's seconds."""
    seconds: list[float] = []
    is_over = threading.Event()

    def call() -> None:
        with connect(target) as connection:
            while not is_over.wait(_PAUSE_SECONDS):
                seconds.append(timed_call(connection, target))

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(call)
        try:
            yield seconds
        finally:
            is_over.set()
        calls.result()


def wake(control_plane: BenchmarkedControlPlane, count: int, warm: Target) -> tuple[float, float]:
    """Call `count` new functions at once. Return the seconds until all have answered, and the slowest warm call's."""
    plane, directory = control_plane.plane, Path(tempfile.mkdtemp(dir=control_plane.directory))
    workdirs = [directory / str(number) for number in range(count)]
    functions = [plane.register(backends.function_definition(it, backends.static_kib_command(it))) for it in workdirs]
    deploy_at_zero(functions, clusters=[control_plane.cluster])
    with calling(warm) as warm_seconds:
        started = time.monotonic()
        statuses = call_at_once(functions)
        seconds = time.monotonic() - started
    assert set(statuses) == {200}, f"{statuses.count(200)} of {count} functions answered"
    for function in functions:
        function.undeploy()
    until(lambda: not any((workdir / "nginx.pid").exists() for workdir in workdirs))
    time.sleep(1 + count / 100)  # The control plane finishes its records of the stopped instances.
    return seconds, max(warm_seconds)


def warm_function_of_another_account(control_plane: BenchmarkedControlPlane) -> Target:
    plane, team = control_plane.plane, Team(control_plane.plane)
    command = backends.static_kib_command(workdir := control_plane.directory / "warm")
    function = control_plane.deploy(workdir, command)
    parties = {"authorizedParties": [{"ncaId": team.id}]}
    ok(plane.http.post(f"/v2/nvcf/authorizations/{function.ids}", json=parties))
    target = Target(plane.url, team.headers | {"function-id": function.id})
    with connect(target) as connection:
        timed_call(connection, target)
    return target


def many(harness: Harness, control_plane: BenchmarkedControlPlane) -> dict[str, str]:
    """Measure how the time to wake functions grows with their number, and how long another account's calls stall."""
    warm = warm_function_of_another_account(control_plane)
    few = median(wake(control_plane, FEW, warm)[0] for _ in range(_ROUNDS_OF_FEW))
    seconds, stall = wake(control_plane, MANY, warm)
    return {
        "Woken at once": control_plane.name,
        f"{FEW} functions": f"{few:.2f} s",
        f"{MANY} functions": f"{seconds:.2f} s",
        "Ratio": f"{seconds / few:.1f}",
        "Slowest warm call": f"{stall * 1000:.0f} ms",
    }


def main() -> None:
    os.environ["PATH"] += ":/usr/sbin"
    require_program("nginx")
    parts = {part.__name__: part for part in (one, many)}
    with tempfile.TemporaryDirectory() as directory, Harness(Path(directory)) as harness:
        control_planes = [BenchmarkedControlPlane(harness, over_nats=over_nats) for over_nats in (False, True)]
        for name in sys.argv[1:] or parts:
            rows = [parts[name](harness, control_plane) for control_plane in control_planes]
            print_table(list(rows[0]), *(list(row.values()) for row in rows))


if __name__ == "__main__":
    main()
