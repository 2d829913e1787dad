"""The response of NVCF's `usage/gpus` route.

It sums the minimum and maximum instance counts that an account has asked for. It does not count running instances.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self
from uuid import UUID

from fnplane_contracts.base import ApiModel
from fnplane_contracts.clusters import ClusterView
from fnplane_contracts.workloads import Placement, find_instance_type


class InstanceBounds(NamedTuple):
    """The minimum and maximum number of instances that one workload requests, and where they may run."""

    placement: Placement
    min_instances: int
    max_instances: int

    def may_use(self, cluster: ClusterView) -> bool:
        """Return whether `cluster` suits the instance type and location that were requested for these instances.

        The cluster must offer the instance type. It must also match any requested cluster group, cluster names, zones
        and regions. Required attributes and volumes are not checked.
        """
        placement = self.placement
        return (
            find_instance_type(cluster.gpus, placement.gpu, placement.instance_type) is not None
            and placement.backend in (None, cluster.cluster_group_name)
            and all(cluster.cluster_name in names for names in (placement.clusters, placement.zones) if names)
            and (not placement.regions or cluster.region in map(str.lower, placement.regions))
        )


class _UsageSums(ApiModel):
    current_min_usage: int
    """The minimum instance counts of the account's workloads that this entry covers, added together."""
    current_max_usage: int
    """The maximum instance counts of the account's workloads that this entry covers, added together."""


class ClusterUsage(_UsageSums):
    """The instance counts that an account has asked for and that could run on one cluster.

    The minimum counts are summed, and so are the maximum counts, over everything that is allowed to run there.
    """

    cluster_id: UUID
    """The cluster's id."""
    cluster: str
    """The cluster's name."""
    cluster_group_id: UUID
    """The id of the cluster's group."""
    cluster_group: str
    """The name of the cluster's group."""
    cloud_provider: str
    """The cluster's cloud provider."""
    region: str
    """The cluster's region."""


class InstanceTypeUsageSums(_UsageSums):
    """The summed minimum and maximum instance counts of the workloads that use one instance type."""

    gpu: str
    """The name of the GPU type."""
    instance_type: str
    """The name of the instance type."""
    placements: list[ClusterUsage]
    """The same sums of minimum and maximum instance counts, broken down by cluster.

    Instances that are allowed to run on several clusters are counted for each of those clusters.
    """


class GpuUsage(ApiModel):
    """The instances that an account has requested, by instance type."""

    gpus: list[InstanceTypeUsageSums]
    """One entry for each GPU type and instance type."""

    @classmethod
    def of(cls, all_bounds: Iterable[InstanceBounds], clusters: list[ClusterView]) -> Self:
        by_type: dict[tuple[str, str], list[InstanceBounds]] = {}
        for bounds in all_bounds:
            by_type.setdefault((bounds.placement.gpu, bounds.placement.instance_type), []).append(bounds)
        return cls(gpus=[_usage_of_type(*kind, type_bounds, clusters) for kind, type_bounds in sorted(by_type.items())])


def _usage_of_type(
    gpu: str, instance_type: str, type_bounds: list[InstanceBounds], clusters: list[ClusterView]
) -> InstanceTypeUsageSums:
    placements = [
        ClusterUsage(
            cluster_id=cluster.cluster_id,
            cluster=cluster.cluster_name,
            cluster_group_id=cluster.cluster_group_id,
            cluster_group=cluster.cluster_group_name,
            cloud_provider=cluster.cloud_provider,
            region=cluster.region,
            **_sums(eligible),
        )
        for cluster in clusters
        if (eligible := [bounds for bounds in type_bounds if bounds.may_use(cluster)])
    ]
    return InstanceTypeUsageSums(gpu=gpu, instance_type=instance_type, placements=placements, **_sums(type_bounds))


def _sums(all_bounds: list[InstanceBounds]) -> dict[str, int]:
    return {
        "current_min_usage": sum(it.min_instances for it in all_bounds),
        "current_max_usage": sum(it.max_instances for it in all_bounds),
    }
