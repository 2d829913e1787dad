"""Manages the cgroups under which a test's container engine or Kubernetes cluster runs containers."""

import os
from contextlib import suppress
from pathlib import Path

SERVING_WEIGHT = 4
"""The CPU weight of a cgroup that holds a whole control plane, once that has started.

With the default weight, other tests starve the control plane until its requests time out. Its start-up keeps the
default, because it needs minutes of CPU time and would starve the other tests in turn.
"""

_MOUNT = Path("/sys/fs/cgroup")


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


def remove_cgroup(name):
    """Remove a top-level cgroup, and all cgroups under it, from each hierarchy. One that is still in use stays."""
    for hierarchy in _hierarchies():
        for directory, _, _ in os.walk(hierarchy / name, topdown=False):
            with suppress(OSError):
                Path(directory).rmdir()


def _hierarchies():
    """Return the root directory of each cgroup hierarchy. Cgroups v2 has one hierarchy, and v1 has several."""
    return [_MOUNT] if (_MOUNT / "cgroup.procs").exists() else [it.parent for it in _MOUNT.glob("*/cgroup.procs")]
