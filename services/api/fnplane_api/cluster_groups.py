"""What an account can deploy on, grouped as NVCF shows it."""

from typing import Annotated, Self
from uuid import UUID

from pydantic import Field

from fnplane_api.dependencies import Icms
from fnplane_core.clients.icms import ClusterView
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import requires, router
from fnplane_core.wire import Wire

routes = router("/v2/nvcf")


class InstanceTypeName(Wire):
    name: str
    description: str
    default: bool


class GpuOffer(Wire):
    name: str
    instance_types: list[InstanceTypeName]


class Member(Wire):
    id: UUID
    name: str
    k8s_version: str | None = Field(None, alias="k8sVersion")


class ClusterGroup(Wire):
    id: UUID
    name: str
    nca_id: str
    authorized_nca_ids: list[str]
    gpus: list[GpuOffer]
    clusters: list[Member]

    @classmethod
    def of(cls, clusters: list[ClusterView]) -> Self:
        types: dict[str, dict[str, InstanceTypeName]] = {}
        for gpu in (gpu for cluster in clusters for gpu in cluster.gpus):
            types.setdefault(gpu.name, {}).update(
                (kind.name, InstanceTypeName.model_validate(kind, from_attributes=True)) for kind in gpu.instance_types
            )
        return cls(
            id=clusters[0].cluster_group_id,
            name=clusters[0].cluster_group_name,
            nca_id=clusters[0].nca_id,
            authorized_nca_ids=sorted({account for cluster in clusters for account in cluster.authorized_nca_ids}),
            gpus=[GpuOffer(name=name, instance_types=list(kinds.values())) for name, kinds in types.items()],
            clusters=[Member(id=it.cluster_id, name=it.cluster_name, k8s_version=it.k8s_version) for it in clusters],
        )


class ClusterGroups(Wire):
    cluster_groups: list[ClusterGroup]


@routes.get("/clusterGroups")
async def list_cluster_groups(
    caller: Annotated[Principal, requires(Scope.LIST_CLUSTER_GROUPS)], icms: Icms
) -> ClusterGroups:
    groups: dict[UUID, list[ClusterView]] = {}
    for cluster in await icms.clusters_open_to(caller.account):
        groups.setdefault(cluster.cluster_group_id, []).append(cluster)
    return ClusterGroups(cluster_groups=[ClusterGroup.of(clusters) for clusters in groups.values()])
