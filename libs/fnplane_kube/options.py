"""The options that a Kubernetes cluster's administrator sets for instances: pods, networks, charts and caches."""

import re
from datetime import timedelta
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from lightkube.utils.quantity import parse_quantity
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, WithJsonSchema, model_validator

from fnplane_contracts.artifacts import IDLE_TIMEOUT, MAX_MODEL_BYTES
from fnplane_contracts.base import Duration
from fnplane_contracts.charts import ChartPolicy, ChartPolicyName, ExtraTypes
from fnplane_contracts.cluster_options import StrictOptions
from fnplane_contracts.workloads import Isolation, Timeout, VolumeName

AccessMode = Literal["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany"]

_SHARED_FILE_SYSTEMS = (
    "cephfs.csi.ceph.com",
    "csi.weka.io",
    "efs.csi.aws.com",
    "file.csi.azure.com",
    "filestore.csi.storage.gke.io",
    "fss.csi.oraclecloud.com",
    "nfs.csi.k8s.io",
    "rook-ceph.cephfs.csi.ceph.com",
)
TIME_SLICING = "TimeSlicingGPUEnabled"
PASSTHROUGH = "PassthroughGPUEnabled"
NVLINK = "NVLinkOptimized"
_PRIVATE_NETWORKS = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"]
_QUANTITY = r"^(\d+(\.\d+)?|\.\d+)([KMGTPE]i|[mkMGTPE])?$"
_ATTRIBUTES = [*Isolation, TIME_SLICING, PASSTHROUGH, NVLINK]


