"""The stored state of a function version's deployment."""

from datetime import datetime
from uuid import UUID

from pydantic import Field

from fnplane_contracts.api.deployments import GpuSpec, HealthInfo
from fnplane_contracts.base import ExtensibleModel


class Deployment(ExtensibleModel):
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

    def with_warm_until(self, until: datetime | None) -> "Deployment":
        return self.changed(warm_until=until, generation=self.generation + 1)

    def min_instances_of(self, spec: GpuSpec) -> int:
        """Return a specification's effective minimum.

        If a deployment is kept warm and all its minimums are 0, its most preferred specification has a minimum of 1.
        """
        needs_warm_instance = self.warm_until and not any(other.min_instances for other in self.specs)
        return (
            1
            if needs_warm_instance and spec is min(self.specs, key=lambda other: other.preferred_order)
            else spec.min_instances
        )
