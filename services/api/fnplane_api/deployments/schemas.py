"""Builds the deployment response from a stored version. The other deployment models are in `fnplane_contracts`."""

from datetime import datetime
from typing import Annotated, Any, Self
from uuid import UUID

from pydantic import ConfigDict, Field, model_validator

from fnplane_api.deployments.model import (
    Concurrency,
    GpuSpec,
    HealthInfo,
    MaxInstances,
    MinInstances,
    Policy,
    SpecFields,
    Timeout,
    Word,
)
from fnplane_api.store import Version
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.wire import Wire
from fnplane_core.workloads import Autoscaling


class NewSpec(SpecFields):
    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.min_instances > self.max_instances:
            raise ValueError("minInstances must not be more than maxInstances")
        if self.backend and self.clusters:
            raise ValueError("backend and clusters cannot both be given")
        return self


class NewDeployment(Wire):
    deployment_specifications: Annotated[list[NewSpec], Field(min_length=1, max_length=99)]
    """The kinds of instance to run, each with its own GPU, instance bounds and placement."""


class SpecPatch(Wire):
    min_instances: MinInstances | None = None
    """The minimum number of instances. 0 lets the deployment scale to zero."""
    max_instances: MaxInstances | None = None
    """The maximum number of instances."""
    scale_to_zero_after: Timeout | None = None
    """The idle time before the instance count falls to the minimum, as an ISO 8601 duration."""
    startup_timeout: Timeout | None = None
    """The time that an instance has to pass its first health check, as an ISO 8601 duration."""
    drain_timeout: Timeout | None = None
    """The time that a stopping instance has to finish its calls and exit, as an ISO 8601 duration."""
    autoscaling_configuration: Autoscaling | None = None
    """Custom scaling thresholds and factors. They apply to the whole deployment."""
    autoscaling_configuration_policy: Policy | None = None
    """Whether to scale by `autoscalingConfiguration` or by the platform's default policy."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.changes():
            raise ValueError("give minInstances, maxInstances or another field to change")
        return self

    def changes(self) -> dict[str, Any]:
        """Return the fields that this patch sets, by name."""
        return {name: value for name, value in self if value is not None}


class SpecReplacement(Wire):
    gpu_specification_id: UUID | None = None
    """The specification to change. It may be omitted if the deployment has only one."""
    min_instances: MinInstances
    """The minimum number of instances. 0 lets the deployment scale to zero."""
    max_instances: MaxInstances
    """The maximum number of instances."""
    max_request_concurrency: Concurrency | None = None
    """The maximum number of calls that one instance handles at once. By default, it is unchanged."""
    backend: Word | None = None
    """The cluster group. It must be the same as when the version was deployed."""
    clusters: list[Word] | None = None
    """The names of the clusters. They must be the same as when the version was deployed."""


class DeploymentReplacement(Wire):
    deployment_specifications: Annotated[list[SpecReplacement], Field(min_length=1)]
    """One entry for each of the deployment's GPU specifications."""


class DeploymentView(Wire):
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
    """When the version will be undeployed, if it is being kept warm."""
    created_at: datetime
    """When the version was deployed."""
    last_updated_at: datetime
    """When the deployment or its status last changed."""


class OneDeployment(Wire):
    deployment: DeploymentView
    """The deployment."""

    @classmethod
    def of(cls, version: Version) -> Self:
        deployment = version.deployment
        assert deployment
        return cls(
            deployment=DeploymentView(
                deployment_id=deployment.id,
                function_id=version.function_id,
                function_version_id=version.id,
                function_name=version.definition.name,
                nca_id=version.account,
                function_status=version.status,
                deployment_specifications=deployment.specs,
                health_info=deployment.health or None,
                warm_until=deployment.warm_until,
                created_at=deployment.created_at,
                last_updated_at=deployment.updated_at,
            )
        )


class DeploymentList(Wire):
    deployments: list[DeploymentView]
    """The account's deployments."""


class OneSpec(Wire):
    gpu_specification: GpuSpec
    """The GPU specification after the change."""
