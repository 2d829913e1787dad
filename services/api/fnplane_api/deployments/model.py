"""The rules that derive a deployed version's status and health from its workloads."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any
from uuid import UUID

from pydantic import Field

from fnplane_core.charts import Chart, ChartPolicy, Values
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.clients.icms import WorkloadView
from fnplane_core.errors import Invalid
from fnplane_core.wire import Choice, Document, Duration, Integer
from fnplane_core.workloads import Autoscaling, Hardware, InstanceState, Mounts, Placement

ERROR_KEPT = timedelta(days=7)

MinInstances = Annotated[Integer, Field(ge=0, lt=2**31)]
MaxInstances = Annotated[Integer, Field(ge=1, lt=2**31)]
Concurrency = Annotated[Integer, Field(ge=1, le=16384)]
Timeout = Annotated[Duration, Field(ge=timedelta(seconds=1))]
Word = Annotated[str, Field(max_length=128)]


class Policy(Choice):
    """Whether a deployment scales by its own `autoscalingConfiguration`, or by the platform's default policy."""

    CUSTOM = "CUSTOM_CONFIGURATION"
    PLATFORM = "PLATFORM_CONFIGURATION"


class SpecFields(Document):
    """The fields of a GPU specification that the user sets."""

    gpu: Word
    """The name of the GPU, or `CPU` for none."""
    instance_type: Word
    """The instance type, which sets the number of GPUs that each instance has."""
    min_instances: MinInstances
    """The minimum number of instances. 0 lets the deployment scale to zero."""
    max_instances: MaxInstances
    """The maximum number of instances."""
    max_request_concurrency: Concurrency = 1
    """The maximum number of calls that one instance handles at once."""
    backend: Word | None = None
    """The cluster group to run in. By default, any. It cannot be combined with `clusters`."""
    clusters: list[Word] | None = None
    """The names of the clusters to run on. By default, any."""
    regions: list[Word] | None = None
    """The regions to run in. By default, any."""
    availability_zones: list[Word] | None = None
    """The availability zones to run in. A zone is a cluster's name. By default, any."""
    attributes: list[Word] | None = None
    """The attributes that a cluster must have."""
    volumes: Mounts | None = None
    """The cluster volumes to mount in each container."""
    configuration: Values | None = None
    """The values for the function's Helm chart."""
    helm_validation_policy: ChartPolicy | None = None
    """The policy that the function's Helm chart is validated against."""
    preferred_order: Annotated[Integer, Field(ge=1, le=99)] = 1
    """The order in which specifications are filled with instances, lowest first."""
    scale_to_zero_after: Timeout = timedelta(minutes=30)
    """The idle time before the instance count falls to the minimum, as an ISO 8601 duration."""
    startup_timeout: Timeout = timedelta(hours=1)
    """The time that an instance has to pass its first health check, as an ISO 8601 duration."""
    drain_timeout: Timeout = timedelta(minutes=2)
    """The time that a stopping instance has to finish its calls and exit, as an ISO 8601 duration."""
    autoscaling_configuration: Autoscaling | None = None
    """Custom scaling thresholds and factors. They apply to the whole deployment."""
    autoscaling_configuration_policy: Policy | None = None
    """Whether to scale by `autoscalingConfiguration` or by the platform's default policy."""


class GpuSpec(Hardware, SpecFields):
    """A GPU specification of a deployment, with the hardware of its instance type."""

    gpu_specification_id: UUID
    """The specification's id, which is also the id of its workload in `icms`."""
    image_registries: list[str] | None = None
    """The registries that the Helm chart's images referred to when the chart was validated."""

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
        return Placement.of_request(self, zones=self.availability_zones or [])


class HealthInfo(Document):
    """Why the instances of one GPU specification are failing."""

    icms_request_id: UUID
    """The id of the GPU specification."""
    gpu: str
    """The specification's GPU."""
    backend: str
    """The cluster group that the specification asks for, or empty for any."""
    instance_type: str
    """The specification's instance type."""
    error: str
    """Why its instances failed, or cannot be placed."""


