"""Runs a rollout's plan, and undoes it if the new version fails."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import assert_never
from uuid import UUID

from fnplane import client
from fnplane.rollout import steps
from fnplane.rollout.goal import Goal
from fnplane.rollout.plan import Manner, plan, undo
from fnplane.rollout.progress import Progress
from fnplane.rollout.remote import Remote
from fnplane.rollout.state import NEW, Function
from fnplane.rollout.steps import Step
from fnplane.rollout.watch import OUTAGES, Failed, NoRoom, Watch
from fnplane_core.clients.ess import SecretData


class Runner:
    """Runs one rollout. `version_id` is the goal's version, and gets its real id once a new version is registered."""

    def __init__(self, remote: Remote, progress: Progress, goal: Goal, secrets: SecretData) -> None:
        self.version_id = goal.version.id
        self._remote = remote
        self._progress = progress
        self._watch = Watch(remote, progress)
        self._goal = goal
        self._secrets = secrets
        self._is_proven = False

    def roll(self, before: Function, manner: Manner) -> None:
        """Run the rollout. If it fails, restore what served before, and then raise `RolloutFailed`.

        The `replace` option takes effect only after an attempt without it has found no room.
        """
        try:
            try:
                self._run(plan(before, self._goal, replace(manner, replace=False)))
            except NoRoom:
                if not manner.replace:
                    raise
                now = self._observe(before)
                self._run(plan(now, replace(self._goal, version=now.versions[self.version_id]), manner))
        except (Failed, client.Invalid, client.Forbidden) as error:
            if self._is_proven or self.version_id == NEW:
                raise
            self._progress.tell("That failed, so it is being undone.", "red")
            try:
                self._undo(before, only_lacks_room=isinstance(error, NoRoom) and not manner.replace)
            except (Failed, client.Error) as another:
                self._progress.tell(f"Undoing it failed too: {another}", "red")
            if isinstance(error, client.Invalid):
                raise Failed(str(error)) from error
            raise

    def _undo(self, before: Function, *, only_lacks_room: bool) -> None:
        """Undo the rollout, retrying through a short outage, because running the command again would not undo it."""
        target = replace(self._goal.version, id=self.version_id)

        def attempt() -> None:
            self._run(undo(before, self._observe(before), target, only_lacks_room=only_lacks_room))

        for pause in (1, 2, 4, 8):
            with suppress(*OUTAGES):
                return attempt()
            time.sleep(pause)
        return attempt()

    def _observe(self, before: Function) -> Function:
        return self._remote.observe(also=[self.version_id, *before.versions])

    def _run(self, planned: list[Step]) -> None:
        for done, step in enumerate(planned):
            self._is_proven = not any(isinstance(it, steps.Prove) for it in planned[done:])
            if isinstance(step, steps.Remember):
                self._remote.remember(self._real(step.version), step.memo)
            else:
                with self._progress.step(str(step)):
                    self._take(step)

    def _real(self, version: UUID) -> UUID:
        """Replace the plan's placeholder for a new version with the id that the version was registered under."""
        return self.version_id if version == NEW else version

    def _take(self, step: steps.Shown) -> None:
        remote, watch = self._remote, self._watch
        if isinstance(step, steps.Register):
            self.version_id = remote.register(step.definition, self._secrets, step.memo)
            return
        if isinstance(step, steps.Split):
            remote.split({self._real(id): percent for id, percent in step.weights.items()})
            return
        watch.from_now(id := self._real(step.version))
        match step:
            case steps.Amend():
                remote.amend(id, step.definition)
            case steps.Deploy():
                watch.undeployed(id)
                remote.deploy(id, step.specs)
            case steps.Resize():
                remote.resize(id, step.specs)
            case steps.Prove():
                watch.healthy(id, step.needed, step.hoped)
            case steps.FindRoom():
                watch.room(id)
            case steps.Undeploy():
                remote.undeploy(id, graceful=step.graceful)
            case steps.KeepWarm():
                remote.keep_warm(id, step.duration)
            case steps.Drain():
                watch.drained(id, step.left)
            case _:
                assert_never(step)
