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
    """The sum of the minimum instance counts that the account asked for on this instance type or cluster."""
    current_max_usage: int
    """The sum of the maximum instance counts that the account asked for on this instance type or cluster."""


class ClusterUsage(_UsageSums):
    """How many instances an account has requested that could run on one cluster.

    It has two totals: the sum of the minimum instance counts, and the sum of the maximum counts. Both cover the
    account's deployments or tasks that are allowed to run on that cluster.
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
    """How many instances of one type an account has asked for: a total minimum and a total maximum."""

    gpu: str
    """The name of the GPU type."""
    instance_type: str
    """The name of the instance type."""
    placements: list[ClusterUsage]
    """For each cluster, the account's total minimum and maximum counts of instances of this type.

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
