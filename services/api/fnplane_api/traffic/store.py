from collections.abc import Collection
from uuid import UUID

from sqlmodel import Field

from fnplane_api.traffic import model
from fnplane_core.store import Record


class Split(Record):
    """Deleting a version does not write here, so whoever reads a split asks for it `among` the versions that exist."""

    partition_key = ("function_id",)

    function_id: UUID
    weights: dict[UUID, int] = Field(default_factory=dict)
    previous: dict[UUID, int] | None = None
    """None if there is nothing to go back to. It is empty if there was no split before."""

    def among(self, versions: Collection[UUID]) -> "Split":
        previous = self.previous and (model.among(self.previous, versions) or None)
        return self.changed(weights=model.among(self.weights, versions), previous=previous)
