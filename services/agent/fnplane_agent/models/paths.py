"""The paths at which an instance finds its models and resources."""

from pathlib import PurePath, PurePosixPath

from fnplane_core.artifacts import Kind
from fnplane_core.workloads import Launch

IN_CONTAINERS = PurePosixPath("/config")


def directory_variables(launch: Launch, parent: PurePath = IN_CONTAINERS) -> dict[str, str]:
    """Return an `NVCF_<KIND>_DIR` environment variable for each kind of artifact that the launch has."""
    listed = {it.kind for it in launch.artifacts}
    return {f"NVCF_{kind.upper()}_DIR": str(parent / kind) for kind in Kind if kind in listed}
