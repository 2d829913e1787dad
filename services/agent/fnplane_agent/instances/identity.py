"""Builds the environment variables and request headers that describe an instance to the code running in it.

They say which function or task the instance belongs to, and on which cluster it runs.
"""

from dataclasses import dataclass

from fnplane_contracts.agents import Assignment, Assignments
from fnplane_contracts.launches import TaskLaunch

TASK_RESULTS_DIR = "/var/task/results"
"""The directory in which a containerised task writes its results."""

DEFAULT_VARIABLES = {
    # Python would otherwise buffer what it prints to a pipe, and the log would lag.
    "PYTHONUNBUFFERED": "1",
    # uvicorn and gunicorn believe `X-Forwarded-*` only from loopback, and a container's worker connects from elsewhere.
    "FORWARDED_ALLOW_IPS": "*",
}
"""The environment variables that every instance gets, unless its definition sets them."""

_HEADER_VARIABLES = ("FUNCTION_ID", "FUNCTION_VERSION_ID", "FUNCTION_NAME", "BACKEND", "INSTANCETYPE", "REGION", "ENV")


@dataclass(frozen=True)
class ClusterLocation:
    """What the control plane has on record about this cluster: its backend, its region and its attributes.

    "Backend" is NVCF's word for the name of the group of clusters that this cluster belongs to.
    """

    backend: str = ""
    region: str = ""
    attributes: frozenset[str] = frozenset()
    """The flags, such as isolation modes, that were set for the cluster when it was registered."""

    @classmethod
    def from_assignments(cls, listing: Assignments) -> "ClusterLocation":
        return cls(listing.backend, listing.region, frozenset(listing.attributes))


def identity_variables(assignment: Assignment, location: ClusterLocation) -> dict[str, str]:
    """Return the `NVCF_*` and `NVCT_*` environment variables that identify an instance."""
    return assignment.launch.identity_variables | {
        "NVCF_BACKEND": location.backend,
        "NVCF_INSTANCETYPE": assignment.instance_type,
        "NVCF_INSTANCETYPE_VALUE": assignment.instance_type.rpartition("_")[0],
        "NVCF_REGION": location.region,
        "NVCF_ENV": "default",
    }


def result_variables(assignment: Assignment, directory: str = TASK_RESULTS_DIR) -> dict[str, str]:
    """Return the variables that tell a task where to write results and progress. A function gets none."""
    paths = {"NVCT_RESULTS_DIR": directory, "NVCT_PROGRESS_FILE_PATH": f"{directory}/progress"}
    return paths if isinstance(assignment.launch, TaskLaunch) else {}


def identity_headers(assignment: Assignment, location: ClusterLocation) -> dict[str, str]:
    """Return the `nvcf-*` headers that identify the instance in every call to its function."""
    values = identity_variables(assignment, location)
    return {f"nvcf-{name.lower().replace('_', '-')}": values[f"NVCF_{name}"] for name in _HEADER_VARIABLES} | {
        "nvcf-nspectid": ""
    }
