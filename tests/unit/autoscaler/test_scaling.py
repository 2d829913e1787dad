"""Table-driven tests of the autoscaler's policies, and of how it reads load from PromQL query results."""

from uuid import uuid4

import pytest

from fnplane_autoscaler import concurrency_policy, promql, step_policy
from fnplane_autoscaler.fleet import is_warming_up
from fnplane_autoscaler.load_history import LoadReading
from fnplane_autoscaler.settings import Settings
from fnplane_autoscaler.timeseries import Series
from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.workloads import Autoscaling
from fnplane_core.settings import load
from fnplane_relay.protocol.load import Load
from tests.support.builders import workload_spec, workload_view
from tests.support.fleets import counts_after, observed_demand, pool, scaling_policy, scaling_rule

DEFAULTS = Autoscaling()


def sized(fleet, *spans):
    return counts_after(fleet, concurrency_policy.decide(fleet, *observed_demand(*spans)))


def stepped(fleet, *spans, policy=DEFAULTS, may_step=True):
    return counts_after(fleet, step_policy.decide(policy, fleet, *observed_demand(*spans), may_step=may_step))


@pytest.mark.parametrize(
    ("before", "spans", "wanted"),
    [
        (pool(), [(1, 1)], 1),
        (pool(), [(1, 0)], 0),
        (pool(1, concurrency=4), [(1, 4)], 1),
        (pool(1, concurrency=4), [(1, 33)], 9),
        (pool(1, maximum=3), [(1, 50)], 3),
        (pool(1, starting=2), [(300, 3)], 3),
        (pool(1, starting=1, minimum=2), [(1, 2)], 2),
        (pool(8), [(5, 8), (59, 2)], 8),
        (pool(8), [(5, 8), (61, 2)], 2),
        (pool(8), [(5, 8), (30, 2), (1, 5), (31, 2)], 5),
        (pool(8), [(59, 0)], 8),  # The autoscaler has seen less than a full window, as after a restart.
        (pool(8), [(5, 8), (1790, 0)], 1),
        (pool(8, minimum=3), [(5, 8), (61, 0)], 3),
        (pool(1), [(5, 1), (1800, 0)], 0),
        (pool(4, minimum=2), [(1800, 0)], 2),
        (pool(4, idle=5), [(5, 4), (6, 1)], 1),
        (pool(1, idle=5), [(100, 1)], 1),
        (pool(1, idle=5), [(100, 1), (3, 0)], 1),
        (pool(blocked=1, idle=5), [(1, 1), (5, 0)], 0),
    ],
)
def test_count_rises_at_once_and_falls_after_a_quiet_period(before, spans, wanted):
    assert sized([before], *spans) == [wanted]


@pytest.mark.parametrize(
    ("first", "second", "calls", "wanted"),
    [
        (pool(maximum=2), pool(order=2), 1, [1, 0]),
        (pool(maximum=2), pool(order=2, concurrency=4), 7, [2, 2]),
        (pool(order=3), pool(order=2), 2, [0, 2]),
        (pool(), pool(1, order=2, minimum=1, concurrency=2), 3, [1, 1]),
        (pool(1, starting=2), pool(order=2), 3, [3, 0]),
        (pool(1, blocked=2), pool(order=2), 3, [3, 2]),
        (pool(1, blocked=2), pool(2, order=2), 3, [3, 2]),
        (pool(blocked=1, minimum=1), pool(order=2), 1, [1, 1]),
        (pool(blocked=1, minimum=1), pool(order=2), 0, [1, 0]),
        (pool(1, starting=2), pool(2, order=2), 3, [3, 2]),
        (pool(3), pool(2, order=2), 3, [3, 0]),
        (pool(2, maximum=2), pool(3, order=2), 1, [1, 0]),
    ],
)
def test_specifications_fill_in_order_and_spill_past_a_blocked_one(first, second, calls, wanted):
    assert sized([first, second], (61, calls)) == wanted


@pytest.mark.parametrize(
    ("fleet", "warming"),
    [
        ([pool()], False),
        ([pool(starting=1)], True),
        ([pool(1, starting=1)], False),
        # Otherwise a workload in a crash loop would never become idle.
        ([workload_view(workload_spec(0), wanted=1, starting=1, blocked=1)], False),
        ([pool(blocked=1), pool(starting=1)], True),
    ],
)
def test_fleet_is_warming_up_only_while_its_first_instance_can_be_expected(fleet, warming):
    assert is_warming_up(fleet) == warming


