"""The environment variables and request headers that tell a function or a task who and where it is."""

from dataclasses import dataclass

from fnplane_core.clients.agent_link import Assignment, Assignments

RESULTS = "/var/task/results"
"""The directory in which a containerised task writes its results."""

_ALSO_HEADERS = ("FUNCTION_ID", "FUNCTION_VERSION_ID", "FUNCTION_NAME", "BACKEND", "INSTANCETYPE", "REGION", "ENV")


@dataclass(frozen=True)
class Location:
    """The backend (cluster group), region and attributes that the control plane has on record for the cluster."""

    backend: str = ""
    region: str = ""
    attributes: frozenset[str] = frozenset()
    """The attributes that the cluster was registered with."""

    @classmethod
    def of(cls, listed: Assignments) -> "Location":
        return cls(listed.backend, listed.region, frozenset(listed.attributes))


def variables(assignment: Assignment, location: Location) -> dict[str, str]:
    """Return the `NVCF_*` and `NVCT_*` environment variables that identify an instance."""
    launch = assignment.launch
    of_task = {
        "NVCT_TASK_ID": str(launch.version_id),
        "NVCT_TASK_NAME": launch.function_name,
        "NVCT_NCA_ID": launch.account,
    }
    of_function = {
        "NVCF_FUNCTION_ID": str(launch.function_id),
        "NVCF_FUNCTION_VERSION_ID": str(launch.version_id),
        "NVCF_FUNCTION_NAME": launch.function_name,
        "NVCF_NCA_ID": launch.account,
    }
    return (of_task if launch.task else of_function) | {
        "NVCF_BACKEND": location.backend,
        "NVCF_INSTANCETYPE": assignment.instance_type,
        "NVCF_INSTANCETYPE_VALUE": assignment.instance_type.rpartition("_")[0],
        "NVCF_REGION": location.region,
        "NVCF_ENV": "default",
    }


def result_variables(assignment: Assignment, directory: str = RESULTS) -> dict[str, str]:
    """Return the variables that tell a task where to write results and progress. A function gets none."""
    named = {"NVCT_RESULTS_DIR": directory, "NVCT_PROGRESS_FILE_PATH": f"{directory}/progress"}
    return named if assignment.launch.task else {}


def headers(assignment: Assignment, location: Location) -> dict[str, str]:
    """Return the `nvcf-*` headers that identify the instance in every call to its function."""
    known = variables(assignment, location)
    return {f"nvcf-{name.lower().replace('_', '-')}": known[f"NVCF_{name}"] for name in _ALSO_HEADERS} | {
        "nvcf-nspectid": ""
    }
