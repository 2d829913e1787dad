"""The `NVCFBackend` custom resource, which configures a cluster's agent.

The kind, and every field that NVCF also has, use NVCF's names.
"""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from lightkube.generic_resource import create_namespaced_resource
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, WithJsonSchema, model_validator

from fnplane_contracts.base import Duration
from fnplane_contracts.cluster_options import Maintenance, StrictOptions, Volumes
from fnplane_contracts.errors import Invalid
from fnplane_contracts.hosts import is_exposed
from fnplane_core.net.egress import AllowedHosts
from fnplane_kube.objects import Object
from fnplane_kube.options import Attributes, PodOptions, ResourceAmounts, ResourceRequirements, Toleration
from fnplane_operator.ca_bundle import CaBundle

FORCED_ROLLOUT_ANNOTATION = "nvca.nvcf.nvidia.io/forcedRolloutAt"

_MAINTENANCE_GATES = {"CordonAndDrainMaintenance": Maintenance.DRAIN, "CordonMaintenance": Maintenance.CORDON}
_RESOURCE_LIMITS_GATE = "EnforceContainerFunctionResourceLimits"
_GPU_DISCOVERY_GATE = "DynamicGPUDiscovery"
_POD_OPTION_GATES = {"KAIScheduler": "kai_scheduler", "NvSnapCheckpointRestore": "checkpoints"}
_KNOWN_GATES = [_GPU_DISCOVERY_GATE, _RESOURCE_LIMITS_GATE, *_MAINTENANCE_GATES, *_POD_OPTION_GATES]

create_namespaced_resource("nvcf.nvidia.io", "v1", "NVCFBackend", "nvcfbackends")


class NVCFBackend(Object):
    """The custom resource that configures a cluster's agent, and whose status reports the agent's health."""

    api_version = "nvcf.nvidia.io/v1"

    spec: dict[str, Any] = Field(default_factory=dict)
    """The `NVCFBackend`'s specification, as raw JSON.

    The Kubernetes API server accepts any content here. The operator validates the specification, and reports any error
    in the object's status.
    """
    status: dict[str, Any] = Field(default_factory=dict)

    @property
    def applied_spec(self) -> dict[str, Any]:
        """The last specification that the operator accepted, which it copies into the status."""
        names = {field.alias for field in BackendSpec.model_fields.values()}
        return {name: value for name, value in self.status.items() if name in names}


def _from_go_duration(value: Any) -> Any:
    """Convert a Go duration in whole hours, minutes and seconds, such as `1h30m`, to ISO 8601.

    Return any other value unchanged.
    """
    parts = re.fullmatch(r"(?=.)(\d+h)?(\d+m)?(\d+s)?", str(value))
    return f"PT{value}" if parts else value


def _check_gates(gates: list[str]) -> list[str]:
    """Validate a list of feature gates, which are names that turn optional features on or, after a `-`, off.

    Raise `ValueError` if the list turns on an unknown feature, or turns off GPU discovery. Turning off an unknown
    feature is allowed, because a feature that fnplane lacks is off already.
    """
    for gate in gates:
        if gate == f"-{_GPU_DISCOVERY_GATE}":
            raise ValueError(f"{_GPU_DISCOVERY_GATE} cannot be switched off")
        if not gate.startswith("-") and gate not in _KNOWN_GATES:
            raise ValueError(f"{gate} is not one of {', '.join(_KNOWN_GATES)}")
    return gates


NonEmptyString = Annotated[str, Field(min_length=1)]
Url = Annotated[str, Field(pattern=r"^https?://[^/\s]+/?$")]
BusUrl = Annotated[str, Field(pattern=r"^(nats|tls)://\S+$")]
FeatureGates = Annotated[
    list[str],
    AfterValidator(_check_gates),
    WithJsonSchema({"type": "array", "items": {"pattern": f"^({'|'.join(_KNOWN_GATES)}|-.+)$", "type": "string"}}),
]
Period = Annotated[
    Duration,
    BeforeValidator(_from_go_duration),
    WithJsonSchema({"type": "string", "pattern": r"^(P[0-9.DTHMS]+|(\d+[hms])+)$"}),
]


class ImageConfig(StrictOptions):
    """The container image of the agent and its workers."""

    repository: NonEmptyString
    """The image repository of the agent and its workers."""
    tag: NonEmptyString | None = None
    """The image tag. By default, the `NVCFBackend` resource's `version`."""


class AccountConfig(StrictOptions):
    """The account that owns the cluster."""

    nca_id: str = Field("", alias="ncaID")
    """The id of the account that owns the cluster."""


class ClusterConfig(StrictOptions):
    """Identifies a registered cluster in `NVCFBackend`, the custom resource that configures its agent.

    Only the cluster's id and its attributes (labels such as `HostIsolation`) affect what the agent does. The other
    fields repeat values from the cluster's registration. They serve only as information for people, and as labels on
    metrics.
    """

    cluster_id: UUID = Field(alias="clusterID")
    cluster_name: str = ""
    cluster_group_id: str = Field("", alias="clusterGroupID")
    cloud_provider: str = ""
    region: str = ""
    attributes: Attributes = Field(default_factory=list)


class IcmsConfig(StrictOptions):
    """The addresses at which the agent and its workers reach the control plane."""

    icms_service_url: Url = Field(alias="icmsServiceURL")
    """The URL of the control plane."""
    ess_service_url: Url | None = Field(None, alias="essServiceURL")
    """The URL of `ess`, if it has its own address."""
    tasks_service_url: Url | None = Field(None, alias="tasksServiceURL")
    """The URL of `tasks`, if it has its own address."""


