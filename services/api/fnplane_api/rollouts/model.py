"""A rollout, and the changes of its state. This module does no I/O."""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import Self
from uuid import UUID, uuid5

import msgspec
from pydantic import Field

from fnplane_api.rollouts.goal import RolloutGoal
from fnplane_api.rollouts.plan import plan_rollout
from fnplane_api.rollouts.state import NEW_VERSION_ID, FunctionState, VersionState, format_shares, version_label
from fnplane_api.rollouts.steps import Commit, RegisterVersion, Step, Undeploy, WaitForCapacity, WaitHealthy, describe
from fnplane_api.rollouts.undo import plan_undo
from fnplane_contracts.api.rollouts import RolloutAction, RolloutEvent, RolloutOptions, RolloutStatus
from fnplane_contracts.base import ExtensibleModel
from fnplane_relay.protocol.call_stats import CallStats

_MAX_EVENTS = 100


class CallCounts(ExtensibleModel):
    """The stored form of `CallStats`."""

    errors: int = 0
    latencies: dict[int, int] = Field(default_factory=dict)
    rate_limited: int = 0
    client_errors: int = 0

    @classmethod
    def of(cls, stats: CallStats) -> Self:
        return cls(**msgspec.structs.asdict(stats))

    def to_stats(self) -> CallStats:
        return CallStats(self.errors, dict(self.latencies), self.rate_limited, self.client_errors)


class Trial(ExtensibleModel):
    """The calls that a canary and the old version have served since the canary got its share."""

    started_at: datetime
    counted_until: int = 0
    """The Unix time up to which the calls have been added to the counts."""
    canary: CallCounts = CallCounts()
    old: CallCounts = CallCounts()
    is_overdue: bool = False
    """Whether the canary's time has passed without a verdict."""


class Failure(ExtensibleModel):
    """Why a rollout is being undone."""

    cause: str
    is_abandoned: bool = False
    lacks_room: bool = False


