"""Response models of the function routes. The request models are in `fnplane_contracts`."""

from datetime import datetime
from typing import Literal, Self
from uuid import UUID

from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.functions import BodyFormat, FunctionDefinition, FunctionHealth, FunctionType
from fnplane_contracts.base import ApiModel
from fnplane_contracts.fleet import InstanceView, WorkloadView
from fnplane_contracts.routing import FunctionStatus


class ActiveInstance(ApiModel):
    instance_id: str
    """The instance's id."""
    function_id: UUID
    """The function's id."""
    function_version_id: UUID
    """The version's id."""
    nca_id: str
    """The id of the account that owns the function."""
    instance_type: str
    """The instance's type."""
    gpu: str
    """The name of the instance's GPU."""
    backend: str
    """The cluster group (a named set of clusters) that the instance runs in."""
    location: str
    """The name of the cluster that the instance runs on."""
    instance_status: str
    """The instance's state: `STARTING`, `RUNNING` or `TERMINATING`. An unhealthy instance is shown as `STARTING`."""
    icms_request_id: UUID
    """The id of the GPU specification that the instance belongs to."""
    instance_created_at: datetime
    """When the instance was created."""
    instance_updated_at: datetime
    """When the instance's state last changed."""

    @classmethod
    def of(cls, workload: WorkloadView, instance: InstanceView) -> Self:
        launch, placement = workload.spec.launch.as_function(), workload.spec.placement
        return cls(
            instance_id=instance.id,
            function_id=launch.function_id,
            function_version_id=launch.id,
            nca_id=launch.account,
            instance_type=placement.instance_type,
            gpu=placement.gpu,
            backend=instance.backend,
            location=instance.location,
            instance_status=instance.shown_state,
            icms_request_id=workload.id,
            instance_created_at=instance.created_at,
            instance_updated_at=instance.updated_at,
        )


class FunctionView(FunctionDefinition):
    """A function version, as its owner sees it."""

    id: UUID
    """The function's id."""
    version_id: UUID
    """The version's id."""
    nca_id: str
    """The id of the account that owns the function."""
    status: FunctionStatus
    """The version's deployment status."""
    created_at: datetime
    """When the version was registered."""
    health_uri: str
    """The path of the health check, the same as `health.uri`."""
    secrets: list[str] | None = None
    """The names of the version's secrets. Their values are never returned.

    The names are included only in the response to registering the version, and when a caller with the scope
    `list_functions_details` gets a single version.
    """
    active_instances: list[ActiveInstance] | None = None
    """The version's instances.

    They are included only when a caller with the scope `list_functions_details` gets a single version.
    """

    @classmethod
    def of(
        cls, version: FunctionVersion, fleet: list[WorkloadView] | None = None, *, with_secrets: bool = False
    ) -> Self:
        assert version.definition.health
        instances = [
            ActiveInstance.of(workload, instance) for workload in fleet or () for instance in workload.instances
        ]
        return cls(
            **dict(version.definition.changed(annotations=None)),
            id=version.function_id,
            version_id=version.id,
            nca_id=version.account,
            status=version.status,
            created_at=version.created_at,
            health_uri=version.definition.health.uri,
            secrets=(version.secret_names or None) if with_secrets else None,
            active_instances=None if fleet is None else instances,
        )


class SharedFunctionView(ApiModel):
    """A function version, as an account other than its owner sees it."""

    # The fields are an allowlist, so a field that is added to versions stays hidden until it is added here.

    id: UUID
    """The function's id."""
    version_id: UUID
    """The version's id."""
    nca_id: str
    """The id of the account that owns the function."""
    name: str
    """The function's name."""
    description: str | None = None
    """A description of the function."""
    status: FunctionStatus
    """The version's deployment status."""
    function_type: FunctionType
    """The kind of function."""
    api_body_format: BodyFormat
    """The format of request bodies."""
    health: FunctionHealth
    """The version's health check."""
    health_uri: str
    """The path of the health check, the same as `health.uri`."""
    tags: list[str] | None = None
    """The version's tags."""
    created_at: datetime
    """When the version was registered."""
    owned_by_different_account: Literal[True]
    """Always true, because another account owns the function."""


def view_for(account: str, version: FunctionVersion) -> FunctionView | SharedFunctionView:
    """Return a `FunctionView` if `account` owns the version, and the restricted `SharedFunctionView` otherwise.

    Neither result includes the version's instances, secret names or annotations.
    """
    full_view = FunctionView.of(version)
    if version.account == account:
        return full_view
    return SharedFunctionView.model_validate(full_view.model_dump() | {"ownedByDifferentAccount": True})


class FunctionResponse(ApiModel):
    function: FunctionView | SharedFunctionView
    """The function version."""


class FunctionList(ApiModel):
    functions: list[FunctionView | SharedFunctionView]
    """One entry for each function version."""


class FunctionIds(ApiModel):
    function_ids: list[UUID]
    """The ids of the functions."""
