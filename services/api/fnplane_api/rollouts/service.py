"""Plans, starts, lists, promotes and abandons rollouts. The reconciler takes their steps."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from uuid import NAMESPACE_OID, UUID, uuid4, uuid5

from fnplane_api.functions.service import FunctionService
from fnplane_api.rollouts.model import Rollout
from fnplane_api.rollouts.observer import FunctionObserver
from fnplane_api.rollouts.planner import Plan, RolloutPlanner
from fnplane_api.rollouts.state import FunctionState, format_shares, version_label
from fnplane_api.rollouts.steps import describe
from fnplane_api.rollouts.store import LockKey, RolloutLock, RolloutStore, bucket_of_account
from fnplane_api.telemetries.service import TelemetryService
from fnplane_api.versions.store import FunctionVersion, functions_named
from fnplane_contracts.api.rollouts import NewRollout, RolloutAction, RolloutPlan, RolloutStatus
from fnplane_contracts.errors import Conflict, DomainError, Invalid, NotFound, Retryable, Unavailable
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal

_ATTEMPTS, _RETRY_SECONDS = 50, 0.1
_MAX_LISTED = 50


@dataclass(frozen=True)
class _Target:
    """The function that a request is for, with the lock that its rollout must hold."""

    name: str
    versions: list[FunctionVersion]
    """The function's versions, oldest first. The list is empty if the function does not exist yet."""
    subject: str
    lock: RolloutLock | None

    @property
    def running(self) -> Rollout | None:
        return self.lock.current if self.lock and not self.lock.current.status.has_ended else None

    def blocker(self, request: NewRollout) -> Rollout | None:
        """Return the rollout that must end first. A deploy can take over only from a canary on trial."""
        running = self.running
        return running if running and request.action is RolloutAction.DEPLOY and not running.is_on_trial else None


