"""Request and response models of deployments, and the rules for changing their GPU specifications."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Self
from uuid import UUID

from pydantic import ConfigDict, Field, model_validator

from fnplane_contracts.base import ApiModel, ExtensibleModel, Integer, optional_fields
from fnplane_contracts.charts import Chart, ChartPolicy, Values
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.errors import Invalid
from fnplane_contracts.launches import InstanceSettings
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.workloads import (
    Autoscaling,
    Hardware,
    MaxInstances,
    MinInstances,
    Mounts,
    Placement,
    ScalingSettings,
)

Concurrency = Annotated[Integer, Field(ge=1, le=16384)]
ShortString = Annotated[str, Field(max_length=128)]


class AutoscalingPolicy(CaseInsensitiveEnum):
    """Whether a deployment scales by its own `autoscalingConfiguration`, or by the platform's default policy."""

    CUSTOM = "CUSTOM_CONFIGURATION"
    PLATFORM = "PLATFORM_CONFIGURATION"


class FixedSpecFields(ExtensibleModel):
    """The fields of a deployment's GPU specification that a `PATCH` request cannot change."""

    gpu: ShortString
    """The name of the GPU, or `CPU` for none."""
    instance_type: ShortString
    """The instance type, which sets the number of GPUs that each instance has."""
    max_request_concurrency: Concurrency = 1
    """The maximum number of calls that one instance handles at once."""
    backend: ShortString | None = None
    """The name of the cluster group (a named set of clusters) to run in.

    By default, any group may be used. This field cannot be combined with `clusters`.
    """
    clusters: list[ShortString] | None = None
    """The names of the clusters to run on. By default, any."""
    regions: list[ShortString] | None = None
    """The regions to run in. By default, any."""
    availability_zones: list[ShortString] | None = None
    """The availability zones to run in. fnplane treats each cluster as one zone, so these are cluster names.

    By default, any zone may be used.
    """
    attributes: list[ShortString] | None = None
    """The attributes (labels such as `HostIsolation`) that a cluster must have to run these instances."""
    volumes: Mounts | None = None
    """The cluster volumes to mount in each container."""
    configuration: Values | None = None
    """The values for the function's Helm chart."""
    helm_validation_policy: ChartPolicy | None = None
    """The policy that the function's Helm chart is validated against."""
    preferred_order: Annotated[Integer, Field(ge=1, le=99)] = 1
    """This GPU specification's rank among those of its deployment.

    When the deployment scales up, specifications with lower numbers get new instances first.
    """


class AdjustableSpecFields(InstanceSettings, ScalingSettings):
    """The fields of a GPU specification that a patch can change while the version is deployed."""

    autoscaling_configuration: Autoscaling | None = None
    """Custom rules for when to add or remove instances, and how many.

    The rules apply to the whole deployment, not only to this GPU specification.
    """
    autoscaling_configuration_policy: AutoscalingPolicy | None = None
    """Whether to scale by `autoscalingConfiguration` or by the platform's default policy.

    Choosing `PLATFORM_CONFIGURATION` discards any `autoscalingConfiguration`.
    """


class GpuSpecFields(AdjustableSpecFields, FixedSpecFields):
    """The fields of a GPU specification that the user sets."""


class GpuSpec(Hardware, GpuSpecFields):
    """A GPU specification of a deployment, with the hardware of its instance type."""

    gpu_specification_id: UUID
    """The GPU specification's id. `icms` uses the same id for the specification's group of instances."""
    image_registries: list[str] | None = None
    """The registries that host the Helm chart's images, as found when the chart was validated."""

    def chart(self, url: str, service_name: str | None) -> Chart:
        return Chart(
            url=url,
            service_name=service_name,
            configuration=self.configuration or {},
            policy=self.helm_validation_policy or ChartPolicy(),
            registries=self.image_registries or [],
        )

    @property
    def placement(self) -> Placement:
        return Placement.from_request(self, zones=self.availability_zones or [])


class HealthInfo(ExtensibleModel):
    """Why the instances of one GPU specification are failing."""

    icms_request_id: UUID
    """The id of the failing GPU specification. The field's name comes from NVCF."""
    gpu: str
    """The GPU type that the failing GPU specification asks for."""
    backend: str
    """The cluster group that the failing GPU specification asks for. Empty if any group will do."""
    instance_type: str
    """The instance type that the failing GPU specification asks for."""
    error: str
    """Why the specification's instances failed, or why no cluster can take them."""


class NewGpuSpec(GpuSpecFields):
    """A GPU specification in a request to deploy."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.min_instances > self.max_instances:
            raise ValueError("minInstances must not be more than maxInstances")
        if self.backend and self.clusters:
            raise ValueError("backend and clusters cannot both be given")
        return self


class NewDeployment(ApiModel):
    """A request to deploy a function version."""

    deployment_specifications: Annotated[list[NewGpuSpec], Field(min_length=1, max_length=99)]
    """The kinds of instance to run.

    Each entry gives a GPU, the minimum and maximum instance counts, and the clusters that may be used.
    """


class GpuSpecPatch(optional_fields(AdjustableSpecFields)):  # type: ignore[misc] # The base class is generated.
    """A change to a GPU specification. A field that is omitted keeps its value."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.changes():
            raise ValueError("give minInstances, maxInstances or another field to change")
        return self

    def changes(self) -> dict[str, Any]:
        """Return the fields that this patch sets, by name."""
        return {name: value for name, value in self if value is not None}


