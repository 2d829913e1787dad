"""Builds the responses of the rollout routes. Their models are in `fnplane_contracts`."""

from fnplane_api.rollouts.model import Rollout
from fnplane_api.rollouts.steps import describe
from fnplane_contracts.api.rollouts import RolloutResponse, RolloutStatus, RolloutView


def view_of(rollout: Rollout) -> RolloutView:
    status = rollout.status
    if rollout.abandoned_by and rollout.can_be_undone:
        status = RolloutStatus.UNDOING
    elif rollout.wants_promotion and status is RolloutStatus.CANARY:
        status = RolloutStatus.RUNNING
    shown = {name: getattr(rollout, name) for name in RolloutView.model_fields.keys() & Rollout.model_fields.keys()}
    return RolloutView.model_validate(
        shown | {"status": status, "steps": rollout.steps_taken + describe(rollout.steps)}
    )


def response_of(rollout: Rollout) -> RolloutResponse:
    return RolloutResponse(rollout=view_of(rollout))
