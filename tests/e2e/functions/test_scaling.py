"""Tests of autoscaling under load.

The autoscaler normally waits for minutes of low load before it removes an instance. The tests shorten that wait by
setting `scaleToZeroAfter` to a few seconds, which affects every scale-down, not only the one to zero.
"""

import shlex
import sys
import time
from contextlib import ExitStack
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fnplane_core.cache import TRUST_FOR
from tests.support.plane import CONTAINER, CPU, PROBE, bearer, ok, refused
from tests.support.scaling import (
    call_until_scaled_to,
    desired_counts,
    hold_calls,
    holding_pids,
    release_calls,
    scaling_events,
)
from tests.support.waiting import throughout, until

UP, DOWN = {"factor": 2, "threshold": 70}, {"factor": 0.5, "threshold": 30}
STEPS = {"scaleUpDetails": UP, "scaleDownDetails": DOWN}
L40S = {"gpu": "L40S", "instanceType": "NCP.GPU.L40S_1x"}
FROM_ZERO = {"minInstances": 0, "scaleToZeroAfter": "PT1S"}
GATED_BOOT = {"BOOT_GATE": "1"}
POLICIES = [{}, {"autoscalingConfiguration": STEPS}]
"""The deployment fields for each of the two scaling policies: the default policy, and one with custom rules.

A test that spends most of its time waiting runs with both policies at once, to save time.
"""

either_policy = pytest.mark.parametrize("policy", POLICIES, ids=["default", "custom"])


@pytest.fixture
def gauges(request, plane, plane_kind):
    """A callable that returns a service's metrics for a function version, by metric name.

    If the service has several replicas, each metric has the highest value that any replica reports.
    """

    def scrape(service):
        if plane_kind == "embedded":
            return [plane.http.get("/metrics", headers={"host": f"{service}.localhost"}).text]
        replicas = request.getfixturevalue("distributed").replicas[service]
        return [plane.http.get(f"{replica.url}/metrics").text for replica in replicas]

    def gauges(service, function, **labels):
        labels |= {"function_id": function.id, "function_version_id": function.version_id}
        samples = [
            sample
            for text in scrape(service)
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.labels.items() >= labels.items()
        ]
        return {sample.name: sample.value for sample in sorted(samples, key=lambda sample: sample.value)}

    return gauges


def seconds_between(first, second):
    return (datetime.fromisoformat(second["time"]) - datetime.fromisoformat(first["time"])).total_seconds()


def deploy_with_gated_scale_up(plane, **specification):
    """Deploy a function whose first instance starts at once, and whose later instances wait for a file named `boot`."""
    function = plane.probe(environment=GATED_BOOT, files=["boot"]).deploy(**specification)
    (function.directory / "boot").unlink()
    return function


def try_deploy_specifications(function, *specifications):
    body = {"deploymentSpecifications": [CPU | each for each in specifications]}
    return function.plane.http.post(function.deployment_path, json=body)


@pytest.mark.also_distributed
def test_a_backlog_is_met_in_one_step_as_soon_as_the_bounds_allow(plane):
    function = plane.probe().deploy(maxRequestConcurrency=2)
    calls = hold_calls(function, 7)
    until(lambda: len(function.journal("began")) == 2)
    function.until_queued(5)
    function.patch(maxInstances=9)
    until(lambda: len(function.journal("began")) == 7)
    release_calls(function, calls, limit=2)
    assert [event["message"] for event in scaling_events(function)] == [
        "From 1 to 4 of NCP.CPU_1x: 7 queued or running."
    ]


@pytest.mark.also_distributed
def test_a_burst_during_a_scale_down_is_served_by_other_instances(plane):
    function = plane.probe(environment={"SLOW_TO_DIE": "1"}).deploy(maxInstances=3, scaleToZeroAfter="PT1S")
    calls = hold_calls(function, 3, "first")
    until(lambda: len(holding_pids(function, "first")) == 3)
    release_calls(function, calls, "first")
    until(lambda: len(function.journal("terminated")) == 2)
    leaving = {entry["pid"] for entry in function.journal("terminated")}
    calls = hold_calls(function, 9)
    until(lambda: len(holding_pids(function)) == 3)
    release_calls(function, calls)
    assert holding_pids(function).isdisjoint(leaving)


