"""What a function is told about itself."""

from dataclasses import dataclass

from fnplane_core.clients.agent_link import Assignment

_ALSO_HEADERS = ("FUNCTION_ID", "FUNCTION_VERSION_ID", "FUNCTION_NAME", "BACKEND", "INSTANCETYPE", "REGION", "ENV")


@dataclass(frozen=True)
class Location:
    backend: str = ""
    region: str = ""


def variables(assignment: Assignment, location: Location) -> dict[str, str]:
    launch = assignment.launch
    return {
        "NVCF_FUNCTION_ID": str(launch.function_id),
        "NVCF_FUNCTION_VERSION_ID": str(launch.version_id),
        "NVCF_FUNCTION_NAME": launch.function_name,
        "NVCF_NCA_ID": launch.account,
        "NVCF_BACKEND": location.backend,
        "NVCF_INSTANCETYPE": assignment.instance_type,
        "NVCF_INSTANCETYPE_VALUE": assignment.instance_type.rpartition("_")[0],
        "NVCF_REGION": location.region,
        "NVCF_ENV": "default",
    }


def headers(assignment: Assignment, location: Location) -> dict[str, str]:
    known = variables(assignment, location)
    return {f"nvcf-{name.lower().replace('_', '-')}": known[f"NVCF_{name}"] for name in _ALSO_HEADERS} | {
        "nvcf-nspectid": ""
    }
