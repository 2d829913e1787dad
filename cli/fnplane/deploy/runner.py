"""Runs a rollout's plan, and undoes it if the new version fails."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import assert_never
from uuid import UUID

from fnplane import client
from fnplane.deploy import steps
from fnplane.deploy.function_client import FunctionClient
from fnplane.deploy.goal import RolloutGoal
from fnplane.deploy.plan import RolloutOptions, plan_rollout, plan_undo
from fnplane.deploy.progress import ProgressReporter
from fnplane.deploy.state import NEW_VERSION_ID, FunctionState, RolloutStage
from fnplane.deploy.steps import Step
from fnplane.deploy.watcher import OUTAGE_ERRORS, NoCapacity, RolloutFailed, RolloutWatcher
from fnplane_contracts.secrets import SecretData


@dataclass(frozen=True)
class RolloutHooks:
    """The callbacks through which `fnplane deploy --watch` follows and interrupts a rollout."""

    is_superseded: Callable[[], bool] = lambda: False
    """Asked while the new version starts. If it returns true, the rollout fails and is undone."""
    on_registered: Callable[[client.Version], None] = lambda _: None


class RolloutRunner:
    """Runs one rollout (a deploy or a rollback).

    `version_id` is the id of the version that is being rolled out. For a new version it is a placeholder at first, and
    becomes the real id once the version is registered.
    """

    def __init__(
        self,
        function_client: FunctionClient,
        progress: ProgressReporter,
        goal: RolloutGoal,
        secrets: SecretData,
        hooks: RolloutHooks,
    ) -> None:
        self.version_id = goal.version.id
        self.completed_steps: list[Step] = []
        """The steps of the deploy or rollback that have run so far.

        They can differ from the original plan. If that plan finds no free GPUs and the user gave `--replace`, a new
        plan is made that takes GPUs from the old version.
        """
        self._client = function_client
        self._progress = progress
        self._watcher = RolloutWatcher(function_client, progress, hooks.is_superseded)
        self._hooks = hooks
        self._goal = goal
        self._secrets = secrets
        self._health_confirmed = False

    def run(self, before: FunctionState, options: RolloutOptions) -> None:
        """Run the steps of a deploy or rollback.

        If the version fails to start or the API rejects a step, try to restore the versions that served before. Then
        raise `RolloutFailed`, or `Forbidden` if the credential was refused.

        In some cases nothing is undone, and the original error is raised: if the version is not registered yet, if no
        remaining step waits for healthy instances, or if the error is an outage or a `Conflict`.

        The first attempt uses only spare GPUs. If there are too few and `options.replace` is set, a second attempt
        stops instances of the old version to free their GPUs.
        """
        try:
            try:
                self._run_steps(plan_rollout(before, self._goal, replace(options, replace=False)))
            except NoCapacity:
                if not options.replace:
                    raise
                now = self._observe(before)
                self._run_steps(plan_rollout(now, replace(self._goal, version=now.versions[self.version_id]), options))
        except (RolloutFailed, client.Invalid, client.Forbidden) as error:
            if self._health_confirmed or self.version_id == NEW_VERSION_ID:
                raise
            self._progress.print_line("That failed, so it is being undone.", "red")
            try:
                self._undo(before, only_lacks_room=isinstance(error, NoCapacity) and not options.replace)
            except (RolloutFailed, client.Error) as undo_error:
                self._progress.print_line(f"Undoing it failed too: {undo_error}", "red")
            if isinstance(error, client.Invalid):
                raise RolloutFailed(str(error)) from error
            raise

    def _undo(self, before: FunctionState, *, only_lacks_room: bool) -> None:
        """Undo a failed deploy or rollback, retrying if the control plane is briefly unavailable.

        The retries matter because the user has no way to resume an interrupted undo. Running the same command again
        would repeat the failed change, not finish undoing it.
        """
        target = replace(self._goal.version, id=self.version_id)

        def attempt() -> None:
            self._run_steps(plan_undo(before, self._observe(before), target, only_lacks_room=only_lacks_room))

        for pause in (1, 2, 4, 8):
            with suppress(*OUTAGE_ERRORS):
                return attempt()
            time.sleep(pause)
        return attempt()

    def _observe(self, before: FunctionState) -> FunctionState:
        return self._client.observe(extra_ids=[self.version_id, *before.versions])

    def _run_steps(self, planned: list[Step]) -> None:
        for index, step in enumerate(planned):
            self._health_confirmed = not any(isinstance(later, steps.WaitHealthy) for later in planned[index:])
            if isinstance(step, steps.SaveAnnotation):
                self._client.save_annotation(self._resolve_id(step.version), step.annotation)
            else:
                with self._progress.step(str(step)):
                    self._run_step(step)
            self.completed_steps.append(step)

    def _resolve_id(self, version: UUID) -> UUID:
        """Return a version's real id, given the id that a plan's step uses for it.

        A plan is made before its new version is registered, so it refers to that version by a placeholder id.
        """
        return self.version_id if version == NEW_VERSION_ID else version

    def _run_step(self, step: steps.VisibleStep) -> None:
        function_client, watcher = self._client, self._watcher
        if isinstance(step, steps.RegisterVersion):
            self.version_id = function_client.register(step.definition, self._secrets, step.annotation)
            self._hooks.on_registered(function_client.versions[self.version_id])
            return
        if isinstance(step, steps.SetTraffic):
            function_client.split({self._resolve_id(id): percent for id, percent in step.weights.items()})
            return
        watcher.skip_past_events(id := self._resolve_id(step.version))
        match step:
            case steps.UpdateSettings():
                function_client.update_settings(id, step.definition)
            case steps.Deploy():
                watcher.wait_undeployed(id)
                is_going_back = self._goal.stage is RolloutStage.RETURNING or id != self.version_id
                function_client.deploy(id, step.specs, keep_image=is_going_back)
            case steps.Resize():
                function_client.resize(id, step.specs)
            case steps.WaitHealthy():
                watcher.wait_healthy(id, step.needed, step.preferred)
            case steps.WaitForCapacity():
                watcher.wait_for_capacity(id)
            case steps.Undeploy():
                function_client.undeploy(id, graceful=step.graceful)
            case steps.KeepWarm():
                function_client.keep_warm(id, step.duration)
            case steps.WaitDrained():
                watcher.wait_drained(id, step.remaining)
            case _:
                assert_never(step)