def test_lowering_the_maximum_stops_idle_instances_and_records_why(plane):
    function = plane.probe().deploy(minInstances=3, maxInstances=3)
    calls = hold_calls(function, 1)
    busy = until(lambda: holding_pids(function))
    function.patch(minInstances=1, maxInstances=1)
    until(lambda: function.pids() == busy)
    release_calls(function, calls)
    (event,) = until(lambda: function.events("ScaledDown"))
    assert event["message"] == "From 3 to 1 of NCP.CPU_1x: the bounds are now 1 to 1."


def test_unneeded_instance_is_stopped_while_booting_without_interrupting_calls(plane):
    function = deploy_with_gated_scale_up(plane, maxInstances=2, scaleToZeroAfter="PT1S")
    first = function.pids()
    calls = hold_calls(function, 2)
    until(lambda: len(function.journal("booted")) == 2)
    release_calls(function, calls)
    until(lambda: ok(function.call()) and function.pids() == first)
    assert desired_counts(function)[:2] == [2, 1]
    assert len(function.events("Ready")) == 1


@pytest.mark.also_distributed
def test_the_idle_clock_starts_when_a_long_call_ends_and_later_one_call_wakes_the_function(plane, gauges):
    def check(policy):
        function = plane.probe().deploy(**FROM_ZERO, **policy)
        first = ok(function.call("/work?seconds=3"))
        (stopped,) = until(lambda: function.events("ScaledDown"))
        assert seconds_between(function.events("Scheduled")[0], stopped) >= 4
        # The autoscaler no longer tracks the function.
        until(lambda: not function.instances() and not gauges("autoscaler", function))
        assert ok(function.call("/work?seconds=0")) != first
        assert desired_counts(function)[:3] == [1, 0, 1]

    list(plane.threads.map(check, POLICIES))


def test_steady_load_settles_though_booting_takes_several_steps(plane):
    def check(policy, settled):
        bounds = {"maxInstances": 20, "maxRequestConcurrency": 2, "scaleToZeroAfter": "PT1S"}
        function = deploy_with_gated_scale_up(plane, **bounds, **policy)
        calls = hold_calls(function, 3)
        until(lambda: desired_counts(function))
        throughout(2, lambda: desired_counts(function) == [2])
        function.touch("boot")
        until(lambda: len(function.instances("RUNNING")) == settled[-1])
        throughout(2, lambda: desired_counts(function) == settled)
        release_calls(function, calls, limit=2)

    list(plane.threads.map(check, POLICIES, [[2], [2, 4]]))


def test_slow_start_continues_after_its_callers_leave_and_then_scales_to_zero(plane):
    function = plane.probe(environment=GATED_BOOT).deploy(**FROM_ZERO, maxInstances=2)
    with ExitStack() as impatient:
        for _ in range(20):
            impatient.enter_context(plane.connect()).sendall(function.raw_request("/inspect", "content-length: 0"))
        function.until_queued(20)
        calls = [function.call_soon(headers={"nvcf-poll-seconds": "1"}) for _ in range(30)]
    for call in calls:
        refused(call.result(), 504, "cold start")
    function.until_queued(0)
    throughout(3, lambda: not function.events("ScaledDown"))
    function.touch("boot")
    until(lambda: not function.instances())
    throughout(1, lambda: not function.instances())
    assert function.events("Ready")
    assert function.journal("began") == []


def test_a_function_that_cannot_start_is_given_up_once_nobody_calls(plane):
    function = plane.probe(files=["broken"]).deploy(minInstances=0, scaleToZeroAfter="PT2S")
    refused(function.call(), 503, "will start")
    until(lambda: desired_counts(function) == [1, 0])


