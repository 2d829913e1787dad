"""The models of registered clusters, and of accounts' access to them."""

from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.base import ApiModel, Integer
from fnplane_contracts.enums import CaseInsensitiveEnum, RuntimeKind
from fnplane_contracts.errors import Invalid, PreconditionFailed
from fnplane_contracts.workloads import Gpu, InstanceType, Placement, find_instance_type

MAX_CLUSTER_NAME_LENGTH = 32
ClusterName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=MAX_CLUSTER_NAME_LENGTH)]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 _.:=/-]*$", max_length=64)]
AccountOrAll = AccountId | Literal["*"]
ClusterSource = Literal["ngc-managed", "helm-managed"]
_SEE_OFFERS = "`fnplane cluster offers` lists the clusters of other accounts that it can accept."


class ClusterAccessUpdate(ApiModel):
    """A change to the accounts that are authorized to use a cluster."""

    authorized_nca_ids: list[AccountOrAll] = Field(alias="authorizedNCAIds")
    """The accounts to offer the cluster to, or `*` for all. It replaces the current list.

    An account can use the cluster once it has accepted the offer, or an admin has approved it.
    """


class ClusterUpdate(ApiModel):
    """A request to replace the settings of a registered cluster. An omitted field is reset to its default."""

    cluster_group_name: Label
    """The name of the group of clusters that this cluster belongs to. A deployment selects a group with `backend`."""
    cluster_description: Annotated[str, Field(max_length=256)] | None = None
    """A description of the cluster."""
    authorized_nca_ids: list[AccountOrAll] = Field(default_factory=list, alias="authorizedNCAIds")
    """The accounts to offer the cluster to, or `*` for all.

    An account can use the cluster once it has accepted the offer, or an admin has approved it.
    """
    cloud_provider: Literal["ON-PREM", "DGX-CLOUD", "AWS", "OCI", "AZURE", "GDN", "GFN", "GCP", "NCP"]
    """Where the cluster is hosted."""
    region: Annotated[Label, AfterValidator(str.lower)]
    """The cluster's region, which is stored in lower case."""
    nvca_version: Annotated[str, Field(max_length=64)]
    """The version of the cluster's agent. The agent's next report overwrites it."""
    capabilities: list[Label] = Field(default_factory=list)
    """The cluster's feature flags, under NVCF's names, such as `DynamicGPUDiscovery`.

    fnplane stores and shows them, but they do not change how the cluster runs.
    """
    attributes: list[Label] = Field(default_factory=list)
    """Labels for the cluster. A deployment can require a cluster that has certain labels.

    An isolation label, such as `HostIsolation`, meets that requirement only if the cluster's agent reports that it
    enforces the isolation.
    """
    custom_attributes: list[Label] = Field(default_factory=list)
    """Additional labels that the cluster's owner defines. A deployment can require them, like those in `attributes`."""
    cluster_source: ClusterSource = "ngc-managed"
    """NVCF's label for how the cluster's agent is installed: `ngc-managed` or `helm-managed`."""
    gpus: None = None
    """Must be absent or empty, because the cluster's agent reports its GPUs."""

    @field_validator("gpus", mode="before")
    @classmethod
    def _reject_listed_gpus(cls, gpus: object, info: ValidationInfo) -> None:
        if gpus:
            error_type = PreconditionFailed if "DynamicGPUDiscovery" in info.data.get("capabilities", ()) else Invalid
            raise error_type("gpus: a cluster's agent reports its GPUs, so they cannot be listed here.")


class ClusterView(ApiModel):
    """A registered cluster, as one account sees it."""

    cluster_id: UUID
    """The cluster's id."""
    cluster_name: str
    """The cluster's name."""
    cluster_group_id: UUID
    """The id of the cluster's group."""
    cluster_group_name: str
    """The name of the cluster's group."""
    cluster_description: str | None = None
    """A description of the cluster."""
    cluster_source: str | None = None
    """NVCF's label for how the cluster's agent is installed: `ngc-managed` or `helm-managed`."""
    nca_id: str
    """The account that owns the cluster."""
    authorized_nca_ids: list[str] = Field(alias="authorizedNCAIds")
    """The accounts that the cluster is offered to, or `*` for all.

    An account can use the cluster once it has accepted the offer, or an admin has approved it.
    """
    pending_nca_ids: list[str] = Field(default_factory=list, alias="pendingNCAIds")
    """The accounts that the cluster's owner has offered the cluster to, but that cannot use it at present.

    Each of them either has not accepted the offer, or has withdrawn from the cluster. Only the cluster's owner sees
    this list.
    """
    cloud_provider: str
    """Where the cluster is hosted."""
    region: str
    """The cluster's region."""
    nvca_version: str
    """The version of the cluster's agent."""
    k8s_version: str | None = Field(None, alias="k8sVersion")
    """The cluster's Kubernetes version, if it runs Kubernetes."""
    capabilities: list[str] = Field(default_factory=list)
    """The cluster's feature flags, under NVCF's names, such as `DynamicGPUDiscovery`."""
    attributes: list[str]
    """The labels that the cluster was registered with. A deployment can require a cluster that has certain labels."""
    custom_attributes: list[str]
    """Additional labels that the cluster's owner defined. A deployment can require them, like those in `attributes`."""
    enforced_attributes: list[str] = Field(default_factory=list)
    """The cluster attributes (labels such as `HostIsolation`) that the cluster's agent reports that it enforces."""
    status: str
    """The cluster's status, such as `READY`."""
    trouble: str | None = None
    """Why the cluster's agent cannot start any instance."""
    firewall_trouble: str | None = None
    """The error that keeps the cluster's agent from setting up its firewall, if any.

    The firewall blocks containers from reaching the host. While this field is set, the cluster therefore runs
    containers only for the account that owns the cluster.
    """
    nvca_last_connected: datetime | None = None
    """When the cluster's agent was last in contact."""
    gpus: list[Gpu]
    """The cluster's GPUs, by type."""
    gpu_usage: dict[str, dict[str, int]]
    """The `capacity`, `allocated` and `available` numbers of GPUs, by GPU type."""
    runtimes: list[RuntimeKind]
    """The runtimes that the cluster can start instances with."""
    bundle_python: str | None = None
    """The default Python version of bundles that run as processes. Absent if the agent is too old to run bundles."""
    volumes: list[str] = Field(default_factory=list)
    """The named volumes that the requesting account may mount."""