class MiniService(StrictOptions):
    """The options for instances that are Helm charts, which NVCF calls mini services."""

    reval_service_url: Url | None = Field(None, alias="helmReValServiceURL")
    """The URL of `reval`, which renders charts. Defaults to the control plane's URL."""


class AgentOptions(StrictOptions):
    """The agent's options that can be set as Helm chart values as well as in the `NVCFBackend` resource."""

    worker_degradation_period: Period = timedelta(minutes=30)
    """How long a once-healthy instance may stay unhealthy before termination."""
    allowed_hosts: AllowedHosts = ()
    """Private hosts and networks that tenants' pods, downloads and telemetry may reach."""
    debug_routes: bool = False
    """Whether the agent serves its `/debug` routes."""
    resources: ResourceRequirements = ResourceRequirements(requests=ResourceAmounts(cpu="100m", memory="192Mi"))
    """The resource requests and limits of the agent's pod."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The node selector of the agent's pod."""
    tolerations: list[Toleration] = Field(default_factory=list)
    """The tolerations of the agent's pod."""
    volumes: Volumes = Field(default_factory=list)
    """The volumes that deployments may mount."""
    workload: PodOptions = PodOptions()
    """The options for the pods that run functions and tasks."""


class AgentConfig(AgentOptions):
    """All of the agent's options.

    Besides those inherited from `AgentOptions`, there are options for connecting to the control plane and for pulling
    the agent's image.
    """

    nats_url: BusUrl | None = Field(None, alias="natsURL")
    """The URL of the message bus. By default, the one that the control plane advertises."""
    ca_bundle: CaBundle | None = None
    """The certificate authorities that the agent and its workers trust, in PEM."""
    allow_plaintext: bool = False
    """Whether `http://` and `nats://` addresses are allowed."""
    image_pull_secrets: list[NonEmptyString] = Field(default_factory=list)
    """The names of the Secrets for pulling the image of the agent and its workers."""


class FeatureGate(StrictOptions):
    """The optional features that are turned on or off, under NVCF's names for them."""

    values: FeatureGates = Field(default_factory=list)
    """The feature gates to turn on or, with a leading `-`, off."""

    def is_on(self, gate: str, *, by_default: bool = False) -> bool:
        """Return whether the agent's optional feature named `gate` is on.

        `values` lists a feature's name to turn it on, or the name after a `-` to turn it off. If both are listed, the
        feature is off. If neither is, the result is `by_default`.
        """
        return f"-{gate}" not in self.values and (by_default or gate in self.values)


class BackendSpec(StrictOptions):
    """The validated specification of an `NVCFBackend`."""

    version: NonEmptyString
    nvca_image_config: ImageConfig
    cluster_source: Literal["self-hosted", "self-managed"] = "self-hosted"
    account_config: AccountConfig = AccountConfig()
    cluster_config: ClusterConfig
    icms_config: IcmsConfig
    mini_service: MiniService = MiniService()
    agent_config: AgentConfig = AgentConfig()
    feature_gate: FeatureGate = FeatureGate()

    @model_validator(mode="after")
    def _check_encrypted(self) -> Self:
        """Reject a URL that would carry credentials over the network unencrypted, unless plaintext is allowed."""
        config = self.agent_config
        urls = [*self.icms_config.model_dump().values(), self.mini_service.reval_service_url, config.nats_url]
        if not config.allow_plaintext and (exposed := next(filter(is_exposed, filter(None, urls)), None)):
            redacted = re.sub(r"//.*@", "//", exposed)
            raise ValueError(f"credentials would go to {redacted} in clear. Use TLS, or agentConfig.allowPlaintext")
        return self

    @property
    def image(self) -> str:
        return f"{self.nvca_image_config.repository}:{self.nvca_image_config.tag or self.version}"

    @property
    def maintenance(self) -> Maintenance:
        return next(
            (mode for gate, mode in _MAINTENANCE_GATES.items() if self.feature_gate.is_on(gate)), Maintenance.NONE
        )

    @property
    def pod_options(self) -> PodOptions:
        """The options for function and task pods, with the changes that the cluster's feature gates make to them."""
        enabled = {option: True for gate, option in _POD_OPTION_GATES.items() if self.feature_gate.is_on(gate)}
        options = self.agent_config.workload.changed(**enabled)
        return (
            options
            if self.feature_gate.is_on(_RESOURCE_LIMITS_GATE, by_default=True)
            else options.changed(enforce_shares=False)
        )


def effective_spec(raw_spec: dict[str, Any]) -> BackendSpec:
    """Parse an `NVCFBackend` resource's `spec`, after merging its `overrides` field into its other fields.

    Raise `Invalid`, naming the bad field, if the result is not valid.
    """
    base = dict(raw_spec)
    overrides = base.pop("overrides", None) or {}
    try:
        return BackendSpec.model_validate(_deep_merge(base, overrides))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(["spec", *map(str, first["loc"])])
        raise Invalid(f"{field}: {first['msg'].removeprefix('Value error, ')}") from None


def _deep_merge(base: Any, overrides: Any) -> Any:
    """Return `base` with `overrides` applied. Objects are merged recursively, and any other value is replaced."""
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {name: _deep_merge(base.get(name), value) for name, value in overrides.items()}
