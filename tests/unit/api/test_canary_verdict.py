"""Tests of how a canary is judged, as a table and on simulated traffic."""

import random
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_api.rollouts.canary import watch_canary
from fnplane_api.rollouts.model import Rollout, Trial
from fnplane_api.rollouts.state import FunctionState, VersionState
from fnplane_api.rollouts.verdict import Verdict, fisher_p_value, judge
from fnplane_api.stats.model import RecentStats
from fnplane_api.versions.rollout_state import RolloutState
from fnplane_contracts.routing import FunctionStatus
from fnplane_relay.protocol.call_stats import CallStats, Outcome
from tests.support.builders import NOW


def stats(calls, errors=0, ms=100, slow=0):
    result = CallStats()
    for number in range(calls):
        result.record([10 if number < slow else ms / 1000], Outcome.ERROR if number < errors else Outcome.OK)
    return result


def with_refusals(result, calls, outcome):
    """Add calls that ended at once with this outcome."""
    for _ in range(calls):
        result.record([0.001], outcome)
    return result


@pytest.mark.parametrize(
    ("canary", "old", "verdict", "reason"),
    [
        (stats(29, 29), stats(900), Verdict.NONE, "needs 30 calls. The canary: 29 of 29 calls failed (100.0%)"),
        (stats(900), stats(0), Verdict.NONE, "The old version: no calls"),
        (stats(30), stats(270), Verdict.PASS, "0 of 30"),
        (stats(30, 6), stats(270), Verdict.FAIL, "error rate is clearly worse"),
        (stats(30, 2), stats(270), Verdict.NONE, "error rate may be worse"),
        (stats(300, 60), stats(2700, 540), Verdict.PASS, "(20.0%)"),
        (stats(50_000, 250), stats(50_000, 50), Verdict.PASS, "(0.5%)"),
        (stats(300), stats(300, 100), Verdict.PASS, "(33.3%)"),
        (stats(30, ms=200), stats(270), Verdict.FAIL, "latency is clearly worse"),
        (stats(300, ms=125), stats(2700), Verdict.PASS, "p50 1"),
        (stats(300, ms=10), stats(2700, ms=2), Verdict.PASS, "p50 "),
        (stats(300, slow=30), stats(2700), Verdict.FAIL, "95th percentile"),
        (stats(30, slow=1), stats(270), Verdict.PASS, "0 of 30"),
        # An old version that fails fast does not make its fix look slow.
        (stats(100), with_refusals(stats(300), 600, Outcome.ERROR), Verdict.PASS, "(66.7%)"),
        (stats(100), with_refusals(stats(0), 900, Outcome.ERROR), Verdict.PASS, "(100.0%)"),
        # Each version has its own rate limit, so the one with more calls reaches it first.
        (stats(100), with_refusals(stats(200), 700, Outcome.RATE_LIMITED), Verdict.PASS, "0 of 200"),
        (stats(100, 20), with_refusals(stats(200), 700, Outcome.RATE_LIMITED), Verdict.FAIL, "error rate"),
        (with_refusals(stats(0), 30, Outcome.CLIENT_ERROR), stats(270), Verdict.FAIL, "30 got another 4xx"),
        (
            with_refusals(stats(70), 30, Outcome.CLIENT_ERROR),
            with_refusals(stats(630), 270, Outcome.CLIENT_ERROR),
            Verdict.PASS,
            "0 of 100",
        ),
    ],
)
def test_verdict(canary, old, verdict, reason):
    judgement = judge(canary, old)
    assert (judgement.verdict, reason in judgement.reason) == (verdict, True), judgement


@pytest.mark.parametrize(
    ("table", "p_value"), [((4, 4, 0, 4), 1 / 70), ((3, 4, 1, 4), 17 / 70), ((0, 9, 5, 9), 1), ((0, 9, 0, 9), 1)]
)
def test_p_value_is_that_of_fishers_tea_tasting_experiment(table, p_value):
    assert fisher_p_value(*table) == pytest.approx(p_value)


@pytest.mark.parametrize(("error_rate", "abandoned"), [(0.02, 0), (0.2, 40)])
def test_repeated_looks_abandon_every_bad_canary_and_no_good_one(error_rate, abandoned):
    generator = random.Random(1)

    def is_abandoned():
        canary, old = CallStats(), CallStats()
        for _ in range(60):
            for version, calls, rate in ((canary, 5, error_rate), (old, 45, 0.02)):
                for _ in range(calls):
                    seconds = generator.lognormvariate(-2, 1)
                    version.record([seconds], Outcome.ERROR if generator.random() < rate else Outcome.OK)
            if judge(canary, old).verdict is Verdict.FAIL:
                return True
        return False

    assert sum(is_abandoned() for _ in range(40)) == abandoned


def test_each_call_is_counted_once_over_a_long_trial_and_across_restarts():
    old, canary, now = uuid4(), uuid4(), NOW
    versions = {
        id: VersionState(id, status=FunctionStatus.ACTIVE, state=RolloutState(fallback=old)) for id in (old, canary)
    }
    function = FunctionState(uuid4(), versions, {old: 90, canary: 10})
    fields = {"id": uuid4(), "requestDigest": "", "action": "DEPLOY", "name": "f", "startedBy": "me", "createdAt": NOW}
    options = {"canary": 10, "auto": "P1D"}
    rollout = Rollout(
        **fields, function_id=function.id, version_id=canary, options=options, trial=Trial(started_at=NOW)
    )
    for _ in range(2):
        recent = RecentStats(lambda: now.timestamp())  # noqa: B023
        for _ in range(300):
            recent.record_calls({str(old): stats(9), str(canary): stats(1)})
            now += timedelta(seconds=4)
            rollout = Rollout.model_validate_json(watch_canary(rollout, function, recent, now).model_dump_json())
        # The second look is that of a replica whose clock lags.
        for seconds in (5, -5, 5):
            rollout = watch_canary(rollout, function, recent, now := now + timedelta(seconds=seconds))
    assert (rollout.trial.canary.to_stats().calls, rollout.trial.old.to_stats().calls) == (600, 5400)
