"""Builds a rollout plan, omitting steps that would change nothing. This lets a second run resume the first."""

from datetime import timedelta

from fnplane.rollout.state import Function, Memo, Specs, Stage, Version, Weights, spec_differences
from fnplane.rollout.steps import Deploy, Drain, KeepWarm, Remember, Resize, Split, Step, Undeploy
from fnplane_core.clients.api import FunctionStatus


def at_least(specs: Specs, count: int) -> Specs:
    """Return `specs` with minimums that sum to `count`, as far as their maximums allow.

    Instances are added to the most preferred specification first, and taken from the least preferred first.
    """
    minimums, missing = [it.min_instances for it in specs], count - sum(it.min_instances for it in specs)
    for n in sorted(range(len(specs)), key=lambda n: specs[n].preferred_order, reverse=missing < 0):
        minimums[n] = max(0, min(specs[n].min_instances + missing, specs[n].max_instances))
        missing -= minimums[n] - specs[n].min_instances
    return [spec.changed(min_instances=minimum) for spec, minimum in zip(specs, minimums, strict=True)]


class Draft:
    """Collects a plan's steps, and tracks the state that the function will be in after them."""

    def __init__(self, function: Function) -> None:
        self.steps: list[Step] = []
        self._weights = {id: percent for id, percent in function.weights.items() if percent}
        self._memos = {id: version.memo for id, version in function.versions.items()}
        self._specs = {id: version.specs for id, version in function.versions.items() if version.is_deployed}

    def add(self, *steps: Step) -> None:
        self.steps += steps

    def split(self, weights: Weights) -> None:
        if weights != self._weights:
            self._weights = weights
            self.add(Split(weights))

    def remember(self, version: Version, memo: Memo) -> None:
        if memo.model_dump() != self._memos.get(version.id, memo).model_dump():
            self.add(Remember(version.id, memo))
        self._memos[version.id] = memo

    def settle(self, version: Version) -> None:
        """Clear the version's rollout stage and fallback."""
        self.remember(version, self._memos[version.id].settled())

    def run(self, version: Version, specs: Specs) -> None:
        """Deploy or resize the version, so that it runs with `specs`."""
        if version.id not in self._specs:
            if version.status is FunctionStatus.ERROR:
                self.add(Undeploy(version.id, graceful=False))
            self.add(Deploy(version.id, specs))
        elif spec_differences(self._specs[version.id], specs):
            self.add(Resize(version.id, specs))
        self._specs[version.id] = specs

    def dismiss(self, version: Version) -> None:
        """Mark the version as leaving, and save its specifications.

        Call this before reducing its bounds or traffic, so that a later run knows its original bounds and that it must
        go.
        """
        self.remember(version, version.memo.settled().changed(stage=Stage.LEAVING, specs=version.own_specs))

    def retire(self, version: Version, keep_warm: timedelta | None = None) -> None:
        """Undeploy and drain the version, or keep it warm for a time if `keep_warm` is set and it can take calls."""
        if keep_warm and version.status.takes_calls:
            self.run(version, version.own_specs)
            self.add(KeepWarm(version.id, keep_warm))
        else:
            self._specs.pop(version.id, None)
            # Do not wait for the queued calls of a version without instances, as they may never be served.
            self.add(Undeploy(version.id, graceful=version.status.takes_calls), Drain(version.id))
        self.settle(version)
