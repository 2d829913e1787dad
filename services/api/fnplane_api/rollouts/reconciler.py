"""Drives each rollout to its end, one stored step at a time."""

import logging
from collections.abc import Collection
from datetime import timedelta
from functools import partial
from uuid import UUID

from fnplane_api.rollouts import steps, waits
from fnplane_api.rollouts.actions import StaleRead, StepActions
from fnplane_api.rollouts.canary import watch_canary
from fnplane_api.rollouts.model import Failure, Rollout
from fnplane_api.rollouts.observer import FunctionObserver
from fnplane_api.rollouts.plan import plan_with_less_room
from fnplane_api.rollouts.state import FunctionState, canonical_specs
from fnplane_api.rollouts.store import LockKey, RolloutLock, RolloutStore
from fnplane_api.stats.model import RecentStats
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.rollouts import RolloutStatus
from fnplane_contracts.errors import DomainError, Retryable
from fnplane_contracts.workloads import WorkloadEvent
from fnplane_core.clock import Clock, age
from fnplane_core.loops import Reconciler

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 10
_WAIT_SECONDS, _MANUAL_CANARY_SECONDS, _IMMEDIATELY = 1.0, 30.0, 0.0
_REGISTRATION_TIMEOUT = timedelta(seconds=30)
_ACTION_TIMEOUT = timedelta(minutes=5)
_LOCK_RETENTION = timedelta(minutes=10)
_LACKS_ROOM_FOR = timedelta(seconds=2.5)
"""How long the clusters must lack room. `icms` reports its last failure to place an instance until it tries again."""
_ROUTINE_EVENTS = {"ScaledUp", "ScaledDown", "Terminating", "Stopped"}
_NeedlessOnceDeleted = steps.SaveState | steps.Undeploy | steps.KeepWarm | steps.WaitDrained
"""The steps that are skipped if their version has been deleted."""