class Rollout(ExtensibleModel):
    """One deploy, rollback or undeploy of a function."""

    id: UUID
    request_digest: str
    """A hash of the request, without its secrets, to recognise a repeat of it."""
    action: RolloutAction
    name: str
    function_id: UUID
    version_id: UUID | None = None
    is_new_version: bool = False
    options: RolloutOptions = RolloutOptions()
    changes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    started_by: str
    created_at: datetime
    ended_at: datetime | None = None

    status: RolloutStatus = RolloutStatus.RUNNING
    message: str = ""
    steps: list[Step] = Field(default_factory=list)
    """The steps that remain. The first one may already have been taken."""
    step_started_at: datetime | None = None
    """When the first of `steps` was announced, or None if it has not been."""
    steps_taken: list[str] = Field(default_factory=list)
    waiting_for: str | None = None
    lacks_room_since: datetime | None = None
    events: list[RolloutEvent] = Field(default_factory=list)
    instance_events_seen: dict[UUID, int] = Field(default_factory=dict)
    """How many of each version's events since `created_at` have been copied to `events`."""

    before: FunctionState = Field(default_factory=FunctionState)
    """The state that undoing the rollout restores."""
    goal: RolloutGoal | None = None
    """The version being rolled out. It is None if the rollout has none, or is being undone."""
    has_timed_out: bool = False
    """Whether the rollout gave up waiting for its request to store the new version."""
    took_over: bool = False
    """Whether the rollout interrupted another one."""
    interrupted_trial: "Rollout | None" = None
    """The canary's rollout that this one took over from. The trial starts again if the canary outlasts this one."""
    is_committed: bool = False
    is_replacing: bool = False
    trial: Trial | None = None
    failure: Failure | None = None
    wants_promotion: bool = False
    abandoned_by: str | None = None
    """Who has asked to abandon the rollout. The reconciler then undoes it."""

    @property
    def awaits_version(self) -> bool:
        return any(isinstance(step, RegisterVersion) for step in self.steps)

    @property
    def can_be_undone(self) -> bool:
        return self.goal is not None and not self.is_committed and not self.status.has_ended

    @property
    def is_on_trial(self) -> bool:
        return self.status is RolloutStatus.CANARY and not (self.wants_promotion or self.abandoned_by)

    @property
    def is_idle(self) -> bool:
        """Whether no replica can be about to write for this rollout, so that another rollout can safely take over."""
        return self.status is RolloutStatus.CANARY or self.waiting_for is not None

    @property
    def trial_to_resume(self) -> "Rollout | None":
        """The `interrupted_trial` of a rollout that takes over from this one."""
        return self if self.status is RolloutStatus.CANARY else self.interrupted_trial

    @property
    def target(self) -> VersionState:
        """The version being rolled out, as it was before the rollout."""
        assert self.goal
        return replace(self.goal.version, id=self.resolve(self.goal.version.id))

    @property
    def subject(self) -> str:
        return f"Version {version_label(self.version_id)} of {self.name}" if self.version_id else self.name

    def resolve(self, version_id: UUID) -> UUID:
        """Return the real id for a step's version id, which is a placeholder for a new version."""
        return self.version_id if self.version_id and version_id == NEW_VERSION_ID else version_id

    def noting(self, reason: str, message: str, now: datetime) -> Self:
        number = self.events[-1].number + 1 if self.events else 1
        event = RolloutEvent(number=number, time=now, reason=reason, message=message)
        return self.changed(events=[*self.events, event][-_MAX_EVENTS:])

    def with_steps(self, steps: list[Step]) -> Self:
        return self.changed(steps=steps, step_started_at=None, waiting_for=None, lacks_room_since=None)

    def starting_step(self, now: datetime) -> Self:
        """Announce the first of the remaining steps, unless that has been done."""
        if self.step_started_at or not self.steps:
            return self
        lines = describe(self.steps[:1])
        return (self.noting("Step", lines[0], now) if lines else self).changed(step_started_at=now)

    def after_step(self) -> Self:
        step, *rest = self.steps
        return self.with_steps(rest).changed(
            steps_taken=self.steps_taken + describe([step]), is_committed=self.is_committed or isinstance(step, Commit)
        )

    def after_overdue_drain(self, version_id: UUID, now: datetime) -> Self:
        """Stop waiting for a version's last calls. Stop the version too if a later step needs its GPUs."""
        note = f"Version {version_label(version_id)} still has calls after its drain timeout."
        if any(isinstance(step, WaitHealthy | WaitForCapacity) for step in self.steps):
            stopping = self.noting("Warning", f"{note} Its GPUs are needed, so it is being stopped.", now)
            return stopping.with_steps([Undeploy(version_id, graceful=False), *self.steps])
        return self.noting("Warning", f"{note} Its instances stop when those end.", now).after_step()

    def replanned(self, function: FunctionState, options: RolloutOptions) -> Self:
        """Plan the rest of the way to the goal anew, from the function's current state."""
        assert self.goal
        goal = replace(self.goal, version=function.versions[self.target.id])
        return self.with_steps(plan_rollout(function, goal, options))

    def promoted(self, function: FunctionState, reason: str, now: datetime) -> Self:
        """Start to give a canary all the calls."""
        running = self._after_trial(function).changed(status=RolloutStatus.RUNNING, message=f"Promoting {self.name}.")
        return running.noting("Canary", f"Promoting it. {reason}", now).replanned(function, RolloutOptions())

    def undoing(self, function: FunctionState, failure: Failure, now: datetime) -> Self:
        """Start to restore the versions that served before."""
        rollout = self._after_trial(function) if self.status is RolloutStatus.CANARY else self
        only_lacks_room = failure.lacks_room and not self.options.replace
        steps = plan_undo(
            rollout.before, function, rollout.target, only_lacks_room=only_lacks_room, took_over=self.took_over
        )
        note = f"Abandoning it. {failure.cause}" if failure.is_abandoned else "That failed, so it is being undone."
        undoing = rollout.changed(status=RolloutStatus.UNDOING, goal=None, failure=failure, message=note)
        return undoing.noting("Undoing", note, now).with_steps(steps)

    def abandoning(self, function: FunctionState, now: datetime) -> Self:
        return self.undoing(function, Failure(cause=f"{self.abandoned_by} asked for it.", is_abandoned=True), now)

    def superseded_by(self, other: "Rollout", now: datetime) -> Self:
        if self.status.has_ended:
            return self
        message = f"Rollout {other.id} of {other.name} has taken over from this one."
        cause = f" This one was being undone. {self.failure.cause}" if self.failure else ""
        return self.ended(RolloutStatus.SUPERSEDED, message + cause, now)

    def after_last_step(self, function: FunctionState, now: datetime) -> Self:
        """End the rollout or, for a canary, start its trial."""
        if self.failure:
            status = RolloutStatus.ABANDONED if self.failure.is_abandoned else RolloutStatus.FAILED
            return self.ended(status, self._failure_message(self.failure, function), now)
        if not self.options.canary or self.is_committed:
            return self.ended(RolloutStatus.SUCCEEDED, self._success_message(function), now)
        message = f"{self.subject} takes {self.options.canary}% of the calls."
        if self.options.auto:
            message += (
                f" It is promoted after {_format_duration(self.options.auto)}, or abandoned if it is clearly worse."
            )
        trial = self.changed(
            status=RolloutStatus.CANARY, trial=Trial(started_at=now), message=message, interrupted_trial=None
        )
        return trial.noting("Canary", message, now) if self.options.auto else trial

    def resumed_trial(self, function: FunctionState, now: datetime) -> "Rollout | None":
        """Return a new rollout for the trial that this one interrupted, if that version is still a canary."""
        earlier, shares = self.interrupted_trial, function.shares
        canary = function.get(earlier.version_id) if earlier else None
        if not (earlier and canary and canary.is_incoming and {canary.id, canary.state.fallback} <= shares.keys()):
            return None
        return earlier.changed(
            id=uuid5(self.id, "resumed"),
            created_at=now,
            options=earlier.options.changed(canary=shares[canary.id]),
            steps_taken=[],
            events=[],
            instance_events_seen={},
        ).after_last_step(function, now)

    def followed_by(self, trial: "Rollout") -> Self:
        note = f"{trial.subject} is on trial again, in rollout {trial.id}."
        return self.changed(message=f"{self.message}\n{note}")

    def ended(self, status: RolloutStatus, message: str, now: datetime) -> Self:
        return self.with_steps([]).changed(
            status=status,
            message=message,
            ended_at=now,
            before=FunctionState(),
            goal=None,
            trial=None,
            interrupted_trial=None,
        )

    def _after_trial(self, function: FunctionState) -> Self:
        """Take the canary's trial as the state to restore, as the function may have been scaled since it began."""
        assert self.goal
        version = function.get(self.target.id) or self.target
        goal = replace(self.goal, version=version, settings=version.settings)
        return self.changed(before=function, goal=goal, wants_promotion=False, waiting_for=None)

    def _success_message(self, function: FunctionState) -> str:
        if self.action is RolloutAction.UNDEPLOY:
            return f"{self.name} is undeployed."
        if self.goal and list(function.shares) == [self.version_id]:
            return f"{self.subject} takes all calls."
        if self.action is RolloutAction.ROLLBACK and function.shares:
            return f"{self.name} is back to {format_shares(function.shares)}."
        return self._now(function)

    def _failure_message(self, failure: Failure, function: FunctionState) -> str:
        now, shares = self._now(function), function.shares
        canary = next((id for id in shares if function.versions[id].is_incoming), None)
        if canary and len(shares) > 1 and not self.interrupted_trial:  # It lacked the GPUs to be promoted.
            now += f" Version {version_label(canary)} is still a canary, but nothing judges it. Deploy or roll back."
        if failure.is_abandoned:
            return f"{self.subject} was abandoned. {failure.cause} {now}"
        if not failure.lacks_room:
            return f"{self.subject} failed. {now}\n{failure.cause}"
        can_replace = shares.keys() - {self.version_id} and not (self.options.replace or self.options.canary)
        hint = "\n--replace takes the old version's GPUs, an instance at a time." if can_replace else ""
        return f"There are no spare GPUs. {failure.cause} {now}{hint}"

    def _now(self, function: FunctionState) -> str:
        if not (shares := function.shares):
            return f"{self.name} is not deployed."
        return f"{'As before,' if shares == self.before.shares else 'Now'} {self.name} has {format_shares(shares)}."


def _format_duration(duration: timedelta) -> str:
    """Return a duration as the command's options take it, such as `1h30m`."""
    minutes, seconds = divmod(duration.seconds, 60)
    parts = {"d": duration.days, "h": minutes // 60, "m": minutes % 60, "s": seconds}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count)
