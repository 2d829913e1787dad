"""Tests that calls, tasks and credentials keep working when the wall clock jumps."""

import os
from contextlib import ExitStack

import pytest

from tests.support.commands import Daemon, Up, fnplane
from tests.support.machine_faults import SteppedClock
from tests.support.plane import bearer, in_days, ok
from tests.support.polling import LONG_POLL_SECONDS, report_progress, start_long_pending_call
from tests.support.servers import free_port, nats_program
from tests.support.tasks import Task
from tests.support.waiting import until

pytestmark = pytest.mark.real

HOUR = 3600
REPORTS_PROGRESS = """
import select
while not os.path.exists("go"):
    write(json.dumps({"percentComplete": 1, "lastUpdatedAt": datetime.datetime.now(datetime.UTC).isoformat()}))
    select.select([], [], [], 0.2)
"""


class Workload:
    """The work that must survive a jump of the clock: a running instance, an unfinished call to it, and a task."""

    def __init__(self, plane, tasks_clock, **placement):
        self.plane, self.placement = plane, placement
        self.key = bearer(plane.key("invoke_function", expires_at=in_days(300))["value"])
        self.warm = plane.probe().deploy(maxRequestConcurrency=2, **placement)
        self.pid = ok(self.warm.call(headers=self.key))["pid"]
        self.task = Task.process(
            plane,
            REPORTS_PROGRESS,
            maxRuntimeDuration="PT1H",
            gpuSpecification={"gpu": "CPU", "instanceType": "NCP.CPU_1x"} | placement,
            containerEnvironment=[{"key": key, "value": value} for key, value in tasks_clock.environment.items()],
        )
        self.task.until("RUNNING")
        self.polled = plane.threads.submit(self._poll, start_long_pending_call(self.warm, LONG_POLL_SECONDS))

    def _poll(self, response):
        while response.status_code == 202:
            response = self.warm.poll(response, LONG_POLL_SECONDS)
        return response

    def assert_still_working(self):
        """Assert that the test's running instance, unfinished call and task have survived a jump of the clock.

        Also check that existing credentials still work, and that a new function can be deployed, scaled up from zero by
        a call, and undeployed.
        """
        report_progress(self.warm)  # This ends the poll that waited through the jump, and starts a new one.
        assert ok(self.warm.call(headers=self.key))["pid"] == self.pid
        cold = self.plane.probe(secrets=[{"name": "word", "value": "swordfish"}])
        assert ok(cold.deploy(minInstances=0, **self.placement).call())["secrets"] == {"word": "swordfish"}
        until(lambda: ok(self.plane.http.get(f"/v2/nvcf/stats/functions/{cold.id}"))["versions"][0]["calls"] == 1)
        cold.undeploy(graceful=True)
        until(lambda: not cold.pids())
        assert not self.polled.done(), self.polled.result().text
        assert self.task.get()["status"] == "RUNNING"
        ok(self.plane.anonymous.get("/ready"))

    def finish_and_check(self):
        self.warm.touch("go")
        self.task.touch("go")
        assert ok(self.polled.result()) == str(self.pid).encode()
        self.task.until("COMPLETED")
        assert len(self.warm.journal("booted")) == 1


def test_up_keeps_working_when_its_clock_jumps(tmp_path):
    clock = SteppedClock(tmp_path / "clock")
    with Up(tmp_path, **clock.environment) as up:
        work = Workload(up.plane, clock)
        for seconds_ahead in (-600, 11 * HOUR, 0):  # The test's admin token lasts 12 hours.
            clock.set(seconds_ahead)
            work.assert_still_working()
        work.finish_and_check()
        up.stop()


def test_cluster_keeps_working_when_only_its_clock_or_the_control_planes_jumps(tmp_path):
    control_plane_clock, host_clock = SteppedClock(tmp_path / "plane-clock"), SteppedClock(tmp_path / "host-clock")
    settings = {"PATH": f"{nats_program().parent}:{os.environ['PATH']}", "bus_port": free_port()}
    with Up(tmp_path, "--bus", "spawn", **settings, **control_plane_clock.environment) as up, ExitStack() as stack:
        registered = fnplane("cluster", "register", "box", "--data-dir", up.data_dir)
        key, _, *arguments = registered.stdout.split()
        options = ("--data-dir", tmp_path / "agent")
        agent = Daemon(tmp_path, *arguments, *options, cluster_key=key.partition("=")[2], **host_clock.environment)
        stack.callback(agent.start().kill)
        agent.until_output_matches("has started")
        until(lambda: "box" in up.plane.http.get("/v2/nvcf/clusterGroups").text)
        work = Workload(up.plane, host_clock, clusters=["box"])
        for clock, seconds_ahead in [(host_clock, -HOUR), (host_clock, HOUR), (control_plane_clock, 5 * HOUR)]:
            clock.set(seconds_ahead)
            work.assert_still_working()
        work.finish_and_check()
        agent.stop()
        up.stop()
