"""The arithmetic of traffic weights."""

from collections.abc import Collection
from uuid import UUID

Weights = dict[UUID, int]
"""Each version's percentage of the calls. The values add up to 100, or the mapping is empty if there is no split."""


def nonzero_weights(weights: Weights) -> Weights:
    return {id: weight for id, weight in weights.items() if weight}


def rescale_to(weights: Weights, versions: Collection[UUID]) -> Weights:
    """Return the weights of `versions` only, scaled in proportion so that they add up to 100.

    This gives the weight of deleted versions to the remaining ones. If those have no weight, the result is empty.
    """
    remaining = {id: weight for id, weight in weights.items() if id in versions}
    if not (total := sum(remaining.values())):
        return {}
    scaled = {id: weight * 100 // total for id, weight in remaining.items()}
    by_remainder = sorted(remaining, key=lambda id: -(remaining[id] * 100 % total))
    for id in by_remainder[: 100 - sum(scaled.values())]:
        scaled[id] += 1
    return scaled
