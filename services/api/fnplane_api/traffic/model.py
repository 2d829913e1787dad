"""The arithmetic of traffic weights."""

from collections.abc import Collection
from uuid import UUID

Weights = dict[UUID, int]
"""Each version's percentage of the calls. The values add up to 100, or the mapping is empty if there is no split."""


def shares(weights: Weights) -> Weights:
    return {id: weight for id, weight in weights.items() if weight}


def among(weights: Weights, versions: Collection[UUID]) -> Weights:
    """Return the weights of `versions` only, scaled in proportion so that they add up to 100.

    This gives the weight of deleted versions to the remaining ones. If those have no weight, the result is empty.
    """
    left = {id: weight for id, weight in weights.items() if id in versions}
    if not (total := sum(left.values())):
        return {}
    scaled = {id: weight * 100 // total for id, weight in left.items()}
    by_remainder = sorted(left, key=lambda id: -(left[id] * 100 % total))
    for id in by_remainder[: 100 - sum(scaled.values())]:
        scaled[id] += 1
    return scaled
