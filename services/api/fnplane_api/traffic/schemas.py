"""Request and response models of the traffic routes."""

from typing import Annotated
from uuid import UUID

from pydantic import Field, field_validator

from fnplane_contracts.base import ApiModel, Integer


class NewSplit(ApiModel):
    weights: dict[UUID, Annotated[Integer, Field(ge=0, le=100)]]
    """The percentage of calls for each version, by version id. The values must add up to 100."""

    @field_validator("weights")
    @classmethod
    def _add_up(cls, weights: dict[UUID, int]) -> dict[UUID, int]:
        if (total := sum(weights.values())) != 100:
            raise ValueError(f"must add up to 100, and these make {total}")
        return weights


class SplitView(ApiModel):
    weights: dict[UUID, int]
    """The percentage of calls for each version, by version id. It is empty if there is no split."""
    previous: dict[UUID, int] | None = None
    """The weights that a rollback would restore, or null if there is nothing to roll back to."""