class RolloutReconciler:
    """Takes each rollout's next step, waits for its instances, judges its canary, and undoes it if it fails."""

    def __init__(
        self, store: RolloutStore, observer: FunctionObserver, actions: StepActions, stats: RecentStats, clock: Clock
    ) -> None:
        self.loop = Reconciler("Running rollouts", self.reconcile, store.lock_keys, every=_RESYNC_SECONDS)
        self._store = store
        self._observer = observer
        self._actions = actions
        self._stats = stats
        self._clock = clock
        self._watched: dict[LockKey, Collection[UUID]] = {}
        """For each rollout in progress, the ids of its function and versions."""

    def wake_for(self, id: UUID) -> None:
        """Schedule the rollout, if there is one, of the function or version that has changed."""
        for key in [key for key, ids in self._watched.items() if id in ids]:
            self.loop.wake(key)

    async def reconcile(self, key: LockKey) -> float | None:
        """Move a rollout on as far as it can go now. Return the seconds until this should run again, or None."""
        lock = await self._store.locks.get(*key)
        if lock is None or lock.current.status.has_ended:
            self._watched.pop(key, None)
            if lock and lock.current.ended_at and age(lock.current.ended_at, self._clock()) > _LOCK_RETENTION:
                await self._store.archive(lock.account, lock.current)
                await self._store.locks.delete(lock)
            return None
        rollout = lock.current
        self._watched[key] = {rollout.function_id, *self._version_ids(rollout)}
        if rollout.awaits_version and not await self._version(lock, rollout.target.id):
            return await self._await_registration(lock)
        if lock.superseded:
            lock = await self._archive_superseded(lock, lock.superseded)
        try:
            while (after := (await self._advance(lock)).starting_step(self._clock())) != lock.current:
                stored = await self._store.locks.replace(await self._holding(lock, after))
                if not stored or stored.superseded:
                    return _IMMEDIATELY
                lock = stored
                if after.status.has_ended or after.is_idle:
                    break
        except StaleRead:
            return _IMMEDIATELY
        is_manual_canary = lock.current.is_on_trial and not lock.current.options.auto
        return _MANUAL_CANARY_SECONDS if is_manual_canary else _WAIT_SECONDS

    async def _holding(self, lock: RolloutLock, after: Rollout) -> RolloutLock:
        """Return the lock with its rollout's next state or, if it leaves a canary behind, with a new trial."""
        may_resume = after.status.has_ended and lock.current.interrupted_trial
        if may_resume and (trial := lock.current.resumed_trial(await self._function(lock), self._clock())):
            return lock.changed(current=trial, superseded=after.followed_by(trial))
        return lock.changed(current=after)

    async def _await_registration(self, lock: RolloutLock) -> float:
        """Wait for the request that started a rollout to store the new version, and give up if it has died."""
        if age(lock.current.created_at, self._clock()) < _REGISTRATION_TIMEOUT:
            return _WAIT_SECONDS
        message = f"The request was interrupted before it stored the new version of {lock.current.name}. Repeat it."
        failed = lock.current.ended(RolloutStatus.FAILED, message, self._clock()).changed(has_timed_out=True)
        if await self._store.locks.replace(lock.changed(current=lock.superseded or failed, superseded=None)):
            await self._store.archive(lock.account, failed)
        return _IMMEDIATELY

    async def _archive_superseded(self, lock: RolloutLock, superseded: Rollout) -> RolloutLock:
        await self._store.archive(lock.account, superseded.superseded_by(lock.current, self._clock()))
        return await self._store.locks.replace(lock.changed(superseded=None)) or lock

    async def _advance(self, lock: RolloutLock) -> Rollout:
        """Do the rollout's next piece of work, and return the rollout as it should then be stored."""
        rollout, now = lock.current, self._clock()
        if rollout.status is RolloutStatus.CANARY:
            return watch_canary(rollout, await self._function(lock), self._stats, now)
        if rollout.is_idle and rollout.abandoned_by and rollout.can_be_undone:
            return rollout.abandoning(await self._function(lock), now)
        if not rollout.steps:
            return rollout.after_last_step(await self._function(lock), now)
        if not rollout.step_started_at:
            return rollout
        step = rollout.steps[0]
        try:
            if isinstance(step, _NeedlessOnceDeleted) and not await self._version(lock, step.version):
                after = rollout.after_step()
            elif isinstance(step, steps.Wait):
                after = await self._wait(lock, step)
            else:
                # An action is completed even if the rollout has been abandoned, as another replica may be taking it.
                await self._actions.take(step, lock.account, rollout, partial(self._require_unchanged, lock))
                after = rollout.after_step()
        except StaleRead:
            raise
        except Exception as error:
            return await self._after_error(lock, step, error)
        if after.abandoned_by and after.can_be_undone:
            return after.abandoning(await self._function(lock), self._clock())
        return after

    async def _wait(self, lock: RolloutLock, step: steps.Wait) -> Rollout:
        rollout, is_drain = lock.current, isinstance(step, steps.WaitDrained)
        if isinstance(step, steps.WaitHealthy) and rollout.waiting_for is None:
            await self._actions.update_secrets(lock.account, rollout, step.version)
        version = await self._actions.version(lock.account, rollout, step.version)
        seen, events = await self._observer.instances(version, rollout.created_at, of_all_deployments=is_drain)
        rollout = _with_instance_events(rollout, version.id, events)
        match waits.decide(step, seen):
            case waits.Done(warning):
                return (rollout.noting("Warning", warning, self._clock()) if warning else rollout).after_step()
            case waits.Waiting(progress):
                return rollout.changed(waiting_for=progress, lacks_room_since=None)
            case waits.Failed(cause):
                return await self._failing(lock, rollout, Failure(cause=cause))
            case waits.LacksRoom() as lack:
                return await self._lacking_room(lock, rollout, version, lack)
            case waits.DrainOverdue():
                return rollout.after_overdue_drain(version.id, self._clock())

    async def _lacking_room(
        self, lock: RolloutLock, rollout: Rollout, version: FunctionVersion, lack: waits.LacksRoom
    ) -> Rollout:
        """Wait briefly for GPUs. Then use other GPUs or fewer instances, take the old version's GPUs, or fail."""
        step, now = rollout.steps[0], self._clock()
        if await self._observer.is_freeing_gpus(lock.account, rollout.function_id, self._version_ids(rollout)):
            return rollout.changed(waiting_for="Stopping instances are about to free GPUs", lacks_room_since=None)
        if age(since := rollout.lacks_room_since or now, now) < _LACKS_ROOM_FOR:
            return rollout.changed(waiting_for=lack.cause.rstrip("."), lacks_room_since=since)
        if isinstance(step, steps.WaitHealthy) and rollout.goal and version.deployment:
            live = version.deployment.specs
            placed = [lack.placed.get(spec.gpu_specification_id, 0) for spec in live]
            if retry := plan_with_less_room(step, rollout.goal, canonical_specs(live), placed):
                return rollout.with_steps([*retry, *rollout.steps[1:]])
        if rollout.options.replace and rollout.can_be_undone and not rollout.is_replacing:
            return rollout.changed(is_replacing=True).replanned(await self._function(lock), rollout.options)
        return await self._failing(lock, rollout, Failure(cause=lack.cause, lacks_room=True))

    async def _after_error(self, lock: RolloutLock, step: steps.Step, error: Exception) -> Rollout:
        """Fail a step that was refused. Retry it after any other error: an action for minutes, and a wait for good."""
        rollout, is_expected = lock.current, isinstance(error, DomainError)
        cause = str(error) if is_expected else "The control plane had an internal error, which is in its log."
        if not is_expected and rollout.waiting_for != cause:
            log.error("A rollout's step failed", exc_info=error, extra={"rollout": str(rollout.id)})
        assert rollout.step_started_at
        is_overdue = age(rollout.step_started_at, self._clock()) > _ACTION_TIMEOUT and not isinstance(step, steps.Wait)
        if (is_expected and not isinstance(error, Retryable)) or (is_overdue and rollout.can_be_undone):
            return await self._failing(lock, rollout, Failure(cause=cause))
        return rollout.changed(waiting_for=cause)

    async def _failing(self, lock: RolloutLock, rollout: Rollout, failure: Failure) -> Rollout:
        """Undo a rollout whose step has failed. If it cannot be undone, skip the step if that is safe, or else stop."""
        if rollout.can_be_undone:
            return rollout.undoing(await self._function(lock), failure, self._clock())
        step = rollout.steps[0]
        warning = f"This failed: {'; '.join(steps.describe([step])) or 'Saving its progress'}. {failure.cause}"
        rollout = rollout.noting("Warning", warning, self._clock())
        if not isinstance(step, steps.Deploy | steps.SetTraffic):
            return rollout.with_steps(rollout.steps[1:])
        # The later steps could stop the only version that serves.
        cause = f"{rollout.failure.cause}\nUndoing it failed too. {failure.cause}" if rollout.failure else failure.cause
        return rollout.with_steps([]).changed(failure=Failure(cause=cause))

    async def _require_unchanged(self, lock: RolloutLock) -> None:
        stored = await self._store.locks.get(*lock.key)
        if stored is None or stored.revision != lock.revision:
            raise StaleRead

    async def _function(self, lock: RolloutLock) -> FunctionState:
        versions = await self._observer.versions(lock.account, lock.current.function_id)
        return await self._observer.function(versions, self._version_ids(lock.current))

    async def _version(self, lock: RolloutLock, id: UUID) -> FunctionVersion | None:
        rollout = lock.current
        return await self._observer.store.versions.get(lock.account, rollout.function_id, rollout.resolve(id))

    @staticmethod
    def _version_ids(rollout: Rollout) -> set[UUID]:
        return {*rollout.before.versions, *([rollout.version_id] if rollout.version_id else [])}


def _with_instance_events(rollout: Rollout, version_id: UUID, events: list[WorkloadEvent]) -> Rollout:
    """Return the rollout with the version's new events added to its own."""
    for event in events[rollout.instance_events_seen.get(version_id, 0) :]:
        if event.reason not in _ROUTINE_EVENTS:
            rollout = rollout.noting(event.reason, event.message.partition(" Last log lines:")[0], event.time)
    return rollout.changed(instance_events_seen=rollout.instance_events_seen | {version_id: len(events)})