def test_a_new_version_that_never_turns_healthy_gets_no_traffic(plane):
    old = plane.probe().deploy(maxInstances=2)
    new = plane.probe(version_of=old, files=["sick"])

    def all_are_served():
        return all(ok(call.result()) for call in [old.call_soon() for _ in range(4)])

    ok(new.try_deploy(startupTimeout="PT2S"))
    until(lambda: all_are_served() and new.deployment()["functionStatus"] == "ERROR")
    assert all_are_served()
    assert new.journal("began") == []
    assert max(entry["at_once"] for entry in old.journal("began")) == 1


@either_policy
def test_load_spills_to_the_next_specification_when_the_preferred_has_no_room(plane, policy):
    function = plane.probe()
    second = {"minInstances": 0, "maxInstances": 2, "preferredOrder": 2}
    ok(try_deploy_specifications(function, second, L40S | {"maxInstances": 3} | policy))
    calls = hold_calls(function.until_status("ACTIVE"), 3)
    until(lambda: len(holding_pids(function)) == 3)
    assert sorted(instance["gpu"] for instance in function.instances()) == ["CPU", "CPU", "L40S"]
    release_calls(function, calls)


@either_policy
def test_a_call_spills_to_the_next_specification_when_the_preferred_fails_to_start(plane, policy):
    script = f'test -z "$CUDA_VISIBLE_DEVICES" && exec {shlex.join([sys.executable, "-S", str(PROBE)])}'
    function = plane.probe(containerArgs=shlex.join(["sh", "-c", script]))
    ok(
        try_deploy_specifications(
            function, L40S | {"minInstances": 0} | policy, {"minInstances": 0, "preferredOrder": 2}
        )
    )
    ok(function.call())
    assert "NCP.GPU.L40S_1x" in scaling_events(function)[0]["message"]


@pytest.mark.also_distributed
def test_a_patched_policy_acts_and_each_factor_is_applied_once_a_step(plane):
    function = plane.probe().deploy(minInstances=4, maxInstances=4)
    function.patch(minInstances=1, autoscalingConfiguration=STEPS)
    until(lambda: desired_counts(function) == [2, 1])
    assert seconds_between(*scaling_events(function)) > 0.25
    assert "below 30%" in scaling_events(function)[0]["message"]


def test_many_short_calls_count_by_the_time_they_take(plane):
    steps = {"scaleUpDetails": {"factor": 2, "threshold": 40}}
    function = plane.probe().deploy(maxInstances=2, autoscalingConfiguration=steps)
    call_until_scaled_to(function, 2)


def test_one_policy_serves_all_specifications_until_it_is_discarded(plane):
    def policies():
        specs = function.deployment()["deploymentSpecifications"]
        return [(spec["autoscalingConfigurationPolicy"], spec.get("autoscalingConfiguration")) for spec in specs]

    function, idle = plane.register(CONTAINER), {"minInstances": 0}
    sticky = {"scaleUpDetails": UP | {"metric": "worker_utilization", "stickiness": stickiness("PT10M", "PT3M")}}
    first, second = (idle | {"autoscalingConfiguration": each} for each in (STEPS, sticky))
    refused(try_deploy_specifications(function, first, second), 400, "autoscalingConfiguration")
    ok(try_deploy_specifications(function, idle, second))
    function.patch(maxInstances=2, autoscalingConfigurationPolicy="CUSTOM_CONFIGURATION")
    assert policies() == [("CUSTOM_CONFIGURATION", sticky)] * 2
    patched = function.patch(autoscalingConfiguration=STEPS | {"scaleUpDetails": UP | {"unheardOf": 1}})
    assert patched["autoscalingConfiguration"] == STEPS
    assert policies() == [("CUSTOM_CONFIGURATION", STEPS)] * 2
    function.patch(autoscalingConfiguration=STEPS, autoscalingConfigurationPolicy="PLATFORM_CONFIGURATION")
    assert policies() == [("PLATFORM_CONFIGURATION", None)] * 2


def stickiness(size, threshold):
    return {"size": size, "threshold": threshold}


