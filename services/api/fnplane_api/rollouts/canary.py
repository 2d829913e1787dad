"""Watches a canary during its trial, and decides when the trial ends. This module does no I/O."""

from datetime import datetime
from uuid import UUID

from fnplane_api.rollouts.model import CallCounts, Failure, Rollout, Trial
from fnplane_api.rollouts.state import FunctionState
from fnplane_api.rollouts.verdict import Verdict, judge
from fnplane_api.stats.model import RETENTION_SECONDS, STEP_SECONDS, RecentStats
from fnplane_contracts.api.rollouts import RolloutStatus
from fnplane_core.clock import age
from fnplane_relay.protocol.call_stats import CallStats

_MAX_CLOCK_SKEW_SECONDS = 30
"""How far a replica's clock may lag behind that of the replica which counted last, without counting calls again."""


def watch_canary(rollout: Rollout, function: FunctionState, stats: RecentStats, now: datetime) -> Rollout:
    """Return the rollout, promoted, abandoned or ended if it is time for that, and otherwise with its latest counts."""
    assert rollout.trial
    canary = function.get(rollout.version_id)
    old = function.get(canary.state.fallback) if canary else None
    if rollout.abandoned_by and old:
        return rollout.abandoning(function, now)
    if rollout.wants_promotion and canary:
        return rollout.promoted(function, "It was asked for.", now)
    if not (canary and old and canary.is_deployed and {canary.id, old.id} <= function.shares.keys()):
        message = f"{rollout.subject} is no longer a canary, as a version or the traffic split was changed by hand."
        return rollout.ended(RolloutStatus.SUPERSEDED, message, now)
    if not rollout.options.auto:
        return rollout
    if not canary.status.takes_calls:
        return rollout.undoing(function, Failure(cause="Its instances do not run.", is_abandoned=True), now)

    trial, canary_stats, old_stats = _count_calls(rollout.trial, stats, canary.id, old.id)
    judgement = judge(canary_stats, old_stats)
    if judgement.verdict is Verdict.FAIL:
        return rollout.undoing(function, Failure(cause=judgement.reason, is_abandoned=True), now)
    if age(trial.started_at, now) < rollout.options.auto:
        return rollout.changed(trial=trial)
    if judgement.verdict is Verdict.PASS:
        return rollout.promoted(function, judgement.reason, now)
    if trial.is_overdue:
        return rollout.changed(trial=trial)
    message = (
        f"{rollout.subject} has no verdict yet. It keeps {function.shares[canary.id]}% of the calls, and is promoted "
        f"or abandoned once there is one. {judgement.reason}"
    )
    return rollout.changed(trial=trial.changed(is_overdue=True), message=message).noting("NoVerdict", message, now)


def _count_calls(trial: Trial, stats: RecentStats, canary_id: UUID, old_id: UUID) -> tuple[Trial, CallStats, CallStats]:
    """Return the trial with the calls of the intervals that have ended added, and both versions' calls so far.

    The counts are stored because a replica keeps recent stats only in memory, and only for minutes.
    """
    totals, counts, counted_until = [], [], trial.counted_until
    for id, stored in ((canary_id, trial.canary), (old_id, trial.old)):
        *ended, current = stats.points(id, RETENTION_SECONDS)
        since = trial.counted_until or trial.started_at.timestamp() // STEP_SECONDS * STEP_SECONDS
        total = stored.to_stats()
        for point in ended:
            if point.began_at >= since:
                total.merge(point.sample.call_stats)
        counts.append(CallCounts.of(total))
        total.merge(current.sample.call_stats)
        totals.append(total)
        counted_until = current.began_at
    has_clock_stepped_back = counted_until < trial.counted_until - _MAX_CLOCK_SKEW_SECONDS
    if counts != [trial.canary, trial.old] or has_clock_stepped_back:
        trial = trial.changed(canary=counts[0], old=counts[1], counted_until=counted_until)
    return trial, totals[0], totals[1]
