"""The options that a Kubernetes cluster's administrator sets for instances' pods and for the model cache."""

import re
from datetime import timedelta
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from lightkube.utils.quantity import parse_quantity
from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from fnplane_core.charts import ChartPolicy, ExtraTypes, PolicyName
from fnplane_core.cluster_options import Option
from fnplane_core.kubernetes.model_options import ModelCacheOptions
from fnplane_core.wire import Duration
from fnplane_core.workloads import Isolation, VolumeName

TIME_SLICING = "TimeSlicingGPUEnabled"
PASSTHROUGH = "PassthroughGPUEnabled"
NVLINK = "NVLinkOptimized"

_PRIVATE = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"]
_QUANTITY = r"^(\d+(\.\d+)?|\.\d+)([KMGTPE]i|[mkMGTPE])?$"
_ATTRIBUTES = [*Isolation, TIME_SLICING, PASSTHROUGH, NVLINK]


def _quantity(given: Any) -> str:
    if not re.fullmatch(_QUANTITY, str(given)):
        raise ValueError("must be a quantity, such as 250m, 2 or 512Mi")
    return str(given)


def _attributes(given: list[str]) -> list[str]:
    if unknown := [name for name in given if name not in _ATTRIBUTES]:
        raise ValueError(f"{unknown[0]} is not one of {', '.join(_ATTRIBUTES)}")
    if Isolation.HOST in given and Isolation.ACCOUNT in given:
        raise ValueError(f"{Isolation.HOST} and {Isolation.ACCOUNT} exclude each other")
    return given


Quantity = Annotated[
    str, BeforeValidator(_quantity), WithJsonSchema({"type": ["string", "number"], "pattern": _QUANTITY, "minimum": 0})
]
Attributes = Annotated[
    list[str], AfterValidator(_attributes), WithJsonSchema({"type": "array", "items": {"enum": [*_ATTRIBUTES]}})
]


class Toleration(Option):
    """A Kubernetes toleration."""

    key: str = ""
    """The taint key to tolerate. Empty, with the operator `Exists`, it matches every taint."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint's value must equal `value`, or the key must only exist."""
    value: str = ""
    """The taint value to tolerate."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    """The taint effect to tolerate. Empty matches every effect."""
    toleration_seconds: int | None = None
    """How many seconds a pod stays on a node with a `NoExecute` taint."""

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if not (self.key or self.operator == "Exists") or (self.operator == "Exists" and self.value):
            raise ValueError("a toleration has a key and a value, or the operator Exists and no value")
        if self.toleration_seconds is not None and self.effect != "NoExecute":
            raise ValueError("tolerationSeconds needs the effect NoExecute")
        return self


class Amounts(Option):
    """Amounts of CPU and memory."""

    cpu: Quantity | None = None
    """The amount of CPU, as a Kubernetes quantity such as `250m`."""
    memory: Quantity | None = None
    """The amount of memory, as a Kubernetes quantity such as `512Mi`."""


class Resources(Option):
    """The resource requests and limits of a container."""

    requests: Amounts = Amounts(cpu="100m", memory="128Mi")
    """The resources that the container requests."""
    limits: Amounts = Amounts(memory="1Gi")
    """The most resources that the container may use."""

    @model_validator(mode="after")
    def _asks_within_its_limits(self) -> Self:
        for name, limit in self.limits:
            if limit and (parse_quantity(getattr(self.requests, name)) or 0) > (parse_quantity(limit) or 0):
                raise ValueError(f"requests.{name} is more than limits.{name}, which is {limit}")
        return self


class Extras(Option):
    """What each instance of one type gets besides its GPUs, such as RDMA or SR-IOV devices."""

    resources: dict[str, Quantity] = Field(default_factory=dict)
    """Extended resources to request. Only nodes that have them run this instance type."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Annotations to add to the instance's pod."""
    capabilities: list[str] = Field(default_factory=list)
    """Linux capabilities to add to the instance's container."""


class NetworkOptions(Option):
    """The network policies that apply to instances."""

    cluster_network_cidrs: list[IPv4Network | IPv6Network] = Field(
        _PRIVATE, alias="clusterNetworkCIDRs", validate_default=True
    )
    """The networks that instances may not reach. By default, the private address ranges."""
    custom_policies: dict[VolumeName, dict[str, Any]] = Field(default_factory=dict)
    """The `spec` of each additional NetworkPolicy, by name."""


class ChartOptions(Option):
    """The most permissive `helmValidationPolicy` that a deployment on this cluster may request."""

    name: PolicyName = PolicyName.DEFAULT
    """The most permissive set of rules that a chart may be validated against."""
    extra_kubernetes_types: ExtraTypes = Field(default_factory=list)
    """The additional Kubernetes object types that charts may create."""

    @property
    def policy(self) -> ChartPolicy:
        return ChartPolicy(name=self.name, extra_kubernetes_types=self.extra_kubernetes_types)


class Profiling(Option):
    """Which functions' pods are labelled for GPU profiling."""

    function_ids: list[UUID | Literal["*"]] = Field(default_factory=list)
    """The ids of the functions to profile, or `*` for all."""


class PodOptions(Option):
    """The options for instances' pods."""

    tolerations: list[Toleration] = Field(default_factory=list)
    """Tolerations to add to instances' pods."""
    runtime_class_name: str | None = None
    """The RuntimeClass of instances' pods, such as `nvidia` on k3s."""
    image_pull_policy: Literal["Always", "IfNotPresent"] = "Always"
    """The image pull policy. Unless it is `Always`, an account can run another's private image that a node has."""
    scheduling_timeout: Duration = timedelta(seconds=10)
    """How long a pod may be unschedulable before that is reported and another cluster is tried."""
    enforce_shares: bool = True
    """Whether each instance is limited to its share of its node's resources."""
    node_reserve: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The fraction of each node that is left to daemon sets, and is not part of any instance's share."""
    worker_resources: Resources = Resources()
    """The resources of the worker sidecar."""
    instance_types: dict[Annotated[str, Field(pattern=r"^NCP\.(CPU|GPU\.[\w-]+)_\d+x$")], Extras] = Field(
        default_factory=dict
    )
    """Additional resources, annotations and capabilities, by instance type name."""
    network_policy: NetworkOptions = NetworkOptions()
    """The network policies that apply to instances."""
    model_cache: ModelCacheOptions = ModelCacheOptions()
    """The options of model downloads and their cache."""
    helm_validation_policy: ChartOptions = ChartOptions()
    """The most permissive validation policy that a deployment may request."""
    kai_scheduler: bool = False
    """Whether instances' pods are scheduled by the KAI scheduler."""
    checkpoints: bool = False
    """Whether instances' pods use NvSnap's checkpoint and restore."""
    restore_from: dict[UUID, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """The hash of the NvSnap checkpoint to restore from, by function version id."""
    gpu_profiling: Profiling = Profiling()
    """Which functions' pods are labelled for GPU profiling."""
