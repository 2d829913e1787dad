"""The stored record of a function's traffic split."""

from collections.abc import Collection
from uuid import UUID

from sqlmodel import Field

from fnplane_api.versions import weights
from fnplane_core.store import Record


class TrafficSplit(Record):
    """A function's traffic weights.

    Deleting a version does not update this record, so readers must call `restricted_to` with the existing versions.
    """

    table_name = "split"
    partition_key = ("function_id",)

    function_id: UUID
    weights: dict[UUID, int] = Field(default_factory=dict)
    previous: dict[UUID, int] | None = None
    """The weights to roll back to. None if there are none, and empty if the previous state was no split."""

    def restricted_to(self, versions: Collection[UUID]) -> "TrafficSplit":
        """Return the split with the weight of all other versions redistributed to `versions`."""
        previous = self.previous and (weights.rescale_to(self.previous, versions) or None)
        return self.changed(weights=weights.rescale_to(self.weights, versions), previous=previous)
