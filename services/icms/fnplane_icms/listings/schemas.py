"""Query and response models of the listing routes, in NVCF's format."""

from typing import Annotated
from uuid import UUID

from pydantic import AfterValidator, Field

from fnplane_contracts.base import ApiModel
from fnplane_contracts.cluster_groups import InstanceTypeUsage
from fnplane_contracts.workloads import Hardware


def _split_at_commas(values: list[str]) -> list[str]:
    return [name.strip() for names in values for name in names.split(",") if name.strip()]


CommaSeparatedNames = Annotated[list[str], AfterValidator(_split_at_commas), Field(default_factory=list)]


class ListingFilters(ApiModel):
    regions: CommaSeparatedNames
    """Include only these regions, separated by commas."""
    clusters: CommaSeparatedNames
    """Include only the clusters with these names, separated by commas."""
    attributes: CommaSeparatedNames
    """Include only the clusters that have all of these attributes, separated by commas."""
    gpus: CommaSeparatedNames
    """Include only these GPUs, separated by commas."""
    backends: CommaSeparatedNames
    """Include only these cluster groups, separated by commas."""
    instance_type: CommaSeparatedNames
    """Include only these instance types, separated by commas."""
    instance_type_usage: InstanceTypeUsage = "DEFAULT"
    """`CONTAINER` leaves out the instance types that span several nodes, which only Helm charts can use."""
    capacity_validation: bool = False
    """If true, include only the GPUs and instance types that have room for an instance of the account now."""


class InstanceTypeDetails(Hardware):
    name: str
    """The name by which a deployment selects this instance type."""
    value: str | None = None
    """The instance type's name without its GPU count."""
    description: str
    """A description of the instance type."""
    defaultable: bool
    """Whether this is the default instance type for its GPU."""
    gpu_count: int
    """The number of GPUs that one instance has."""
    node_type: str = "SINGLE"
    """`MULTI` if an instance spans several nodes, and `SINGLE` otherwise."""
    gpu_name: str
    """The name of the GPU."""
    available_capacity: int
    """How many more instances of this type the clusters have room for now, ignoring the account's GPU limit."""
    clusters: list[str]
    """The names of the clusters that offer this type."""
    regions: list[str]
    """The regions of the clusters that offer this instance type."""
    attributes: list[str]
    """The cluster attributes (labels that a deployment can require) of the clusters that offer this instance type.

    An attribute is listed if at least one of those clusters has it.
    """


class InstanceCounts(ApiModel):
    active_instances: int
    """The number of the account's instances that are starting, running or shutting down now."""
    pending_instances: int
    """The number of the account's instances that are assigned to the cluster, but have not begun to start."""


class ClusterInstanceUsage(ApiModel):
    cluster_id: UUID
    """The cluster's id."""
    cluster_group_name: str
    """The name of the cluster's group."""
    status: InstanceCounts
    """The account's instance counts on the cluster."""


class RegionUsage(ApiModel):
    region_name: str
    """The region's name."""
    clusters: list[ClusterInstanceUsage]
    """The account's current instance counts on each cluster in the region."""


class InstanceTypeCounts(ApiModel):
    instance_name: str
    """The instance type's name."""
    regions: list[RegionUsage]
    """The account's current counts of instances of this type, by region."""


class GpuInstanceUsage(ApiModel):
    gpu_name: str
    """The name of the GPU."""
    instances: list[InstanceTypeCounts]
    """The account's current counts of instances on this GPU type, by instance type."""


class InstanceUsageResponse(ApiModel):
    gpus: list[GpuInstanceUsage] = Field(serialization_alias="Gpus")
    """The account's current instance counts, by GPU type."""
