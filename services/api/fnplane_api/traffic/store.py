"""The stored record of a function's traffic split."""

from collections.abc import Collection
from uuid import UUID

from sqlmodel import Field

from fnplane_api.traffic import model
from fnplane_core.store import Record


class Split(Record):
    """A function's traffic weights.

    Deleting a version does not update this record, so readers must call `restricted_to` with the existing versions.
    """

    partition_key = ("function_id",)

    function_id: UUID
    weights: dict[UUID, int] = Field(default_factory=dict)
    previous: dict[UUID, int] | None = None
    """The weights to roll back to. None if there are none, and empty if the previous state was no split."""

    def among(self, versions: Collection[UUID]) -> "Split":
        """Return the split with the weight of all other versions redistributed to `versions`."""
        previous = self.previous and (model.among(self.previous, versions) or None)
        return self.changed(weights=model.among(self.weights, versions), previous=previous)
