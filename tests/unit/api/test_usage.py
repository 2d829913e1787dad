"""Tests of metering calls and GPU time, on a real store and a manual clock."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from fnplane_api.stats.model import RecentStats
from fnplane_api.stats.schemas import VersionStats
from fnplane_api.usage.schemas import UsageQuery
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.routing import FunctionStatus, Route
from fnplane_contracts.usage import USAGE_RETENTION, UsagePeriod, hour_of, start_of_hour
from fnplane_contracts.workloads import InstanceState
from fnplane_core.store import Keyspace
from fnplane_invocation.pipeline.meter import UsageMeter
from fnplane_invocation.schema import SCHEMA
from fnplane_invocation.store import UsageBatch
from fnplane_relay.protocol.call_stats import CallStats, Outcome
from fnplane_relay.protocol.load import Load
from tests.support.builders import NOW, workload_spec

FIRST = hour_of(NOW)


def route(account="team"):
    ids = {"function_id": uuid4(), "version_id": uuid4()}
    return Route(**ids, account=account, status=FunctionStatus.ACTIVE, inference_url="/")


async def gpu_seconds(icms, first, end, account="team", by_hour=False):
    lines = await icms.controller.meter.lines(
        account, UsagePeriod(first=FIRST + first, end=FIRST + end, by_hour=by_hour)
    )
    return [line.gpu_seconds for line in lines]


async def test_gpu_time_is_the_same_before_and_after_an_instance_ends_and_is_cut_at_hours_and_months(icms):
    icms.now = NOW - timedelta(minutes=30)
    cluster = await icms.cluster("a", 4)
    await icms.settle(await icms.put(workload_spec(2, instance_type="NCP.GPU.H100_2x")))
    claims = (await icms.clusters.ledger(cluster.id)).claims
    icms.now = NOW + timedelta(minutes=70)
    for _ in ("held", "released", "released by a replica that was late"):
        assert await gpu_seconds(icms, -5, 5) == [4 * 6000]
        assert await gpu_seconds(icms, -5, 5, by_hour=True) == [4 * 1800, 4 * 3600, 4 * 600]
        assert await gpu_seconds(icms, -5, 0) == [4 * 1800]
        assert await gpu_seconds(icms, -5, 5, "another") == []
        await icms.report_all(cluster, InstanceState.ENDED)
        icms.now += timedelta(hours=1)
        for id, claim in claims.items():
            await icms.replica().meter.record_end(cluster, id, claim)


async def test_gpu_time_survives_a_crash_before_the_release_and_stops_when_a_cluster_is_lost(icms):
    cluster = await icms.cluster("a", 2)
    ids = await icms.deploy(2, on=[cluster])
    await icms.pass_time(100, cluster)
    first, _ = await icms.fleet.instances.list(ids.workload)
    await icms.fleet.instances.replace(first.changed(state=InstanceState.ENDED))
    await icms.controller.sweep_claims()
    assert len(await icms.claims(cluster)) == 1
    await icms.pass_time(600)
    lost = await icms.clusters.get(cluster.id)
    expected = [100 + (lost.seen_at - NOW).total_seconds()]
    assert await gpu_seconds(icms, 0, 1) == expected
    await icms.agents.end_abandoned_instances(lost)
    assert (await icms.claims(cluster), await gpu_seconds(icms, 0, 1)) == (set(), expected)


async def test_gpu_time_survives_a_fault_at_the_end_of_an_instance_whose_deployment_is_gone(icms, monkeypatch):
    cluster = await icms.cluster("a", 1)
    ids = await icms.deploy(1, on=[cluster])
    await icms.pass_time(100, cluster)
    await icms.workloads.remove(ids.version, ids.workload)
    await icms.settle(ids)

    async def fail(_):
        raise Unavailable("The store does not answer.")

    with monkeypatch.context() as patch:
        patch.setattr(icms.fleet.holds, "insert", fail)
        with pytest.raises(Unavailable):
            await icms.report_all(cluster, InstanceState.ENDED)
    await icms.settle(ids)
    await icms.report_all(cluster, InstanceState.ENDED)
    await icms.controller.sweep_claims()
    assert (await icms.claims(cluster), await gpu_seconds(icms, 0, 1)) == (set(), [100])


async def test_gpu_time_of_a_legacy_claim_without_an_account_goes_to_its_owner(icms):
    cluster = await icms.cluster("a", 1)
    await icms.deploy(1, on=[cluster])
    await icms.clusters.change_ledger(
        cluster.id, lambda it: it.changed(claims={id: claim.changed(account="") for id, claim in it.claims.items()})
    )
    await icms.pass_time(100, cluster)
    for _ in ("held", "released"):
        assert (await gpu_seconds(icms, 0, 1), await gpu_seconds(icms, 0, 1, "another")) == ([100], [])
        await icms.report_all(cluster, InstanceState.ENDED)


async def test_replicas_add_up_and_a_write_with_a_lost_response_is_not_counted_twice(icms, monkeypatch):
    table = Keyspace(icms.store, SCHEMA).table(UsageBatch)
    one, other, routes = UsageMeter(table, icms.clock), UsageMeter(table, icms.clock), [route() for _ in range(250)]
    for meter in (one, other):
        for each in routes:
            meter.counter("team", each, 0).requests += 1
    await other.close()

    async def store_then_fail(*arguments):
        await insert(*arguments)
        raise Unavailable("The store does not answer.")

    insert = icms.store.insert
    with monkeypatch.context() as patch:
        patch.setattr(icms.store, "insert", store_then_fail)
        with pytest.raises(Unavailable):
            await one.save()
    icms.now += timedelta(hours=1)
    one.counter("team", routes[0], 0).requests += 5
    one.counter("friend", routes[0], 0).output_tokens += 7

    both = UsagePeriod(first=FIRST, end=FIRST + 2)
    assert sorted(line.requests for line in await one.lines("team", both)) == [2] * 249 + [7]
    (later,) = await other.lines("team", UsagePeriod(first=FIRST + 1, end=FIRST + 2, by_hour=True))
    assert (later.hour, later.requests, later.shared) == (FIRST + 1, 5, False)
    assert [(it.output_tokens, it.shared) for it in await other.lines("friend", both)] == [(7, True)]


@pytest.mark.parametrize(
    ("query", "start", "end"),
    [
        ({}, "2099-03-01T00", "2099-03-10T13"),
        ({"to": "2099-03-01"}, "2099-02-01T00", "2099-03-01T00"),
        ({"from": "2099-03-02T10:59:00+02:00", "to": "2099-03-02T09:01:00Z"}, "2099-03-02T08", "2099-03-02T10"),
        ({"from": "0001-01-01T00:00:00+23:00", "to": "9999-12-31T23:59:59-23:00"}, "2098-02-03T12", "2099-03-10T13"),
        ({"from": "9999-12-31"}, "2099-03-10T13", "2099-03-10T13"),
        ({"to": "0001-01-01T00:00:00+23:00"}, "2098-02-03T12", "2098-02-03T13"),
    ],
)
def test_period_is_rounded_out_to_whole_hours_and_clamped_to_retention(query, start, end):
    now = datetime(2099, 3, 10, 12, 30, tzinfo=UTC)
    assert f"{now - USAGE_RETENTION:%FT%H}" == "2098-02-03T12"
    period = UsageQuery.model_validate(query).period(now)
    assert [f"{start_of_hour(hour):%FT%H}" for hour in (period.first, period.end)] == [start, end]


def test_recent_stats_sum_replicas_and_record_instance_counts():
    now, id = 1000, uuid4()
    recent = RecentStats(lambda: now)
    recent.record_instances(str(id), 1)
    now += 5
    for seconds, calls in ((0.01, 90), (2, 10)):
        call_stats = CallStats()
        for _ in range(calls):
            call_stats.record([seconds], Outcome.ERROR if seconds > 1 else Outcome.OK)
        recent.record_calls({str(id): call_stats})
        recent.record_load(id, Load(queued=calls, running=1))
    now += 5
    recent.record_instances(str(id), 2)
    recent.record_instances(str(id), 3)
    now += 5
    stats = VersionStats.of(id, recent.points(id, 21))
    assert (stats.calls, stats.errors) == (100, 10)
    assert (stats.p50_ms, stats.p95_ms) == pytest.approx((10, 2000), rel=0.05)
    seen = [(it.instances, it.calls, it.queued, it.p50_ms is None) for it in stats.points]
    assert seen == [(0, 0, 0, True), (1, 0, 0, True), (1, 100, 90, False), (3, 0, 0, True), (3, 0, 0, True)]
    now += 900
    assert {(it.instances, it.sample.call_stats.calls) for it in recent.points(id, 900)} == {(3, 0)}