class Deployment(Document):
    """The deployment of a function version, which is stored in the version's record."""

    id: UUID
    generation: int = 1
    """Increases whenever the deployment's workloads must be sent to `icms` again."""
    specs: list[GpuSpec]
    created_at: datetime
    updated_at: datetime
    draining: bool = False
    """Whether the version was undeployed gracefully, and is still serving its queued and running calls."""
    warm_until: datetime | None = None
    """If set, the version has no traffic share, but keeps an instance until it is undeployed at this time.

    The field is cleared if the version gets a traffic share again.
    """
    health: list[HealthInfo] = Field(default_factory=list)
    failure: str | None = None
    """The cause of failure, while every instance fails to start. Calls then fail at once instead of waiting."""

    def kept_warm(self, until: datetime | None) -> "Deployment":
        return self.changed(warm_until=until, generation=self.generation + 1)

    def minimum_of(self, spec: GpuSpec) -> int:
        """Return a specification's effective minimum.

        If a deployment is kept warm and all its minimums are 0, its most preferred specification has a minimum of 1.
        """
        lacks_one = self.warm_until and not any(it.min_instances for it in self.specs)
        return 1 if lacks_one and spec is min(self.specs, key=lambda it: it.preferred_order) else spec.min_instances


def with_one_policy(specs: list[GpuSpec]) -> list[GpuSpec]:
    """Return the specifications with one autoscaling configuration copied into all of them.

    A version is scaled as a whole, so a configuration given in one specification applies to all. Raise `Invalid` if two
    specifications give different ones.
    """
    given = [
        _configuration(spec.autoscaling_configuration_policy, spec.autoscaling_configuration)
        for spec in specs
        if spec.autoscaling_configuration_policy or spec.autoscaling_configuration
    ]
    if any(configuration != given[0] for configuration in given):
        raise Invalid("autoscalingConfiguration serves the whole deployment, so specifications must not differ in it.")
    return _configured(specs, given[0] if given else None)


def adjusted(specs: list[GpuSpec], changes: Mapping[UUID, Mapping[str, Any]]) -> list[GpuSpec]:
    """Return the specifications with `changes` applied, which holds new field values by specification id.

    An autoscaling change applies to every specification. Raise `Invalid` if a minimum would exceed its maximum.
    """
    configuration = specs[0].autoscaling_configuration
    for change in changes.values():
        configuration = _configuration(
            change.get("autoscaling_configuration_policy"), change.get("autoscaling_configuration", configuration)
        )
    specs = [spec.changed(**changes.get(spec.gpu_specification_id, {})) for spec in specs]
    if any(spec.min_instances > spec.max_instances for spec in specs):
        raise Invalid("minInstances must not be more than maxInstances.")
    return _configured(specs, configuration)


def _configuration(policy: Policy | None, configuration: Autoscaling | None) -> Autoscaling | None:
    if policy is Policy.CUSTOM and configuration is None:
        raise Invalid(f"autoscalingConfigurationPolicy: {policy} needs an autoscalingConfiguration.")
    return Autoscaling.of_request(configuration) if configuration and policy is not Policy.PLATFORM else None


def _configured(specs: list[GpuSpec], configuration: Autoscaling | None) -> list[GpuSpec]:
    policy = Policy.CUSTOM if configuration else Policy.PLATFORM
    return [
        spec.changed(autoscaling_configuration=configuration, autoscaling_configuration_policy=policy) for spec in specs
    ]


def first_status(specs: list[GpuSpec]) -> FunctionStatus:
    return FunctionStatus.DEPLOYING if any(spec.min_instances for spec in specs) else FunctionStatus.ACTIVE


def next_status(status: FunctionStatus, fleet: list[WorkloadView]) -> FunctionStatus:
    """Return the next status of a version that is deployed and not in ERROR.

    `workloads` must have one workload for each of the deployment's GPU specifications.
    """
    if all(workload.count(InstanceState.RUNNING) >= workload.spec.min_instances for workload in fleet):
        return FunctionStatus.ACTIVE
    wanted = [workload for workload in fleet if workload.wanted]
    if status is FunctionStatus.DEPLOYING:
        return FunctionStatus.ERROR if all(workload.all_failed for workload in wanted) else status
    if not all(workload.stalled for workload in wanted):
        return FunctionStatus.DEGRADING
    # A call may still start an instance of a specification that is scaled to zero.
    return status if status.takes_calls and len(wanted) < len(fleet) else FunctionStatus.DEGRADED


def health_of(fleet: list[WorkloadView]) -> list[HealthInfo]:
    return [
        HealthInfo(
            icms_request_id=workload.id,
            gpu=workload.spec.placement.gpu,
            backend=workload.spec.placement.backend or "",
            instance_type=workload.spec.placement.instance_type,
            error=str(workload.failure),
        )
        for workload in fleet
        if workload.failure
    ]


def failure_of(fleet: list[WorkloadView]) -> str | None:
    """Return the cause of failure if every specification has failed and none can start an instance.

    Return None while any specification is untried, because a waiting call makes the autoscaler spill over to it.
    """
    if fleet and all(workload.stalled and workload.all_failed for workload in fleet) and fleet[0].failure:
        return fleet[0].failure.cause
    return None
