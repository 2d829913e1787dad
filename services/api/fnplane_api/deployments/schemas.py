"""Requests and replies of the deployment routes."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Self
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
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.wire import Wire
from fnplane_core.workloads import Autoscaling

if TYPE_CHECKING:  # `fnplane deploy` checks files with these models, and should not wait for the store to load.
    from fnplane_api.store import Version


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


class SpecPatch(Wire):
    min_instances: MinInstances | None = None
    max_instances: MaxInstances | None = None
    scale_to_zero_after: Timeout | None = None
    startup_timeout: Timeout | None = None
    drain_timeout: Timeout | None = None
    autoscaling_configuration: Autoscaling | None = None
    autoscaling_configuration_policy: Policy | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.changes():
            raise ValueError("give minInstances, maxInstances or another field to change")
        return self

    def changes(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}


class SpecReplacement(Wire):
    gpu_specification_id: UUID | None = None
    min_instances: MinInstances
    max_instances: MaxInstances
    max_request_concurrency: Concurrency | None = None
    backend: Word | None = None
    clusters: list[Word] | None = None


class DeploymentReplacement(Wire):
    deployment_specifications: Annotated[list[SpecReplacement], Field(min_length=1)]


class DeploymentView(Wire):
    deployment_id: UUID
    function_id: UUID
    function_version_id: UUID
    function_name: str
    nca_id: str
    function_status: FunctionStatus
    deployment_specifications: list[GpuSpec]
    health_info: list[HealthInfo] | None = None
    warm_until: datetime | None = None
    created_at: datetime
    last_updated_at: datetime


class OneDeployment(Wire):
    deployment: DeploymentView

    @classmethod
    def of(cls, version: "Version") -> Self:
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


class OneSpec(Wire):
    gpu_specification: GpuSpec
