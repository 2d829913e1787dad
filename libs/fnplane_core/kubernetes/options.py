"""What the operator of a Kubernetes cluster decides about its instances' pods."""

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
    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    toleration_seconds: int | None = None

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if not (self.key or self.operator == "Exists") or (self.operator == "Exists" and self.value):
            raise ValueError("a toleration has a key and a value, or the operator Exists and no value")
        if self.toleration_seconds is not None and self.effect != "NoExecute":
            raise ValueError("tolerationSeconds needs the effect NoExecute")
        return self


class Amounts(Option):
    cpu: Quantity | None = None
    memory: Quantity | None = None


class Resources(Option):
    requests: Amounts = Amounts(cpu="100m", memory="128Mi")
    limits: Amounts = Amounts(memory="1Gi")

    @model_validator(mode="after")
    def _asks_within_its_limits(self) -> Self:
        for name, limit in self.limits:
            if limit and (parse_quantity(getattr(self.requests, name)) or 0) > (parse_quantity(limit) or 0):
                raise ValueError(f"requests.{name} is more than limits.{name}, which is {limit}")
        return self


class Extras(Option):
    """What each instance of one type gets besides its GPUs, such as RDMA or SR-IOV devices."""

    resources: dict[str, Quantity] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    capabilities: list[str] = Field(default_factory=list)


class NetworkOptions(Option):
    cluster_network_cidrs: list[IPv4Network | IPv6Network] = Field(
        _PRIVATE, alias="clusterNetworkCIDRs", validate_default=True
    )
    custom_policies: dict[VolumeName, dict[str, Any]] = Field(default_factory=dict)
    """The `spec` of each further NetworkPolicy, by name."""


class ChartOptions(Option):
    """The most that a deployment's `helmValidationPolicy` may ask for."""

    name: PolicyName = PolicyName.DEFAULT
    extra_kubernetes_types: ExtraTypes = Field(default_factory=list)

    @property
    def policy(self) -> ChartPolicy:
        return ChartPolicy(name=self.name, extra_kubernetes_types=self.extra_kubernetes_types)


class Profiling(Option):
    function_ids: list[UUID | Literal["*"]] = Field(default_factory=list)


class PodOptions(Option):
    tolerations: list[Toleration] = Field(default_factory=list)
    runtime_class_name: str | None = None
    image_pull_policy: Literal["Always", "IfNotPresent"] = "Always"
    """Unless it is `Always`, an account can run another's private image once a node has it."""
    scheduling_timeout: Duration = timedelta(seconds=10)
    enforce_shares: bool = True
    node_reserve: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The part of each node that is left to daemon sets, and so to no instance's share."""
    worker_resources: Resources = Resources()
    instance_types: dict[Annotated[str, Field(pattern=r"^NCP\.(CPU|GPU\.[\w-]+)_\d+x$")], Extras] = Field(
        default_factory=dict
    )
    network_policy: NetworkOptions = NetworkOptions()
    model_cache: ModelCacheOptions = ModelCacheOptions()
    helm_validation_policy: ChartOptions = ChartOptions()
    kai_scheduler: bool = False
    checkpoints: bool = False
    restore_from: dict[UUID, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """The hash of NvSnap's checkpoint, by function version."""
    gpu_profiling: Profiling = Profiling()