class ModelCacheOptions(StrictOptions):
    """The options of model downloads, and of the volume that caches them."""

    enabled: bool = False
    """Whether to cache downloaded models on a shared volume."""
    storage_classes: Annotated[list[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")]], Field(min_length=1)] = [  # noqa: RUF012
        "nvcf-sc"
    ]
    """The storage classes that the cache may use. The first that exists and supports `ReadWriteMany` is chosen."""
    catalog: dict[str, list[AccessMode]] = Field(default_factory=dict)
    """The access modes that volumes support, by storage provisioner. Entries override fnplane's built-in list."""
    size: Annotated[str, Field(pattern=r"^[1-9]\d*[MGTP]i?$")] = "1Ti"
    """The size of the cache's volume, as a Kubernetes quantity."""
    idle_timeout: Timeout = IDLE_TIMEOUT
    """How long an unused model stays in the cache, as an ISO 8601 duration."""
    max_model_bytes: PositiveInt = MAX_MODEL_BYTES
    """The maximum size of one model, in bytes. It also applies when the cache is off."""

    def can_share(self, provisioner: str) -> bool:
        """Return whether a provisioner's volumes support `ReadWriteMany`."""
        if provisioner in self.catalog:
            return "ReadWriteMany" in self.catalog[provisioner]
        return provisioner in _SHARED_FILE_SYSTEMS


class BundleCacheOptions(StrictOptions):
    """The options of the cache of bundles and Python environments that each node keeps on its own disk."""

    enabled: bool = True
    """Whether nodes keep the cache. If not, each instance downloads its bundle and installs its environment."""
    host_path: Annotated[str, Field(pattern=r"^(/[\w-][\w.-]*){2,}$")] = "/var/lib/fnplane/bundles"
    """The cache's directory on each node. It must hold nothing else."""
    idle_timeout: Timeout = IDLE_TIMEOUT
    """How long an unused bundle or environment stays in the cache, as an ISO 8601 duration."""
    disk_reserve: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """The fraction of the cache's disk that downloads leave free. By default, a kubelet evicts pods below 15%."""


def _check_quantity(value: Any) -> str:
    if not re.fullmatch(_QUANTITY, str(value)):
        raise ValueError("must be a quantity, such as 250m, 2 or 512Mi")
    return str(value)


def _check_attributes(attributes: list[str]) -> list[str]:
    if unknown := [name for name in attributes if name not in _ATTRIBUTES]:
        raise ValueError(f"{unknown[0]} is not one of {', '.join(_ATTRIBUTES)}")
    if Isolation.HOST in attributes and Isolation.ACCOUNT in attributes:
        raise ValueError(f"{Isolation.HOST} and {Isolation.ACCOUNT} exclude each other")
    return attributes


Quantity = Annotated[
    str,
    BeforeValidator(_check_quantity),
    WithJsonSchema({"type": ["string", "number"], "pattern": _QUANTITY, "minimum": 0}),
]
Attributes = Annotated[
    list[str], AfterValidator(_check_attributes), WithJsonSchema({"type": "array", "items": {"enum": [*_ATTRIBUTES]}})
]


class Toleration(StrictOptions):
    """A Kubernetes toleration."""

    key: str = ""
    """The taint key to tolerate. An empty key requires the operator `Exists`, and matches every key."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """`Equal` tolerates a taint that matches `key` and `value`. `Exists` ignores the value."""
    value: str = ""
    """The taint value to tolerate."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    """The taint effect to tolerate. Empty matches every effect."""
    toleration_seconds: int | None = None
    """How many seconds a pod stays on a node with a `NoExecute` taint."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if not (self.key or self.operator == "Exists") or (self.operator == "Exists" and self.value):
            raise ValueError("a toleration has a key and a value, or the operator Exists and no value")
        if self.toleration_seconds is not None and self.effect != "NoExecute":
            raise ValueError("tolerationSeconds needs the effect NoExecute")
        return self


class ResourceAmounts(StrictOptions):
    """Amounts of CPU and memory."""

    cpu: Quantity | None = None
    """The amount of CPU, as a Kubernetes quantity such as `250m`."""
    memory: Quantity | None = None
    """The amount of memory, as a Kubernetes quantity such as `512Mi`."""


class ResourceRequirements(StrictOptions):
    """The resource requests and limits of a container."""

    requests: ResourceAmounts = ResourceAmounts(cpu="100m", memory="128Mi")
    """The resources that the container requests."""
    limits: ResourceAmounts = ResourceAmounts(memory="1Gi")
    """The most resources that the container may use."""

    @model_validator(mode="after")
    def _check_requests_within_limits(self) -> Self:
        for name, limit in self.limits:
            if limit and (parse_quantity(getattr(self.requests, name)) or 0) > (parse_quantity(limit) or 0):
                raise ValueError(f"requests.{name} is more than limits.{name}, which is {limit}")
        return self


class InstanceTypeExtras(StrictOptions):
    """What each instance of one type gets besides its GPUs, such as RDMA or SR-IOV devices."""

    resources: dict[str, Quantity] = Field(default_factory=dict)
    """Kubernetes extended resources that each instance's pod requests. The pod runs only on nodes that have them."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Annotations to add to the instance's pod."""
    capabilities: list[str] = Field(default_factory=list)
    """Linux capabilities to add to the instance's container."""


class NetworkOptions(StrictOptions):
    """The network policies that apply to instances."""

    cluster_network_cidrs: list[IPv4Network | IPv6Network] = Field(
        _PRIVATE_NETWORKS, alias="clusterNetworkCIDRs", validate_default=True
    )
    """The networks that instances may not reach. By default, the private address ranges.

    The cluster's DNS, the control plane, explicitly allowed hosts and whatever `customPolicies` allows stay reachable.
    """
    custom_policies: dict[VolumeName, dict[str, Any]] = Field(default_factory=dict)
    """The `spec` of each additional NetworkPolicy, by name."""


class ChartOptions(StrictOptions):
    """The cluster's limit on what Helm charts may contain.

    Each deployment requests a policy for validating its chart, in `helmValidationPolicy`. These options give the most
    permissive policy that this cluster accepts.
    """

    name: ChartPolicyName = ChartPolicyName.DEFAULT
    """The name of the most permissive Helm chart validation policy that a deployment may request on this cluster."""
    extra_kubernetes_types: ExtraTypes = Field(default_factory=list)
    """The additional Kubernetes object types that charts may create."""

    @property
    def policy(self) -> ChartPolicy:
        return ChartPolicy(name=self.name, extra_kubernetes_types=self.extra_kubernetes_types)


class ProfilingOptions(StrictOptions):
    """Which functions' pods are labelled for GPU profiling."""

    function_ids: list[UUID | Literal["*"]] = Field(default_factory=list)
    """The ids of the functions whose pods are labelled for GPU profiling. The item `*` stands for all functions."""


class PodOptions(StrictOptions):
    """The options for instances' pods."""

    tolerations: list[Toleration] = Field(default_factory=list)
    """Tolerations to add to instances' pods."""
    runtime_class_name: str | None = None
    """The RuntimeClass of instances' pods, such as `nvidia` on k3s. Pods that run in Kata Containers ignore it."""
    image_pull_policy: Literal["Always", "IfNotPresent"] = "Always"
    """The image pull policy. Unless it is `Always`, an account can run other accounts' cached private images."""
    scheduling_timeout: Duration = timedelta(seconds=10)
    """How long a function's pod may stay unschedulable before its instance fails and another cluster is tried."""
    enforce_shares: bool = True
    """Whether an instance's CPU, memory and storage are limited in proportion to its share of its node's GPUs."""
    node_reserve: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The fraction of each node's resources that is withheld from instances and left for daemon sets."""
    worker_resources: ResourceRequirements = ResourceRequirements()
    """The resources of the worker sidecar."""
    instance_types: dict[Annotated[str, Field(pattern=r"^NCP\.(CPU|GPU\.[\w-]+)_\d+x$")], InstanceTypeExtras] = Field(
        default_factory=dict
    )
    """Each instance type's extra pod resources, annotations and capabilities."""
    network_policy: NetworkOptions = NetworkOptions()
    """The network policies that apply to instances."""
    model_cache: ModelCacheOptions = ModelCacheOptions()
    """The options of model downloads and their cache."""
    bundle_cache: BundleCacheOptions = BundleCacheOptions()
    """The options of the nodes' caches of bundles and Python environments."""
    helm_validation_policy: ChartOptions = ChartOptions()
    """The most permissive Helm chart validation policy that a deployment may request on this cluster."""
    kai_scheduler: bool = False
    """Whether instances' pods are scheduled by the KAI scheduler."""
    checkpoints: bool = False
    """Whether to use NvSnap, which saves a checkpoint of a warmed-up pod and starts later pods from it."""
    restore_from: dict[UUID, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """For each function version id, the hash of the saved pod (an NvSnap checkpoint) that its pods start from.

    It has no effect unless `checkpoints` is on.
    """
    gpu_profiling: ProfilingOptions = ProfilingOptions()
    """Which functions' pods are labelled for GPU profiling."""