def test_a_broken_rule_of_a_policy_is_named_at_deploy_and_at_patch(plane):
    def up(**changes):
        return {"autoscalingConfiguration": {"scaleUpDetails": UP | changes}}

    def down(**changes):
        return {"autoscalingConfiguration": {"scaleDownDetails": DOWN | changes}}

    new, deployed = plane.register(CONTAINER), plane.register(CONTAINER).deploy(minInstances=0)
    for fields, fragment in [
        (up(factor=1), "scaleUpDetails.factor"),
        (up(factor=None), "scaleUpDetails.factor"),
        (up(factor="Infinity"), "scaleUpDetails.factor"),
        (down(factor=1), "scaleDownDetails.factor"),
        (down(factor=0), "scaleDownDetails.factor"),
        (up(threshold=-1), "scaleUpDetails.threshold"),
        (up(threshold=70.5), "scaleUpDetails.threshold"),
        (down(threshold=True), "scaleDownDetails.threshold"),
        (down(threshold=None), "scaleDownDetails.threshold"),
        (up(stickiness=stickiness("PT61M", "PT1M")), "stickiness.size"),
        (up(stickiness=stickiness(600, "PT1M")), "stickiness.size"),
        (up(stickiness=stickiness("PT5M", None)), "stickiness.threshold"),
        (down(stickiness=stickiness("PT5M", "PT5M")), "stickiness: threshold"),
        ({"autoscalingConfiguration": "fast"}, "autoscalingConfiguration"),
        ({"autoscalingConfigurationPolicy": "STATIC"}, "autoscalingConfigurationPolicy"),
        ({"autoscalingConfigurationPolicy": "CUSTOM_CONFIGURATION"}, "needs an autoscalingConfiguration"),
    ]:
        refused(new.try_deploy(**fields), 400, fragment)
        refused(deployed.try_patch(**fields), 400, fragment)


@pytest.mark.also_distributed
def test_gauges_follow_a_deployment_and_go_with_it(plane, gauges):
    function = plane.probe().deploy(maxInstances=2, maxRequestConcurrency=2)
    calls = hold_calls(function, 3)
    scaling = {"current_instances": 2, "desired_instances": 2, "utilization": pytest.approx(75, abs=1)}
    expected = {f"nvcf_autoscaler_scaling_{name}": value for name, value in scaling.items()}
    until(lambda: gauges("autoscaler", function) == expected | {"nvcf_autoscaler_autoscaling_status": 0})
    state = {"instances_current": 2, "concurrency": 2, "status": 1, "info": 1}
    until(lambda: gauges("api", function) == {f"nvcf_function_{name}": value for name, value in state.items()})
    assert gauges("api", function, status="ACTIVE", nca_id=function.registered["ncaId"])
    release_calls(function, calls, limit=2)
    function.undeploy()
    until(lambda: not gauges("api", function) and not gauges("autoscaler", function))


def test_a_new_version_at_zero_is_woken_but_gets_no_call_until_it_is_healthy(plane):
    old = plane.probe().deploy()
    new = plane.probe(version_of=old, files=["sick"]).deploy(minInstances=0)
    until(lambda: ok(old.call()) and new.journal("booted"))
    assert {old.call().status_code for _ in range(30)} == {200}
    assert new.journal("began") == []
    (new.directory / "sick").unlink()
    until(lambda: ok(old.call()) and new.journal("began"))


@pytest.mark.slow
@pytest.mark.also_distributed
def test_one_call_after_every_cache_has_gone_stale_starts_an_instance(plane):
    function = plane.probe().deploy(minInstances=0, scaleToZeroAfter="PT1S")
    key = bearer(plane.key("invoke_function")["value"])
    for _ in range(2):  # With two replicas, this fills the caches of both.
        ok(function.call(headers=key))
    until(lambda: not function.instances())
    time.sleep(TRUST_FOR + 1)  # The idleness is the input under test.
    before = len(function.journal("booted"))
    pid = ok(function.call(headers=key))["pid"]
    assert [entry["pid"] for entry in function.journal("booted")[before:]] == [pid]
