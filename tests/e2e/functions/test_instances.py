"""Tests of how instances start, fail and stop."""

import os
import re
import shlex
import signal
import sys
from datetime import datetime

import psutil
import pytest

from tests.support.plane import CONTAINER, PROBE, ok, refused
from tests.support.waiting import until

L40S = {"gpu": "L40S", "instanceType": "NCP.GPU.L40S_1x"}


def test_process_gets_its_own_environment_and_none_of_the_control_planes(plane):
    command = shlex.join([sys.executable, str(PROBE), "--port=$PORT", "$PORTAL", "a b; $(id)"])
    function = plane.probe(environment={"MODE": "fast ☃"}, containerArgs=command).deploy()
    seen = ok(function.call())
    environment = seen["environment"]
    assert seen["argv"] == [f"--port={environment['PORT']}", "$PORTAL", "a b; $(id)"]
    assert (
        environment.items()
        >= {
            "MODE": "fast ☃",
            "HOME": os.environ["HOME"],
            "CUDA_VISIBLE_DEVICES": "",
            "NVCF_FUNCTION_ID": function.id,
            "NVCF_FUNCTION_VERSION_ID": function.version_id,
            "NVCF_FUNCTION_NAME": "probe",
            "NVCF_NCA_ID": "nvcf-default",
            "NVCF_BACKEND": "local",
            "NVCF_INSTANCETYPE": "NCP.CPU_1x",
            "NVCF_INSTANCETYPE_VALUE": "NCP.CPU",
        }.items()
    )
    assert not [name for name in environment if name.startswith(("FNPLANE_", "PYTEST_", "VAULT_"))]


@pytest.mark.also_distributed
def test_a_function_that_exits_at_boot_is_an_error_with_its_cause(plane):
    function = plane.probe(files=["broken"]).deploy("ERROR", minInstances=2, maxInstances=2)
    assert (
        function.health_error()
        == "The function exited with code 1. Last log lines:\nloading the model\nweights are missing"
    )
    assert "weights are missing" in until(lambda: function.events("Failed"))[0]["message"]
    until(lambda: not function.instances())
    refused(function.call(), 404, "ERROR")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"containerArgs": "no-such-program --flag"}, "command no-such-program cannot be run: No such file"),
        ({"containerImage": "process:///no/such/place"}, "directory /no/such/place cannot be used: No such file"),
        (CONTAINER, "has a runtime for container images; cluster local has process"),
    ],
)
def test_a_missing_command_or_image_is_an_error_with_its_cause(plane, fields, cause):
    assert cause in plane.probe(**fields).deploy("ERROR").health_error()


@pytest.mark.also_distributed
def test_waiting_callers_get_the_start_failure_and_restarts_back_off(plane):
    function = plane.probe(files=["broken"]).deploy(minInstances=0)
    response = function.call(headers={"nvcf-poll-seconds": "3600"})
    assert "weights" not in refused(response, 503, "exited with code 1")["detail"]
    assert "retry-after" in response.headers
    assert "weights are missing" in function.health_error()

    until(lambda: len(function.events("Failed")) >= 2 and len(function.events("Scheduled")) >= 3)
    failures, starts = function.events("Failed")[:2], function.events("Scheduled")[1:3]
    assert [re.search(r"Backing off for (\d+) s", event["message"])[1] for event in failures] == ["1", "2"]
    waited = datetime.fromisoformat(starts[1]["time"]) - datetime.fromisoformat(starts[0]["time"])
    assert waited.total_seconds() > 1.9

    (function.directory / "broken").unlink()
    until(lambda: function.call().status_code == 200)
    until(lambda: function.health_error() == "")


@pytest.mark.also_distributed
def test_a_crash_fails_its_call_once_and_the_instance_is_replaced(plane):
    function = plane.probe().deploy()
    problem = refused(function.call("/crash"), 500, "it closed the connection before the end")
    assert problem["type"] == "urn:inference-connection:problem-details:internal-server-error"
    ok(function.call())
    assert len(function.journal("began")) == len(function.journal("booted")) == 2
    (failure,) = function.events("Failed")
    assert failure["message"] == "The function exited with code 7. Last log lines:\nout of cheese"
    function.until_status("ACTIVE")


def test_a_function_whose_replacements_fail_is_degraded_until_one_starts(plane):
    function = plane.probe().deploy()
    function.touch("broken")
    os.kill(*function.pids(), signal.SIGKILL)
    function.until_status("DEGRADED")
    refused(function.call(), 400, "DEGRADED")
    assert "killed by signal 9" in function.events("Failed")[0]["message"]
    assert "weights are missing" in function.health_error()
    (function.directory / "broken").unlink()
    ok(function.until_status("ACTIVE").call())


def test_an_instance_that_is_never_healthy_misses_its_deadline(plane):
    function = plane.probe(files=["sick"], healthUri="/" + "long" * 400).deploy("ERROR", startupTimeout="PT3S")
    assert "not healthy within its startupTimeout of PT3S" in function.health_error()
    until(lambda: not function.pids())


@pytest.mark.also_distributed
def test_an_unhealthy_instance_gets_no_new_calls_until_it_recovers(plane):
    function = plane.probe().deploy()
    function.touch("sick")
    function.until_status("DEGRADING")
    refused(function.call(headers={"nvcf-poll-seconds": "1"}), 504, "did not run")
    (function.directory / "sick").unlink()
    ok(function.call())
    assert len(function.journal("began")) == len(function.journal("booted")) == 1


def test_an_instance_that_is_slow_to_die_is_terminating_and_keeps_its_gpu(plane):
    slow = plane.probe(environment={"SLOW_TO_DIE": "1"}).deploy(**L40S)
    slow.undeploy()
    until(lambda: slow.journal("terminated"))
    successor = plane.probe().deploy("DEPLOYING", **L40S)
    until(lambda: "cluster local has 0 free" in successor.health_error())
    assert len(slow.instances("TERMINATING")) == 1
    assert successor.journal("booted") == []
    slow.touch("die")
    successor.until_status("ACTIVE")
    assert slow.instances() == []


def test_the_drain_deadline_ends_both_the_call_and_the_function(plane):
    function = plane.probe(environment={"SLOW_TO_DIE": "1"}).deploy(drainTimeout="PT1S")
    call = function.call_soon("/hold")
    until(lambda: function.journal("began"))
    function.undeploy()
    refused(call.result(), 500, "stopped")
    until(lambda: not function.pids() and not function.instances())


def deploy_with_daemon(plane):
    """Deploy a test function that starts a background daemon before it serves. The daemon has a child process.

    The daemon is made hard to trace back to the function: it double-forks into a new Unix session, with an empty
    environment.
    """
    command = f"(env -i setsid sh -c 'sleep 600 & exec sleep 600' &); exec {shlex.join([sys.executable, str(PROBE)])}"
    function = plane.probe(containerArgs=shlex.join(["sh", "-c", command])).deploy()
    until(lambda: len(function.pids()) == 3)
    return function


def test_nothing_that_a_function_started_outlives_it(plane):
    function = deploy_with_daemon(plane)
    daemon = int(function.call("/daemon").text)
    assert daemon in function.pids()
    function.undeploy()
    until(lambda: not function.instances())
    assert function.pids() == set()


def test_a_function_whose_supervisor_is_killed_is_ended_with_its_daemons_and_replaced(plane):
    function = deploy_with_daemon(plane)
    pid, pids = ok(function.call())["pid"], function.pids()
    psutil.Process(pid).parent().kill()
    until(lambda: function.events("Failed"))
    assert pids.isdisjoint(function.pids())
    assert ok(function.call())["pid"] != pid
