"""The filters and replies of NVCF's listings."""

from typing import Annotated
from uuid import UUID

from pydantic import AfterValidator, Field

from fnplane_core.clients.cluster_groups import TypeUse
from fnplane_core.wire import Wire
from fnplane_core.workloads import Hardware


def _split(given: list[str]) -> list[str]:
    return [name.strip() for names in given for name in names.split(",") if name.strip()]


Names = Annotated[list[str], AfterValidator(_split), Field(default_factory=list)]


class Filters(Wire):
    regions: Names
    clusters: Names
    attributes: Names
    gpus: Names
    backends: Names
    instance_type: Names
    instance_type_usage: TypeUse = "DEFAULT"
    capacity_validation: bool = False
    """Only what has room just now."""


class TypeDetails(Hardware):
    name: str
    value: str | None = None
    description: str
    defaultable: bool
    gpu_count: int
    node_type: str = "SINGLE"
    gpu_name: str
    available_capacity: int
    """How many more instances of it the account could start."""
    clusters: list[str]
    regions: list[str]
    attributes: list[str]


class Counts(Wire):
    active_instances: int
    pending_instances: int


class ClusterUsage(Wire):
    cluster_id: UUID
    cluster_group_name: str
    status: Counts


class RegionUsage(Wire):
    region_name: str
    clusters: list[ClusterUsage]


class TypeUsage(Wire):
    instance_name: str
    regions: list[RegionUsage]


class GpuUsage(Wire):
    gpu_name: str
    instances: list[TypeUsage]


class Usage(Wire):
    gpus: list[GpuUsage] = Field(serialization_alias="Gpus")
