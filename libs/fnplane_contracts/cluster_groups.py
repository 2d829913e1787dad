"""Cluster groups: the named sets of clusters that an account can deploy on, in NVCF's response format.

Both the `api` and `icms` services return these models.
"""

from typing import Literal, Self
from uuid import UUID

from pydantic import Field

from fnplane_contracts.base import ApiModel
from fnplane_contracts.clusters import ClusterView
from fnplane_contracts.workloads import InstanceType, spans_nodes

InstanceTypeUsage = Literal["DEFAULT", "CONTAINER"]


def is_usable_for(instance_type: InstanceType, usage: InstanceTypeUsage) -> bool:
    """Return whether an instance type passes the filter `usage`, which is `DEFAULT` or `CONTAINER`.

    `DEFAULT` accepts every type. `CONTAINER` excludes the types that span several nodes, because only Helm charts can
    use those.
    """
    return usage == "DEFAULT" or not spans_nodes(instance_type.name)


def node_type(instance_type: InstanceType) -> str:
    return "MULTI" if spans_nodes(instance_type.name) else "SINGLE"


class InstanceTypeSummary(ApiModel):
    """An instance type that a cluster group offers."""

    name: str
    """The name to use as a deployment's `instanceType`."""
    value: str | None = None
    """The instance type's name without its GPU count, such as `NCP.GPU.H100`."""
    description: str
    """A description of the instance type."""
    default: bool
    """Whether this is the default instance type for its GPU."""
    node_type: str = "SINGLE"
    """`SINGLE`, or `MULTI` if an instance spans several nodes."""

    @classmethod
    def of(cls, instance_type: InstanceType) -> Self:
        return cls.model_validate(instance_type.model_dump() | {"nodeType": node_type(instance_type)})


class GpuOffer(ApiModel):
    """A GPU type that a cluster group offers."""

    name: str
    """The name to use as a deployment's `gpu`."""
    instance_types: list[InstanceTypeSummary]
    """The instance types that use this GPU."""


class ClusterGroupMember(ApiModel):
    """A cluster in a cluster group."""

    id: UUID
    """The cluster's id."""
    name: str
    """The cluster's name."""
    k8s_version: str | None = Field(None, alias="k8sVersion")
    """The cluster's Kubernetes version, if it runs Kubernetes."""


class ClusterGroup(ApiModel):
    """A group of clusters, with the GPUs that they offer together."""

    id: UUID
    """The group's id."""
    name: str
    """The group's name, to use as a deployment's `backend`."""
    nca_id: str
    """The account that owns the group."""
    authorized_nca_ids: list[str]
    """The accounts that at least one of the group's clusters is offered to, or `*` for all."""
    gpus: list[GpuOffer]
    """The GPU types that the group's clusters offer."""
    clusters: list[ClusterGroupMember]
    """The group's clusters that the requesting account may use."""

    @classmethod
    def of(cls, clusters: list[ClusterView], usage: InstanceTypeUsage) -> Self:
        types: dict[str, dict[str, InstanceTypeSummary]] = {}
        for gpu in (gpu for cluster in clusters for gpu in cluster.gpus):
            types.setdefault(gpu.name, {}).update(
                (instance_type.name, InstanceTypeSummary.of(instance_type))
                for instance_type in gpu.instance_types
                if is_usable_for(instance_type, usage)
            )
        return cls(
            id=clusters[0].cluster_group_id,
            name=clusters[0].cluster_group_name,
            nca_id=clusters[0].nca_id,
            authorized_nca_ids=sorted({account for cluster in clusters for account in cluster.authorized_nca_ids}),
            gpus=[GpuOffer(name=name, instance_types=list(summaries.values())) for name, summaries in types.items()],
            clusters=[
                ClusterGroupMember(id=cluster.cluster_id, name=cluster.cluster_name, k8s_version=cluster.k8s_version)
                for cluster in clusters
            ],
        )


class ClusterGroups(ApiModel):
    """The cluster groups that an account can deploy on."""

    cluster_groups: list[ClusterGroup]
    """The cluster groups."""

    @classmethod
    def of(cls, clusters: list[ClusterView], usage: InstanceTypeUsage = "DEFAULT") -> Self:
        groups: dict[UUID, list[ClusterView]] = {}
        for cluster in clusters:
            groups.setdefault(cluster.cluster_group_id, []).append(cluster)
        return cls(cluster_groups=[ClusterGroup.of(members, usage) for members in groups.values()])
