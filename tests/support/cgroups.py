"""Manages the cgroups that hold a test's containers, or that limit the CPU time of its processes."""

import os
import secrets
from contextlib import contextmanager, suppress
from pathlib import Path

SERVING_WEIGHT = 4
"""The CPU weight of a cgroup that holds a whole control plane, once that has started.

With the default weight, other tests starve the control plane until its requests time out. Its start-up keeps the
default, because it needs minutes of CPU time and would starve the other tests in turn.
"""

_MOUNT = Path("/sys/fs/cgroup")
_PERIOD_MICROSECONDS = 20_000  # Short, so that a quota slows processes down evenly instead of freezing them in turns.
_MIN_QUOTA_MICROSECONDS = 1000  # The kernel's minimum.


def create_cgroup(name):
    """Create a top-level cgroup in each of the machine's cgroup hierarchies."""
    for hierarchy in _hierarchies():
        (hierarchy / name).mkdir(exist_ok=True)


def set_cpu_weight(name, factor):
    """Give a top-level cgroup `factor` times the default share of a busy machine's CPU."""
    for hierarchy in _hierarchies():
        for file, default in [("cpu.weight", 100), ("cpu.shares", 1024)]:  # The names in cgroups v2 and v1.
            if (path := hierarchy / name / file).exists():
                path.write_text(str(default * factor))


@contextmanager
def cpu_quota(cpus, processes):
    """Limit `processes`, and those that they start, to `cpus` CPUs in all during the block. This needs root.

    The processes must all be in the same cgroup, to which they return afterwards.
    """
    is_v2 = (_MOUNT / "cgroup.procs").exists()
    hierarchy, name = _MOUNT if is_v2 else _MOUNT / "cpu", f"fnplane-quota-{secrets.token_hex(4)}"
    memberships = (line.split(":", 2) for line in Path(f"/proc/{processes[0].pid}/cgroup").read_text().splitlines())
    origin = next(path for _, controllers, path in memberships if ("" if is_v2 else "cpu") in controllers.split(","))
    quota = max(_MIN_QUOTA_MICROSECONDS, round(cpus * _PERIOD_MICROSECONDS))
    period = round(quota / cpus)
    limits = {"cpu.max": f"{quota} {period}"} if is_v2 else {"cpu.cfs_period_us": period, "cpu.cfs_quota_us": quota}
    (cgroup := hierarchy / name).mkdir()
    try:
        for file, value in limits.items():
            (cgroup / file).write_text(str(value))
        set_cpu_weight(name, SERVING_WEIGHT)  # The quota should set the speed, and not the machine's other work.
        _move([process.pid for process in processes], cgroup)
        yield
    finally:
        _move((cgroup / "cgroup.procs").read_text().split(), hierarchy / origin.lstrip("/"))
        remove_cgroup(name)


def _move(pids, cgroup):
    for pid in pids:
        with suppress(ProcessLookupError):
            (cgroup / "cgroup.procs").write_text(str(pid))


def remove_cgroup(name):
    """Remove a top-level cgroup, and all cgroups under it, from each hierarchy. One that is still in use stays."""
    for hierarchy in _hierarchies():
        for directory, _, _ in os.walk(hierarchy / name, topdown=False):
            with suppress(OSError):
                Path(directory).rmdir()


def _hierarchies():
    """Return the root directory of each cgroup hierarchy. Cgroups v2 has one hierarchy, and v1 has several."""
    return [_MOUNT] if (_MOUNT / "cgroup.procs").exists() else [it.parent for it in _MOUNT.glob("*/cgroup.procs")]