@dataclass(frozen=True)
class RolloutService:
    """The operations on rollouts. Each needs a credential that covers the whole function."""

    store: RolloutStore
    observer: FunctionObserver
    planner: RolloutPlanner
    functions: FunctionService
    telemetries: TelemetryService
    wake: Callable[[LockKey], None]
    clock: Clock

    async def plan(self, caller: Principal, request: NewRollout) -> RolloutPlan:
        target = await self._target(caller, request, await self.store.locks_of(caller.account))
        blocker = target.blocker(request)
        try:
            plan = await self.planner.plan(caller, request, target.versions, target.running)
            plan = await self.planner.with_capacity_estimate(caller.account, plan, request.options)
            message = _opening(request, target.name, plan)
        except Invalid as error:
            if blocker is None:
                raise
            # The reason may be gone by the time that the other rollout has ended.
            plan, message = Plan(FunctionState(blocker.function_id), []), f"This cannot be planned yet. {error}"
        return RolloutPlan(
            action=request.action,
            name=target.name,
            function_id=plan.function.id,
            version_id=plan.version_id,
            is_new_version=plan.is_new_version,
            changes=plan.changes,
            steps=describe(plan.steps),
            warnings=plan.warnings + ([_in_progress(blocker)] if blocker else []),
            message=message,
            blocked_by=blocker.id if blocker else None,
        )

    async def start(self, caller: Principal, request: NewRollout, idempotency_key: str | None) -> Rollout:
        """Start a rollout, or return the one that an earlier request with the same key started."""
        account = caller.account
        id = uuid5(NAMESPACE_OID, f"{account}/{idempotency_key}") if idempotency_key else uuid4()
        for _ in range(_ATTEMPTS):
            locks = await self.store.locks_of(account)
            earlier = await self.store.find(account, id, locks)
            if earlier and earlier.has_timed_out:  # It never ran, so the key is still free.
                id = uuid5(id, "again")
                continue
            if earlier:
                return await self._repeat(caller, request, earlier, locks)
            target = await self._target(caller, request, locks)
            if await self._was_just_created(account, target, locks):
                continue
            if blocker := target.blocker(request):
                raise Conflict(_in_progress(blocker))
            if target.lock and target.running and (target.lock.superseded or not target.running.is_idle):
                await asyncio.sleep(_RETRY_SECONDS)  # It is in the middle of a step, which takes milliseconds.
                continue
            plan = await self.planner.plan(caller, request, target.versions, target.running)
            rollout = self._new_rollout(id, caller, request, target, plan)
            if not _has_work(request, plan, target.running):
                rollout = rollout.ended(RolloutStatus.SUCCEEDED, rollout.message, self.clock())
                if idempotency_key:
                    await self.store.archive(account, rollout)
                return rollout
            if lock := await self._acquire(account, target, rollout):
                await self._register(caller, request, lock, target.versions, plan)
                return rollout
        raise Unavailable("Other rollouts of this function keep getting in the way.")

    async def get(self, caller: Principal, id: UUID) -> Rollout:
        rollout = await self.store.find(caller.account, id, await self.store.locks_of(caller.account))
        if rollout is None:
            raise NotFound(f"There is no rollout {id}.")
        caller.require_covers(rollout.function_id)
        return rollout

    async def latest(self, caller: Principal, function_id: UUID | None) -> list[Rollout]:
        """Return the latest rollouts, newest first, without those that had nothing to do."""

        def is_listed(rollout: Rollout) -> bool:
            had_work = bool(rollout.steps_taken) or rollout.status is not RolloutStatus.SUCCEEDED
            return had_work and function_id in (None, rollout.function_id) and caller.covers(rollout.function_id)

        return await self.store.latest(caller.account, is_listed, _MAX_LISTED)

    async def promote(self, caller: Principal, id: UUID) -> Rollout:
        def promote(rollout: Rollout) -> Rollout:
            if rollout.status is not RolloutStatus.CANARY or rollout.abandoned_by:
                raise Conflict(f"Rollout {id} has no canary on trial: it is {rollout.status}.")
            return rollout.changed(wants_promotion=True)

        return await self._change(caller, id, promote)

    async def abandon(self, caller: Principal, id: UUID) -> Rollout:
        def abandon(rollout: Rollout) -> Rollout:
            if rollout.status in (RolloutStatus.UNDOING, RolloutStatus.ABANDONED):
                return rollout
            if not rollout.can_be_undone:
                state = f"is {rollout.status}" if rollout.status.has_ended else "has already moved the calls"
                raise Conflict(f"Rollout {id} {state}, so it cannot be abandoned. A rollback undoes a deploy.")
            return rollout.changed(abandoned_by=rollout.abandoned_by or caller.subject or "A user")

        return await self._change(caller, id, abandon)

    async def needed_versions(self, caller: Principal, function_id: UUID) -> list[UUID]:
        caller.require_covers(function_id)
        function = await self.observer.function(await self.functions.own_versions(caller, function_id))
        arriving = [
            it.version_id for it in await self.store.in_progress(caller.account) if it.function_id == function_id
        ]
        return sorted(function.needed_ids.union(filter(None, arriving)))

    async def _target(self, caller: Principal, request: NewRollout, locks: list[RolloutLock]) -> _Target:
        """Find the function that a request is for. `locks` must have been read before this reads the versions."""
        function_id, name = request.function_id, request.function.name if request.function else None
        named = functions_named(name, await self.observer.store.versions.list(caller.account)) if name else []
        if function_id is None:
            if len(visible := [id for id in named if caller.covers(id)]) > 1:
                raise Conflict(f"Several functions are named {name}: {', '.join(map(str, visible))}.")
            function_id = next(iter(visible), None)
        caller.require_covers(function_id)
        versions = await self.functions.own_versions(caller, function_id) if function_id else []
        if name and function_id and function_id not in named:
            raise Invalid(f"Function {function_id} is named {versions[-1].definition.name}, not {name}.")
        subject = str(function_id) if function_id else f"name:{name}"
        # The rollout that created the function holds the lock of its name.
        held = [it for it in locks if it.current.function_id == function_id and not it.current.status.has_ended]
        lock = next(iter(held), None) or next((it for it in locks if it.subject == subject), None)
        return _Target(name or versions[-1].definition.name, versions, lock.subject if lock else subject, lock)

    async def _was_just_created(self, account: str, target: _Target, locks: list[RolloutLock]) -> bool:
        """Return whether a rollout has created the function since `locks` were read.

        That rollout holds the lock of the name, so it would not keep this one from taking the lock of the id.
        """
        if target.lock or not target.versions:
            return False

        def subjects(locks: list[RolloutLock]) -> set[str]:
            return {lock.subject for lock in locks if lock.current.function_id == target.versions[0].function_id}

        return bool(subjects(await self.store.locks_of(account)) - subjects(locks))

    def _new_rollout(self, id: UUID, caller: Principal, request: NewRollout, target: _Target, plan: Plan) -> Rollout:
        return Rollout(
            id=id,
            request_digest=_digest(request),
            action=request.action,
            name=target.name,
            function_id=plan.function.id or uuid4(),
            version_id=uuid4() if plan.is_new_version else plan.version_id,
            is_new_version=plan.is_new_version,
            options=request.options,
            changes=plan.changes,
            warnings=plan.warnings,
            started_by=caller.subject,
            created_at=self.clock(),
            message=_opening(request, target.name, plan),
            steps=plan.steps,
            before=plan.function,
            goal=plan.goal,
            took_over=target.running is not None,
            interrupted_trial=target.running.trial_to_resume if target.running else None,
        )

    async def _acquire(self, account: str, target: _Target, rollout: Rollout) -> RolloutLock | None:
        """Store a rollout in its lock. Return None if the lock has changed since the rollout was planned."""
        if target.lock is None:
            lock = RolloutLock(
                bucket=bucket_of_account(account), account=account, subject=target.subject, current=rollout
            )
            return await self.store.locks.insert(lock)
        if target.running is None:
            await self.store.archive(account, target.lock.current)
        return await self.store.locks.replace(target.lock.changed(current=rollout, superseded=target.running))

    async def _repeat(
        self, caller: Principal, request: NewRollout, earlier: Rollout, locks: list[RolloutLock]
    ) -> Rollout:
        """Answer a repeated request. If the first one died before it stored the new version, store it now."""
        caller.require_covers(earlier.function_id)
        if earlier.request_digest != _digest(request):
            raise Invalid(f"This idempotency key was used for another request, which started rollout {earlier.id}.")
        lock = next((it for it in locks if it.current.id == earlier.id), None)
        if lock and earlier.awaits_version:
            versions = await self.observer.versions(caller.account, earlier.function_id)
            if earlier.version_id not in {version.id for version in versions}:
                await self._register(
                    caller, request, lock, versions, await self.planner.plan(caller, request, versions, None)
                )
        return earlier

    async def _register(
        self, caller: Principal, request: NewRollout, lock: RolloutLock, versions: list[FunctionVersion], plan: Plan
    ) -> None:
        """Store the rollout's new version, if it has one, and let the reconciler begin.

        The request does this itself, so that a rollout need keep neither the secrets nor the caller's credential.
        """
        rollout = lock.current
        if request.function and rollout.version_id and rollout.awaits_version:
            try:
                async with self.telemetries.holding(caller.account, request.function.telemetries):
                    definition, ids = request.function.to_definition(), (rollout.function_id, rollout.version_id)
                    version = await self.functions.add(caller, definition, plan.secrets, versions, *ids)
            except DomainError as error:
                if not isinstance(error, Retryable):  # Otherwise it may yet be stored, and the reconciler waits for it.
                    await self._release(lock)
                raise
            stored = await self.store.find(lock.account, rollout.id, await self.store.locks_of(lock.account))
            if stored is None or stored.has_timed_out:  # Another request may have claimed the name by now.
                await self.functions.delete(await self.observer.store.get(version.account, *ids))
                raise Unavailable("Storing the new version took too long.")
        self.wake(lock.key)

    async def _release(self, lock: RolloutLock) -> None:
        """Withdraw a rollout whose version was refused, as if it had never started."""
        while (stored := await self.store.locks.get(*lock.key)) and stored.current.id == lock.current.id:
            if stored.superseded:
                await self.store.locks.replace(stored.changed(current=stored.superseded, superseded=None))
            else:
                await self.store.locks.delete(stored)

    async def _change(self, caller: Principal, id: UUID, change: Callable[[Rollout], Rollout]) -> Rollout:
        for _ in range(_ATTEMPTS):
            lock = next((it for it in await self.store.locks_of(caller.account) if it.current.id == id), None)
            if lock is None:
                rollout = await self.get(caller, id)
                if rollout.status.has_ended:
                    return change(rollout)
                raise Conflict(f"Another rollout is taking over from rollout {id}.")
            caller.require_covers(lock.current.function_id)
            if await self.store.locks.replace(lock.changed(current=(changed := change(lock.current)))):
                self.wake(lock.key)
                return changed
        raise Unavailable(f"Rollout {id} keeps changing.")