@pytest.mark.parametrize(("age", "wanted"), [(0, 2), (5, 8)])
def test_the_quiet_period_ends_when_the_load_was_last_measured(age, wanted):
    demand, now = observed_demand((5, 8), (57, 2))
    demand.observe(LoadReading(2, 2, age), now + 5)
    fleet = [pool(8)]
    assert counts_after(fleet, concurrency_policy.decide(fleet, demand, now + 5)) == [wanted]


@pytest.mark.parametrize(("age", "wanted"), [(0, 4), (5, 5)])
def test_a_step_down_is_judged_on_the_load_that_was_measured(age, wanted):
    demand, now = observed_demand((60, 5), (40, 0))
    demand.observe(LoadReading(0, 0, age), now + 5)
    fleet = [pool(5)]
    assert counts_after(fleet, step_policy.decide(DEFAULTS, fleet, demand, now + 5, may_step=True)) == [wanted]


def test_unobserved_time_counts_as_neither_quiet_nor_idle():
    demand, now = observed_demand((5000, 0))
    demand.reset_windows(now)
    assert concurrency_policy.decide([pool(3)], demand, now + 1) == []
    assert step_policy.decide(DEFAULTS, [pool(3)], demand, now + 1, may_step=True) == []


@pytest.mark.parametrize(
    ("loads", "reading"),
    [
        ([Load()], LoadReading(0, 0)),
        ([Load(0, 0, 3, mean=0.1, sure_peak=3)], LoadReading(3, 0.1)),
        # One caller's calls alternate between two dispatchers.
        ([Load(0, 1, 1, mean=0.5, sure_peak=1)] * 2, LoadReading(1, 1)),
        ([Load(2, 1, 3, mean=1, sure_peak=3)] * 2, LoadReading(6, 2)),
        ([Load(0, 4, 4)], LoadReading(1, 4)),
    ],
)
def test_reports_add_up_without_counting_a_caller_twice(loads, reading):
    assert LoadReading.of(sum(loads, Load())) == reading


@pytest.mark.parametrize(
    ("percent", "counts"),
    [(90, [1, 2, 3, 4, 5, 6, 8, 10, 12]), (10, [10, 8, 6, 4, 3, 2, 1, 1]), (70, [3, 3]), (30, [7, 7])],
)
def test_the_default_factors_take_the_steps_that_nvcf_takes(percent, counts):
    assert [stepped([pool(count)], (61, count * percent / 100))[0] for count in counts[:-1]] == counts[1:]


@pytest.mark.parametrize(
    ("autoscaling", "before", "spans", "wanted"),
    [
        (scaling_policy(scaling_rule(1.1, 70)), pool(50), [(60, 50)], 55),
        (scaling_policy(down=scaling_rule(0.58, 30)), pool(50), [(60, 1)], 29),
        (scaling_policy(scaling_rule(1e300, 70)), pool(1, maximum=9), [(60, 1)], 9),
        (scaling_policy(scaling_rule(2, 150)), pool(2, concurrency=2), [(60, 6)], 2),
        (scaling_policy(scaling_rule(2, 150)), pool(2, concurrency=2), [(60, 7)], 4),
        (DEFAULTS, pool(1), [(59, 0.01), (1, 20)], 1),  # A short spike does not count as sustained load.
        (DEFAULTS, pool(1), [(10, 5)], 2),
        (DEFAULTS, pool(5), [(59, 0.1)], 5),
        (DEFAULTS, pool(5, minimum=5), [(60, 0.1)], 5),
        (DEFAULTS, pool(1, starting=1), [(600, 9)], 2),
        (DEFAULTS, pool(2, starting=1), [(60, 1)], 3),
        (DEFAULTS, pool(5, starting=3), [(60, 1)], 4),
        (DEFAULTS, pool(starting=1), [(60, 9)], 1),
        (scaling_policy(down=scaling_rule(0.5, 0)), pool(4), [(600, 0)], 4),
        (scaling_policy(scaling_rule(2, 20)), pool(10), [(60, 1.5)], 10),
        (scaling_policy(scaling_rule(2, 20)), pool(10), [(60, 0.5)], 8),
        (scaling_policy(down=scaling_rule(0.5, 80)), pool(10), [(60, 7.5)], 5),
        (scaling_policy(scaling_rule(2, 40), scaling_rule(0.5, 60)), pool(10), [(60, 5)], 20),
        (scaling_policy(scaling_rule(2, 70, "PT5M", "PT3M")), pool(1), [(120, 1)], 1),
        (scaling_policy(scaling_rule(2, 70, "PT5M", "PT3M")), pool(1), [(60, 1), (60, 0.5), (120, 1), (60, 0.5)], 2),
        (scaling_policy(scaling_rule(2, 70, "PT5M", "PT3M")), pool(1), [(180, 1), (180, 0.5)], 1),
        (scaling_policy(scaling_rule(2, 70, "PT5M", "PT2M59S")), pool(1), [(120, 1)], 2),
        (scaling_policy(scaling_rule(2, 70, "PT5M", "PT59S")), pool(1), [(60, 1), (60, 0.5)], 1),
        (scaling_policy(scaling_rule(2, 70, "PT5M", "PT0S")), pool(1), [(60, 1)], 2),
        (scaling_policy(scaling_rule(2, 70, "PT5M", "PT3M")), pool(2), [(300, 1)], 2),
        (scaling_policy(down=scaling_rule(0.5, 30, "PT1H", "PT59M")), pool(8), [(58 * 60, 1)], 8),
        (scaling_policy(down=scaling_rule(0.5, 30, "PT1H", "PT59M")), pool(8), [(3600, 4), (59 * 60, 1)], 4),
    ],
)
def test_thresholds_factors_and_stickiness_decide_a_step(autoscaling, before, spans, wanted):
    assert stepped([before], *spans, policy=autoscaling) == [wanted]