class GpuSpecReplacement(ApiModel):
    """The new minimum and maximum instance counts and the new concurrency of one GPU specification."""

    gpu_specification_id: UUID | None = None
    """The specification to change. It may be omitted if the deployment has only one."""
    min_instances: MinInstances
    """The minimum number of instances. 0 lets the deployment scale to zero."""
    max_instances: MaxInstances
    """The maximum number of instances."""
    max_request_concurrency: Concurrency | None = None
    """The maximum number of calls that one instance handles at once. By default, it is unchanged."""
    backend: ShortString | None = None
    """The cluster group (a named set of clusters) to run in.

    This request cannot change the group. If the specification was deployed with a group, the request must repeat it.
    Otherwise the request must omit this field.
    """
    clusters: list[ShortString] | None = None
    """The names of the clusters to run on.

    This request cannot change them. If the specification was deployed with cluster names, the request must repeat them.
    Otherwise the request must omit this field.
    """


class DeploymentReplacement(ApiModel):
    """A request to change all of a deployment's GPU specifications at once."""

    deployment_specifications: Annotated[list[GpuSpecReplacement], Field(min_length=1)]
    """One entry for each of the deployment's GPU specifications."""


class DeploymentView(ApiModel):
    """The deployment of a function version, with its status."""

    deployment_id: UUID
    """The deployment's id."""
    function_id: UUID
    """The function's id."""
    function_version_id: UUID
    """The id of the deployed version."""
    function_name: str
    """The function's name."""
    nca_id: str
    """The id of the account that owns the function."""
    function_status: FunctionStatus
    """The version's status."""
    deployment_specifications: list[GpuSpec]
    """The deployment's GPU specifications."""
    health_info: list[HealthInfo] | None = None
    """Why instances are failing, with one entry for each affected GPU specification."""
    warm_until: datetime | None = None
    """When the version will be undeployed.

    This is set only after an undeploy request with `keepWarm`, which keeps an instance running until this time.
    """
    created_at: datetime
    """When the version was deployed."""
    last_updated_at: datetime
    """When the deployment or its status last changed."""


class DeploymentList(ApiModel):
    """A list of deployments."""

    deployments: list[DeploymentView]
    """The account's deployments."""


class GpuSpecResponse(ApiModel):
    """The response to changing a GPU specification."""

    gpu_specification: GpuSpec
    """The GPU specification after the change."""


def with_shared_autoscaling(specs: list[GpuSpec]) -> list[GpuSpec]:
    """Return a deployment's GPU specifications, all with the same autoscaling configuration.

    A deployment is scaled as a whole, so a configuration that is given in one specification is copied into the others.
    Raise `Invalid` if two specifications give different configurations.
    """
    configurations = [
        _resolve_autoscaling(spec.autoscaling_configuration_policy, spec.autoscaling_configuration)
        for spec in specs
        if spec.autoscaling_configuration_policy or spec.autoscaling_configuration
    ]
    if any(configuration != configurations[0] for configuration in configurations):
        raise Invalid("autoscalingConfiguration serves the whole deployment, so specifications must not differ in it.")
    return _with_autoscaling(specs, configurations[0] if configurations else None)


def with_spec_changes(specs: list[GpuSpec], changes: Mapping[UUID, Mapping[str, Any]]) -> list[GpuSpec]:
    """Return the GPU specifications with `changes` applied.

    `changes` maps a specification's id to its new field values. A change to `autoscalingConfiguration` or
    `autoscalingConfigurationPolicy` applies to every specification. Raise `Invalid` if a specification's `minInstances`
    would exceed its `maxInstances`.
    """
    configuration = specs[0].autoscaling_configuration
    for change in changes.values():
        configuration = _resolve_autoscaling(
            change.get("autoscaling_configuration_policy"), change.get("autoscaling_configuration", configuration)
        )
    specs = [spec.changed(**changes.get(spec.gpu_specification_id, {})) for spec in specs]
    if any(spec.min_instances > spec.max_instances for spec in specs):
        raise Invalid("minInstances must not be more than maxInstances.")
    return _with_autoscaling(specs, configuration)


def _resolve_autoscaling(policy: AutoscalingPolicy | None, configuration: Autoscaling | None) -> Autoscaling | None:
    if policy is AutoscalingPolicy.CUSTOM and configuration is None:
        raise Invalid(f"autoscalingConfigurationPolicy: {policy} needs an autoscalingConfiguration.")
    return (
        Autoscaling.from_request(configuration) if configuration and policy is not AutoscalingPolicy.PLATFORM else None
    )


def _with_autoscaling(specs: list[GpuSpec], configuration: Autoscaling | None) -> list[GpuSpec]:
    policy = AutoscalingPolicy.CUSTOM if configuration else AutoscalingPolicy.PLATFORM
    return [
        spec.changed(autoscaling_configuration=configuration, autoscaling_configuration_policy=policy) for spec in specs
    ]