def _has_work(request: NewRollout, plan: Plan, running: Rollout | None) -> bool:
    """Return whether a request needs a rollout. Without steps, it still does if it starts a canary's trial anew."""
    if request.canary and plan.goal and plan.goal.version.stage:
        return bool(plan.steps or request.auto or not running or running.options.auto)
    return bool(plan.steps or (running and request.action is RolloutAction.UNDEPLOY))


def _opening(request: NewRollout, name: str, plan: Plan) -> str:
    """Return the first message of a rollout: what it sets out to do, or that there is nothing to do."""
    if request.action is RolloutAction.UNDEPLOY:
        return f"Undeploying {name}." if plan.steps else f"{name} is not deployed."
    if not plan.steps:
        version = plan.goal.version if plan.goal and not request.canary else None
        state = (
            f"version {version_label(version.id)} is {version.status}"
            if version
            else format_shares(plan.function.shares)
        )
        return f"{name} is up to date: {state or 'it is not deployed'}."
    if request.action is RolloutAction.ROLLBACK:
        return f"Rolling back {name}."
    return f"Deploying {name}." + (f" Changed: {', '.join(plan.changes)}." if plan.changes else "")


def _in_progress(rollout: Rollout) -> str:
    return (
        f"Rollout {rollout.id} of {rollout.name} is in progress. "
        f"{rollout.started_by} started it at {rollout.created_at:%Y-%m-%d %H:%M:%S} UTC."
    )


def _digest(request: NewRollout) -> str:
    """Return a hash of a request. The secrets' values are left out, as a hash would let them be guessed."""
    text = request.model_dump_json(exclude={"function": {"secrets": {"__all__": {"value"}}}})
    return hashlib.sha256(text.encode()).hexdigest()
