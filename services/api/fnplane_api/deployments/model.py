"""A deployment, and the rules by which its status follows its instances."""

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
    CUSTOM = "CUSTOM_CONFIGURATION"
    PLATFORM = "PLATFORM_CONFIGURATION"


class SpecFields(Document):
    """What a user says in a GPU specification."""

    gpu: Word
    instance_type: Word
    min_instances: MinInstances
    max_instances: MaxInstances
    max_request_concurrency: Concurrency = 1
    backend: Word | None = None
    clusters: list[Word] | None = None
    regions: list[Word] | None = None
    availability_zones: list[Word] | None = None
    attributes: list[Word] | None = None
    volumes: Mounts | None = None
    configuration: Values | None = None
    helm_validation_policy: ChartPolicy | None = None
    preferred_order: Annotated[Integer, Field(ge=1, le=99)] = 1
    scale_to_zero_after: Timeout = timedelta(minutes=30)
    startup_timeout: Timeout = timedelta(hours=1)
    drain_timeout: Timeout = timedelta(minutes=2)
    autoscaling_configuration: Autoscaling | None = None
    autoscaling_configuration_policy: Policy | None = None


class GpuSpec(Hardware, SpecFields):
    """Its id is also that of its workload in `icms`."""

    gpu_specification_id: UUID
    image_registries: list[str] | None = None
    """Those that a chart's images named when it was validated."""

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
    icms_request_id: UUID
    gpu: str
    backend: str
    instance_type: str
    error: str


class Deployment(Document):
    id: UUID
    generation: int = 1
    specs: list[GpuSpec]
    created_at: datetime
    updated_at: datetime
    draining: bool = False
    warm_until: datetime | None = None
    """It has no traffic, and keeps an instance until it is undeployed at this time. Traffic that returns ends that."""
    health: list[HealthInfo] = Field(default_factory=list)
    failure: str | None = None
    """Set while calls should fail at once, because every instance fails to start."""

    def kept_warm(self, until: datetime | None) -> "Deployment":
        return self.changed(warm_until=until, generation=self.generation + 1)

    def minimum_of(self, spec: GpuSpec) -> int:
        lacks_one = self.warm_until and not any(it.min_instances for it in self.specs)
        return 1 if lacks_one and spec is min(self.specs, key=lambda it: it.preferred_order) else spec.min_instances


def with_one_policy(specs: list[GpuSpec]) -> list[GpuSpec]:
    """A version is scaled as a whole, so the policy given in one specification goes into all."""
    given = [
        _configuration(spec.autoscaling_configuration_policy, spec.autoscaling_configuration)
        for spec in specs
        if spec.autoscaling_configuration_policy or spec.autoscaling_configuration
    ]
    if any(configuration != given[0] for configuration in given):
        raise Invalid("autoscalingConfiguration serves the whole deployment, so specifications must not differ in it.")
    return _configured(specs, given[0] if given else None)


def adjusted(specs: list[GpuSpec], changes: Mapping[UUID, Mapping[str, Any]]) -> list[GpuSpec]:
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
    """For a version that is deployed and not in error. `fleet` has a workload for each of its specifications."""
    if all(workload.count(InstanceState.RUNNING) >= workload.spec.min_instances for workload in fleet):
        return FunctionStatus.ACTIVE
    wanted = [workload for workload in fleet if workload.wanted]
    if status is FunctionStatus.DEPLOYING:
        return FunctionStatus.ERROR if all(workload.all_failed for workload in wanted) else status
    if not all(workload.stalled for workload in wanted):
        return FunctionStatus.DEGRADING
    # A specification at zero may still be woken by a call.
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
    """None while any specification is untried, since a waiting call makes the autoscaler spill to it."""
    if fleet and all(workload.stalled and workload.all_failed for workload in fleet) and fleet[0].failure:
        return fleet[0].failure.cause
    return None
