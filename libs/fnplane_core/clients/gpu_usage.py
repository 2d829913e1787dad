"""NVCF's `usage/gpus`: the instances that an account has asked for, and not those that run."""

from collections.abc import Iterable
from typing import NamedTuple, Self
from uuid import UUID

from fnplane_core.clients.icms import ClusterView
from fnplane_core.wire import Wire
from fnplane_core.workloads import Placement, find_instance_type


class Bounds(NamedTuple):
    placement: Placement
    least: int
    most: int

    def may_use(self, cluster: ClusterView) -> bool:
        asked = self.placement
        return (
            find_instance_type(cluster.gpus, asked.gpu, asked.instance_type) is not None
            and asked.backend in (None, cluster.cluster_group_name)
            and all(cluster.cluster_name in names for names in (asked.clusters, asked.zones) if names)
            and (not asked.regions or cluster.region in map(str.lower, asked.regions))
        )


class _Sums(Wire):
    current_min_usage: int
    current_max_usage: int


class ClusterUsage(_Sums):
    """What may be placed there."""

    cluster_id: UUID
    cluster: str
    cluster_group_id: UUID
    cluster_group: str
    cloud_provider: str
    region: str


class TypeUsage(_Sums):
    gpu: str
    instance_type: str
    placements: list[ClusterUsage]


class GpuUsage(Wire):
    gpus: list[TypeUsage]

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
