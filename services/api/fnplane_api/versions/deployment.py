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
    """A counter that increases with each change that must reach `icms`, the service that runs the instances.

    A background loop compares this number with the one in `icms`'s copy of the deployment. If that copy has a lower
    number, the loop sends the deployment to `icms` again.
    """
    specs: list[GpuSpec]
    created_at: datetime
    updated_at: datetime
    draining: bool = False
    """Whether the version was undeployed gracefully, and is still serving its queued and running calls."""
    warm_until: datetime | None = None
    """When the version will be undeployed. Until then it keeps an instance running, although it gets no traffic.

    An undeploy request with `keepWarm` sets this field. It is cleared if the traffic split gives the version calls
    again.
    """
    pins_per_cluster: bool = False
    """Whether each cluster gets an image pin of its own, because the control plane is set not to resolve tags."""
    health: list[HealthInfo] = Field(default_factory=list)
    failure: str | None = None
    """Why every instance is failing to start, or None if that is not the case.

    While this is set and no instance is connected, calls fail at once instead of waiting for an instance.
    """

    def with_warm_until(self, until: datetime | None) -> "Deployment":
        return self.changed(warm_until=until, generation=self.generation + 1)

    def min_instances_of(self, spec: GpuSpec) -> int:
        """Return the minimum instance count to apply to one GPU specification.

        This is normally the specification's `min_instances`. The exception is a deployment that was undeployed with
        `keepWarm`, which must keep one instance running until `warm_until`. If all of its specifications have a minimum
        of 0, the one with the lowest `preferred_order` gets a minimum of 1.
        """
        needs_warm_instance = self.warm_until and not any(other.min_instances for other in self.specs)
        return (
            1
            if needs_warm_instance and spec is min(self.specs, key=lambda other: other.preferred_order)
            else spec.min_instances
        )
