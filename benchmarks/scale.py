"""Measures how the control plane's latency and resource use grow with ten times the functions or clusters.

Run `python -m benchmarks.scale`. A small and a large installation run side by side, each as a real `fnplane up`
process, and are measured in turns. In each installation only one function really runs: the one that the benchmark
calls. The other functions are simulated. `synthetic_fleet.py` writes their records directly into the store, and runs
fake agents that report their instances as running.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import psutil

from benchmarks import backends, synthetic_fleet
from benchmarks.harness import Harness, Target
from benchmarks.synthetic_fleet import FleetSize
from tests.support.commands import Up
from tests.support.plane import CONTAINER, ok
from tests.support.waiting import until

PAIRS = {
    "functions": [FleetSize(n, warm=n // 10, instances_each=1, clusters=10) for n in (1_000, 10_000)],
    "clusters": [FleetSize(4 * n, warm=4 * n, instances_each=10, clusters=n) for n in (50, 500)],
}
MIB = 1024**2
SWEEP_SECONDS = 30
ROUNDS = 5
_SETTLING_SECONDS = 1800


class Installation:
    """One real `fnplane up` process, filled with a given number of simulated functions and clusters.

    The constructor fills the store, and starts the process and the fake agents, which stop when `harness` exits. Call
    `settle()` before measuring: it makes the agents poll for work, and deploys the function that the benchmark calls.
    """

    def __init__(self, harness: Harness, samples: dict, size: FleetSize) -> None:
        self.harness, self.size = harness, size
        directory = Path(tempfile.mkdtemp(dir=harness.directory))
        self.up = Up(directory)
        offers = asyncio.run(synthetic_fleet.fill_store(self.up.data_dir, samples, size))
        self.plane = harness.enter_context(self.up).plane
        self.process = psutil.Process(self.up.process.pid)
        self.agents = harness.enter_context(synthetic_fleet.FakeAgents(offers).running(self.plane.url))
        ok(self.plane.http.patch("/v2/nvcf/accounts/nvcf-default", json={"maxFunctionsAllowed": 2 * size.functions}))

    def settle(self) -> None:
        """Wait until the control plane has finished its start-up work, then deploy a function for the load tests.

        At start-up, the control plane's reconcilers make one pass over every stored record.
        """
        until(lambda: self._count_active() == self.size.functions, within=_SETTLING_SECONDS, every=5)
        until(lambda: self.process.cpu_percent(2) < 50, within=_SETTLING_SECONDS)
        self.agents.polling = True
        until(lambda: self.agents.all_have_polled, within=_SETTLING_SECONDS)
        directory = self.up.directory / "function"
        function = self.plane.register(backends.function_definition(directory, backends.static_kib_command(directory)))
        function.deploy(maxRequestConcurrency=64)
        key = self.plane.key("invoke_function")["value"]
        self.target = Target(
            self.plane.url, {"Authorization": f"Bearer {key}", "function-id": function.id}, [self.process]
        )
        self.agents.failures = 0

    def _count_active(self) -> int:
        return self.plane.http.get("/metrics", headers={"host": "api.localhost"}).text.count('status="ACTIVE"')

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def measure_round(self) -> dict[str, float]:
        """Run one round of the latency and CPU measurements, and return each value by its label in the table.

        The round deploys three new functions, and leaves them deployed.
        """
        times = [self._deploy_one() for _ in range(3)]
        register, deploy, place = map(statistics.median, zip(*times, strict=True))
        return {
            "A call, at 1 connection, ms": self.harness.run_wrk(self.target, 1, 1).median_ms,
            "A call, at 64 connections, CPU µs": self.harness.run_wrk(self.target, 64, 1).cpu_us,
            "A placement, ms": place,
            "The request that deploys, ms": deploy,
            "The request that registers, ms": register,
        }

    def _deploy_one(self) -> tuple[float, float, float]:
        """Deploy a new function, and return the milliseconds taken by registration, deployment and placement.

        Placement is the choice of a cluster for an instance. It is timed from the request that raises the function's
        `minInstances` to 1, until the `Scheduled` event that names the chosen cluster.
        """
        register, function = _timed(lambda: self.plane.register(CONTAINER))
        deploy, deployed = _timed(lambda: ok(function.try_deploy(**synthetic_fleet.GPU, minInstances=0))["deployment"])
        spec = deployed["deploymentSpecifications"][0]["gpuSpecificationId"]
        path = f"/v2/nvcf/deployments/{deployed['deploymentId']}/gpu-specifications/{spec}"
        time.sleep(0.1)  # Keep the deployment's background work out of the placement time.
        requested_at = datetime.now(UTC)
        ok(self.plane.http.patch(path, json={"minInstances": 1}))
        time.sleep(0.1)
        (event,) = until(lambda: function.events("Scheduled"), every=0.1)
        return register, deploy, (datetime.fromisoformat(event["time"]) - requested_at).total_seconds() * 1000

    def check(self) -> None:
        """Assert that every expected instance has a GPU allocated, and that there were no errors.

        This shows that the control plane skipped no work, which would make the measurements meaningless. Call it after
        the last `measure_round`, because each round adds instances, and the expected number includes them all.
        """
        clusters = ok(self.plane.http.get("/v1/accounts/lab/clusters"))
        running = sum(
            cluster["gpuUsage"][synthetic_fleet.GPU["gpu"]]["allocated"]
            for cluster in clusters
            if cluster["status"] == "READY"
        )
        assert running == self.size.warm * self.size.instances_each + 3 * ROUNDS, running
        assert not self.agents.failures, f"{self.agents.failures} requests of agents failed"
        assert "Traceback" not in self.up.output, self.up.output


def _timed(work: Callable):
    """Call `work`, and return the milliseconds that it took and its result."""
    started = time.perf_counter()
    result = work()
    return (time.perf_counter() - started) * 1000, result


def compare(harness: Harness, samples: dict, sizes: list[FleetSize], sweeps: int) -> None:
    """Compare a small installation with a large one, and print a table of the measurements and their ratios.

    Both installations run at the same time, and each round measures first one and then the other.
    """
    # Start the larger one first, because it takes longer to settle.
    pair = [Installation(harness, samples, size) for size in reversed(sizes)][::-1]
    for installation in pair:
        installation.settle()
    time.sleep(5)  # An agent may fetch its assignments once more just after its first poll.
    before, started = [installation.cpu_seconds() for installation in pair], time.monotonic()
    time.sleep(sweeps * SWEEP_SECONDS)
    idle = [
        (installation.cpu_seconds() - cpu) / (time.monotonic() - started) * 100
        for installation, cpu in zip(pair, before, strict=True)
    ]
    memory = [installation.process.memory_info().rss / MIB for installation in pair]
    rounds = [[installation.measure_round() for installation in pair] for _ in range(ROUNDS)]
    print(f"\n| | {sizes[0]} | {sizes[1]} | Ratio |\n|---|---|---|---|")
    for name in rounds[0][0]:
        measurements = [(small[name], large[name], large[name] / small[name]) for small, large in rounds]
        _print_row(name, *map(statistics.median, zip(*measurements, strict=True)))
    _print_row("RSS, MiB", *memory, memory[1] / memory[0])
    _print_row("Idle, % of a core", *idle, idle[1] / idle[0])
    for installation in pair:
        installation.check()


def _print_row(name: str, small: float, large: float, ratio: float) -> None:
    print(f"| {name} | {small:.3g} | {large:.3g} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PAIRS)
    parser.add_argument(
        "--idle-sweeps", type=int, default=1, help=f"how long to measure idle CPU use, in periods of {SWEEP_SECONDS} s"
    )
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this number, for a quick trial")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        samples = synthetic_fleet.sample_records(Path(directory) / "samples")
        for name in [options.only] if options.only else PAIRS:
            print(f"Measuring {name}.", file=sys.stderr)
            with Harness(Path(directory)) as harness:
                compare(
                    harness, samples, [size.divided_by(options.shrink) for size in PAIRS[name]], options.idle_sweeps
                )


if __name__ == "__main__":
    main()