class ClusterConsent(CaseInsensitiveEnum):
    """Whether an account agrees to run its instances on a cluster that another account offers to it."""

    PENDING = "PENDING"
    APPROVED = "APPROVED"  # An admin authorized the account on the cluster.
    ACCEPTED = "ACCEPTED"
    WITHDRAWN = "WITHDRAWN"


class ClusterOffer(ApiModel):
    """A cluster that another account offers to this account."""

    cluster_id: UUID
    """The cluster's id."""
    cluster_name: str
    """The cluster's name."""
    cluster_group_name: str
    """The name of the cluster's group."""
    nca_id: str
    """The account that owns the cluster."""
    region: str
    """The cluster's region."""
    status: str
    """The cluster's status, such as `READY`."""
    gpu_types: list[str]
    """The names of the cluster's GPU types."""
    consent: ClusterConsent
    """Whether the account to which the cluster is offered has agreed to use it."""


class ClusterOffers(ApiModel):
    """The clusters that other accounts offer to this account."""

    offers: list[ClusterOffer]
    """One offer for each cluster."""


class ClusterList(ApiModel):
    """A list of clusters."""

    clusters: list[ClusterView]
    """The clusters."""


class ClusterIds(ApiModel):
    """The ids of a newly registered cluster."""

    cluster_id: UUID
    """The cluster's id."""
    cluster_group_id: UUID
    """The id of the cluster's group."""


class GpuLimit(ApiModel):
    """An account's limit on GPUs, as `api` sends it to `icms`."""

    serial: Integer
    """A counter that increases with each change of the account's GPU limit.

    The `icms` service compares it with the stored counter, and ignores a limit that arrives after a newer one.
    """
    gpus: Integer | None = None
    """The maximum number of GPUs in use at once. Absent if there is no limit."""


class AccountRelease(ApiModel):
    """A request to `icms` to remove a deleted account's cluster access and GPU reservations."""

    generation: Integer
    """Identifies the deleted account whose cluster access is being removed, by counting earlier accounts with its id.

    An account id can be reused after a deletion. This number keeps a delayed retry of the request from removing the
    access of a newer account with the same id.
    """


class ClusterNames(ApiModel):
    """A list of cluster names."""

    names: list[str]
    """The names of the clusters."""


def require_offered_type(field: str, placement: Placement, clusters: list[ClusterView]) -> tuple[Gpu, InstanceType]:
    """Return the GPU and instance type that `placement` names, or raise `Invalid` if no cluster offers them.

    `clusters` lists the clusters that the account may use. `placement` can narrow the search by naming a cluster group
    or specific clusters. Naming one that the account may not use also raises `Invalid`. Regions, zones, attributes and
    free capacity are not checked. `field` is the name of the request's field to mention in the error.
    """
    if not clusters:
        raise Invalid(f"No cluster is registered for this account. {_SEE_OFFERS}")
    if placement.backend and not (clusters := [it for it in clusters if it.cluster_group_name == placement.backend]):
        raise Invalid(f"{field}.backend: no cluster group of that name is open to this account. {_SEE_OFFERS}")
    if placement.clusters:
        if not set(placement.clusters) <= {cluster.cluster_name for cluster in clusters}:
            raise Invalid(f"{field}.clusters: not all of these are clusters open to this account. {_SEE_OFFERS}")
        clusters = [cluster for cluster in clusters if cluster.cluster_name in placement.clusters]
    gpus = [gpu for cluster in clusters for gpu in cluster.gpus]
    match = find_instance_type(gpus, placement.gpu, placement.instance_type)
    if match is None:
        offered = sorted({f"{kind.name} (gpu {gpu.name})" for gpu in gpus for kind in gpu.instance_types})
        raise Invalid(
            f"{field}: no cluster offers this gpu and instanceType. On offer: {', '.join(offered) or 'none'}."
        )
    return match