@pytest.mark.parametrize(
    ("fleet", "spans", "wanted"),
    [
        ([pool()], [(1, 1)], [1]),
        ([pool(blocked=1), pool(order=2)], [(1, 1)], [1, 1]),
        ([pool(4)], [(1800, 0)], [0]),
        ([pool(4)], [(60, 40)], [4]),
    ],
)
def test_only_scaling_from_or_to_zero_happens_between_steps(fleet, spans, wanted):
    assert stepped(fleet, *spans, may_step=False) == wanted


@pytest.mark.parametrize(
    ("first", "second", "calls", "wanted"),
    [
        (pool(2, maximum=3), pool(order=2), 9, [3, 1]),
        (pool(), pool(2, order=2), 9, [2, 2]),
        (pool(2, blocked=2), pool(order=2), 9, [4, 2]),
        (pool(5), pool(1, order=2), 1, [3, 0]),
        (pool(3), pool(3, order=2, minimum=2), 1, [1, 2]),
        (pool(blocked=2, minimum=2), pool(4, order=2), 1, [2, 2]),
    ],
)
def test_a_step_is_spread_over_the_specifications(first, second, calls, wanted):
    assert (
        stepped([first, second], (60, calls), policy=scaling_policy(scaling_rule(2, 70), scaling_rule(0.5, 30)))
        == wanted
    )


@pytest.mark.parametrize(("ages", "wait"), [([None], 0), ([20], 0), ([1], 14), ([90, 5, None], 10)])
def test_a_step_by_any_replica_makes_all_wait(ages, wait):
    assert step_policy.seconds_until_step([pool(1, steady_seconds=age) for age in ages], 15) == wait


@pytest.mark.parametrize(
    ("signals", "reading"),
    [
        ({"queued": 2, "running": 3, "mean_running": 1.5}, LoadReading(5, 1.5)),
        ({"arrivals": 40, "busy": 0.5}, LoadReading(1, 0.5)),
        ({"arrivals": 0, "busy": 10, "mean_running": 0.5}, LoadReading(0, 0.5)),
        ({"running": "NaN", "queued": "+Inf", "mean_queued": "many"}, LoadReading(0, 0)),
    ],
)
def test_promql_series_are_read_only_while_a_dispatcher_is_scraped(signals, reading):
    id = uuid4()
    series = [
        Series(metric={"signal": name, "function_version_id": str(id)}, values=[(0, str(value))])
        for name, value in signals.items()
    ]
    assert promql.parse_readings(series) is None
    assert promql.parse_readings([*series, Series(metric={"signal": "live"}, values=[(0, "1")])]) == {id: reading}


TOKEN = {"auth_mode": "token", "authn_url": "https://login.example", "username": "u", "password": "p"}
MTLS = {"auth_mode": "mtls", "client_certificate_path": "c", "client_private_key_path": "k"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "metrics:8428"}, "DB_URL"),
        ({"auth_mode": "basic"}, "AUTH_MODE"),
        ({"labels": {"a b": "c"}}, "LABELS"),
        (TOKEN | {"password": None}, "PASSWORD"),
        (TOKEN | {"url": "http://metrics.example"}, "in clear"),
        (MTLS | {"client_private_key_path": None}, "PRIVATE_KEY_PATH"),
        (MTLS | {"url": "http://metrics.example"}, "DB_URL"),
        (MTLS | {"url": "https://metrics.example/select"}, "DB_URL"),
    ],
)
def test_a_bad_promql_setting_is_named(settings, message):
    settings = {"url": "https://metrics.example"} | settings
    with pytest.raises(Misconfigured, match=message):
        load(Settings, **{f"timeseries_db_{name}": value for name, value in settings.items()})
