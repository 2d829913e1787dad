"""The models in which `icms` tells `api` whether many versions' instances are ready, and why not."""

from datetime import datetime
from uuid import UUID

from pydantic import Field

from fnplane_contracts.base import ApiModel, ExtensibleModel

MAX_VERSIONS = 200


class StartOutcome(ExtensibleModel):
    """How an instance's start ended."""

    time: datetime
    """When the instance became ready, or failed."""
    cause: str | None = None
    """Why the instance failed before it was ready. It is absent if the instance became ready."""


class Unschedulable(ApiModel):
    """Why no cluster can take an instance now."""

    reason: str
    """The reason, in words."""
    hopeless: bool = False
    """Whether no registered cluster could run the instance, even with all of its GPUs free."""
    clusters_silent: bool = False
    """Whether all the clusters that could run the instance have gone silent."""


class WorkloadReadiness(ApiModel):
    """The condition of the instances of one GPU specification of a deployment."""

    deployment_id: UUID
    """The deployment's id."""
    wanted: int = 0
    """The desired number of instances."""
    ready: int = 0
    """The number of instances that take calls. This and the next two counts leave out those on silent clusters."""
    starting: int = 0
    """The number of instances that have not been ready yet."""
    unhealthy: int = 0
    """The number of instances that were ready, and now fail their health check."""
    unreachable: int = 0
    """The number of instances that were ready when their cluster went silent."""
    silent_clusters: list[str] = Field(default_factory=list)
    """The names of the silent clusters that have instances."""
    detail: str | None = None
    """What one of the unhealthy or, failing that, starting instances is waiting for."""
    failure: str | None = None
    """Why one of the desired instances has failed, if its replacement is not ready yet."""
    last_start: StartOutcome | None = None
    """How the latest finished start went. It outlasts the instance."""
    unschedulable: Unschedulable | None = None
    """Why a missing instance cannot be placed or, if no instance is desired, why the first one could not be."""


class ReadinessRequest(ApiModel):
    version_ids: list[UUID] = Field(max_length=MAX_VERSIONS)
    """The ids of the function versions."""


class ReadinessResponse(ApiModel):
    versions: dict[UUID, list[WorkloadReadiness]]
    """The condition of each version's GPU specifications, by version id."""
