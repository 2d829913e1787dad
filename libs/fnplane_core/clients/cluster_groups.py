"""What an account can deploy on, grouped as NVCF shows it. `api` and `icms` both serve this."""

from typing import Literal, Self
from uuid import UUID

from pydantic import Field

from fnplane_core.clients.icms import ClusterView
from fnplane_core.wire import Wire
from fnplane_core.workloads import InstanceType, spans_nodes

TypeUse = Literal["DEFAULT", "CONTAINER"]


def suits(kind: InstanceType, use: TypeUse) -> bool:
    """Only a chart can use a type that spans several nodes."""
    return use == "DEFAULT" or not spans_nodes(kind.name)


def node_type(kind: InstanceType) -> str:
    return "MULTI" if spans_nodes(kind.name) else "SINGLE"


class InstanceTypeName(Wire):
    name: str
    value: str | None = None
    description: str
    default: bool
    node_type: str = "SINGLE"

    @classmethod
    def of(cls, kind: InstanceType) -> Self:
        return cls.model_validate(kind.model_dump() | {"nodeType": node_type(kind)})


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
    def of(cls, clusters: list[ClusterView], use: TypeUse) -> Self:
        types: dict[str, dict[str, InstanceTypeName]] = {}
        for gpu in (gpu for cluster in clusters for gpu in cluster.gpus):
            types.setdefault(gpu.name, {}).update(
                (kind.name, InstanceTypeName.of(kind)) for kind in gpu.instance_types if suits(kind, use)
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

    @classmethod
    def of(cls, clusters: list[ClusterView], use: TypeUse = "DEFAULT") -> Self:
        groups: dict[UUID, list[ClusterView]] = {}
        for cluster in clusters:
            groups.setdefault(cluster.cluster_group_id, []).append(cluster)
        return cls(cluster_groups=[ClusterGroup.of(members, use) for members in groups.values()])
