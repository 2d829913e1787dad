"""A function's traffic split: its stored record, and the arithmetic of its weights."""

from collections.abc import Collection
from uuid import UUID

from sqlmodel import Field

from fnplane_core.store import Record

Weights = dict[UUID, int]
"""Each version's percentage of the calls. The values add up to 100, or the mapping is empty if there is no split."""


def nonzero_weights(weights: Weights) -> Weights:
    return {id: weight for id, weight in weights.items() if weight}


def rescale_to(weights: Weights, versions: Collection[UUID]) -> Weights:
    """Drop the weights of versions that are not in `versions`, and scale the rest so that they add up to 100.

    This divides the traffic of deleted versions among the remaining versions, in proportion to their weights. If the
    remaining versions all have weight 0, the result is empty.
    """
    remaining = {id: weight for id, weight in weights.items() if id in versions}
    if not (total := sum(remaining.values())):
        return {}
    scaled = {id: weight * 100 // total for id, weight in remaining.items()}
    by_remainder = sorted(remaining, key=lambda id: -(remaining[id] * 100 % total))
    for id in by_remainder[: 100 - sum(scaled.values())]:
        scaled[id] += 1
    return scaled


class TrafficSplit(Record):
    """A function's traffic weights.

    Deleting a version does not update this record, so readers must call `restricted_to` with the existing versions.
    """

    table_name = "split"
    partition_key = ("function_id",)

    function_id: UUID
    weights: dict[UUID, int] = Field(default_factory=dict)
    previous: dict[UUID, int] | None = None
    """The weights that a rollback restores.

    None means that there is nothing to roll back to. An empty mapping means that a rollback removes the split.
    """

    def restricted_to(self, versions: Collection[UUID]) -> "TrafficSplit":
        """Return a copy of this traffic split that includes only the function versions in `versions`.

        The percentages of the versions that are left out are divided among the others, in proportion to their weights.
        If no remaining version has a weight above 0, `weights` becomes empty, which means no split.

        The weights that a rollback restores (`previous`) are restricted in the same way. If that leaves none above 0,
        `previous` becomes None, which means nothing to roll back to.
        """
        previous = self.previous and (rescale_to(self.previous, versions) or None)
        return self.changed(weights=rescale_to(self.weights, versions), previous=previous)
