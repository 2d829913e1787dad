"""The response of NVCF's `usage/gpus` route, which counts the instances requested and not those running."""

from collections.abc import Iterable
from typing import NamedTuple, Self
from uuid import UUID

from fnplane_core.clients.icms import ClusterView
from fnplane_core.wire import Wire
from fnplane_core.workloads import Placement, find_instance_type


class Bounds(NamedTuple):
    """The minimum and maximum number of instances that one workload requests, and where they may run."""

    placement: Placement
    least: int
    most: int

    def may_use(self, cluster: ClusterView) -> bool:
        """Return whether a cluster offers the instance type, and passes the group, name, zone and region filters."""
        asked = self.placement
        return (
            find_instance_type(cluster.gpus, asked.gpu, asked.instance_type) is not None
            and asked.backend in (None, cluster.cluster_group_name)
            and all(cluster.cluster_name in names for names in (asked.clusters, asked.zones) if names)
            and (not asked.regions or cluster.region in map(str.lower, asked.regions))
        )


class _Sums(Wire):
    current_min_usage: int
    """The sum of the requested minimum numbers of instances."""
    current_max_usage: int
    """The sum of the requested maximum numbers of instances."""


class ClusterUsage(_Sums):
    """The requested instances that could be placed on one cluster."""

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


class TypeUsage(_Sums):
    """The requested instances of one instance type."""

    gpu: str
    """The name of the GPU type."""
    instance_type: str
    """The name of the instance type."""
    placements: list[ClusterUsage]
    """The same sums for each cluster that the instances could be placed on."""


class GpuUsage(Wire):
    """The instances that an account has requested, by instance type."""

    gpus: list[TypeUsage]
    """One entry for each GPU type and instance type."""

    @classmethod
    def of(cls, all_bounds: Iterable[Bounds], clusters: list[ClusterView]) -> Self:
        by_type: dict[tuple[str, str], list[Bounds]] = {}
        for bounds in all_bounds:
            by_type.setdefault((bounds.placement.gpu, bounds.placement.instance_type), []).append(bounds)
        return cls(gpus=[_of_type(*kind, asked, clusters) for kind, asked in sorted(by_type.items())])


def _of_type(gpu: str, instance_type: str, asked: list[Bounds], clusters: list[ClusterView]) -> TypeUsage:
    placements = [
        ClusterUsage(
            cluster_id=cluster.cluster_id,
            cluster=cluster.cluster_name,
            cluster_group_id=cluster.cluster_group_id,
            cluster_group=cluster.cluster_group_name,
            cloud_provider=cluster.cloud_provider,
            region=cluster.region,
            **_sums(there),
        )
        for cluster in clusters
        if (there := [bounds for bounds in asked if bounds.may_use(cluster)])
    ]
    return TypeUsage(gpu=gpu, instance_type=instance_type, placements=placements, **_sums(asked))


def _sums(asked: list[Bounds]) -> dict[str, int]:
    return {"current_min_usage": sum(it.least for it in asked), "current_max_usage": sum(it.most for it in asked)}
