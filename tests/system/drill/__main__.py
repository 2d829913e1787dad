"""Runs the full fault-injection test (the drill) once for each random seed, on one set of servers.

`make drill` runs this module. It needs root.
"""

import argparse
import shutil
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import msgspec
import psutil

from tests.support.cgroups import cpu_quota
from tests.support.servers.programs import install_debian_packages
from tests.system.drill import checker, plan, report
from tests.system.drill.deployment import full_deployment
from tests.system.drill.drill import Drill
from tests.system.drill.firewall import TOOLS


def run_drill(site, seed, steps):
    """Inject the faults in `steps` under load, print a report, and return whether every reliability check passed."""
    drill, began = Drill(site, seed), time.monotonic()
    with drill.under_load():
        for step in steps:
            print(f"Seed {seed}, {time.monotonic() - began:3.0f} s: {step}", file=sys.stderr)
            drill.inject(step)
    history = drill.audit()
    (drill.directory / "history.json").write_bytes(msgspec.json.encode(history))
    print(f"\nSeed {seed} took {time.monotonic() - began:.0f} s.\n", *report.lines(history), "", sep="\n", flush=True)
    drill.clear()
    return not checker.violations(history)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.drill", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument(
        "--only", default="", help="inject only the faults whose names contain this text, such as kill: or :nats"
    )
    parser.add_argument(
        "--cpus", type=float, help="imitate a slow machine: once the site has started, limit it to this many CPUs"
    )
    options = parser.parse_args()
    install_debian_packages(TOOLS)
    directory = Path(tempfile.mkdtemp(prefix="fnplane-drill-"))
    print(f"Logs and histories are in {directory}, which stays if the drill fails.", file=sys.stderr)
    began = time.monotonic()
    with full_deployment(directory) as site:
        print(f"The site started in {time.monotonic() - began:.0f} s.", file=sys.stderr)
        plans = {seed: [*plan.shuffled(plan.FULL, seed), plan.SLOW_START] for seed in options.seeds}
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        with cpu_quota(options.cpus, processes) if options.cpus else nullcontext():
            failed = [
                seed
                for seed, steps in plans.items()
                if not run_drill(site, seed, [step for step in steps if options.only in str(step)])
            ]
    if failed:
        sys.exit(f"The drill failed with seeds {failed}.")
    shutil.rmtree(directory)


main()
