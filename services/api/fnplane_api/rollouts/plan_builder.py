"""Builds the list of steps for a rollout.

A traffic split, a state or a deployment that is already in effect gets no step. So a rollout can take over from one
that has not finished, without repeating its changes.
"""

from datetime import timedelta

from fnplane_api.rollouts.state import (
    FunctionState,
    Specs,
    VersionSettings,
    VersionState,
    Weights,
    differing_fields,
    differing_spec_fields,
)
from fnplane_api.rollouts.steps import (
    CancelKeepWarm,
    Deploy,
    KeepWarm,
    Resize,
    SaveState,
    SetTraffic,
    Step,
    Undeploy,
    UpdateSettings,
    WaitDrained,
)
from fnplane_api.versions.rollout_state import RolloutStage, RolloutState
from fnplane_contracts.routing import FunctionStatus


def with_total_minimum(specs: Specs, count: int) -> Specs:
    """Return a copy of a deployment's specifications whose `min_instances` values add up to `count`.

    To raise the sum, this function first adds instances to the most preferred specification, according to
    `preferred_order`. To lower the sum, it first takes instances from the least preferred one. No minimum is raised
    above its specification's `max_instances`, so the sum may end up below `count`.
    """
    minimums, missing = [spec.min_instances for spec in specs], count - sum(spec.min_instances for spec in specs)
    for n in sorted(range(len(specs)), key=lambda n: specs[n].preferred_order, reverse=missing < 0):
        minimums[n] = max(0, min(specs[n].min_instances + missing, specs[n].max_instances))
        missing -= minimums[n] - specs[n].min_instances
    return [spec.changed(min_instances=minimum) for spec, minimum in zip(specs, minimums, strict=True)]


class PlanBuilder:
    """Collects a plan's steps, and tracks the state that the function will be in after them."""

    def __init__(self, function: FunctionState) -> None:
        self.steps: list[Step] = []
        self._weights = {id: percent for id, percent in function.weights.items() if percent}
        self._states = {id: version.state for id, version in function.versions.items()}
        self._specs = {id: version.specs for id, version in function.versions.items() if version.is_deployed}
        self._kept_warm = {id for id, version in function.versions.items() if version.is_kept_warm}

    def add(self, *steps: Step) -> None:
        self.steps += steps

    def set_weights(self, weights: Weights) -> None:
        if weights != self._weights:
            self._weights = weights
            self.add(SetTraffic(weights))

    def save_state(self, version: VersionState, state: RolloutState) -> None:
        if state.model_dump() != self._states.get(version.id, state).model_dump():
            self.add(SaveState(version.id, state))
        self._states[version.id] = state

    def update_settings(self, version: VersionState, settings: VersionSettings) -> None:
        if differing_fields(version.settings, settings):
            self.add(UpdateSettings(version.id, settings))

    def finish_rollout(self, version: VersionState, **changes: object) -> None:
        """Plan to mark a version as no longer part of an unfinished rollout, with further `changes` to its state."""
        self.save_state(version, self._states[version.id].finished().changed(**changes))

    def ensure_deployed(self, version: VersionState, specs: Specs) -> None:
        """Add the steps, if any, that make the version run with the deployment specifications `specs`."""
        if version.id not in self._specs:
            if version.status is FunctionStatus.ERROR:
                self.add(Undeploy(version.id, graceful=False))
            self.add(Deploy(version.id, specs))
        elif differing_spec_fields(self._specs[version.id], specs):
            self.add(Resize(version.id, specs))
        self._specs[version.id] = specs
        if version.id in self._kept_warm:
            self._kept_warm.remove(version.id)
            self.add(CancelKeepWarm(version.id))

    def mark_leaving(self, version: VersionState) -> None:
        """Plan to record on the version that it is being taken out of service, with its deployment specifications.

        Call this before planning to reduce its instance counts or its traffic. A rollout that takes over from this one
        then learns the original counts, and that the version must still be removed.
        """
        self.save_state(
            version,
            version.state.finished().changed(stage=RolloutStage.LEAVING, specs=version.intended_specs),
        )

    def retire(self, version: VersionState, keep_warm: timedelta | None = None) -> None:
        """Plan to take a version out of service: undeploy it, and wait for its instances to stop.

        `keep_warm` is a duration for which to keep the version deployed instead, so that a rollback to it is fast. The
        control plane undeploys the version when that time is up. `keep_warm` is ignored for a version that cannot take
        calls.
        """
        if keep_warm and version.status.takes_calls:
            self.ensure_deployed(version, version.intended_specs)
            self.add(KeepWarm(version.id, keep_warm))
        else:
            self._specs.pop(version.id, None)
            # The queued calls of a version that cannot take calls may never be served, so they are not waited for.
            self.add(Undeploy(version.id, graceful=version.status.takes_calls), WaitDrained(version.id))
        self.finish_rollout(version)
