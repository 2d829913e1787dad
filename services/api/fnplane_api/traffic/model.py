from collections.abc import Collection
from uuid import UUID

Weights = dict[UUID, int]
"""Percentages that add up to 100, or nothing if there is no split."""


def shares(weights: Weights) -> Weights:
    return {id: weight for id, weight in weights.items() if weight}


def among(weights: Weights, versions: Collection[UUID]) -> Weights:
    """The weight of deleted versions goes to the others, in proportion. If those have none, there is no split."""
    left = {id: weight for id, weight in weights.items() if id in versions}
    if not (total := sum(left.values())):
        return {}
    scaled = {id: weight * 100 // total for id, weight in left.items()}
    by_remainder = sorted(left, key=lambda id: -(left[id] * 100 % total))
    for id in by_remainder[: 100 - sum(scaled.values())]:
        scaled[id] += 1
    return scaled
