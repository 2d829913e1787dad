"""Tests of two clusters with real agents, where one cluster is unreachable, is drained or has reserved GPUs."""

import os
import shlex
import signal
from contextlib import contextmanager

import pytest

from tests.support.commands import Daemon, Up, fnplane
from tests.support.plane import ok, refused
from tests.support.servers import free_port, nats_program
from tests.support.waiting import throughout, until

pytestmark = pytest.mark.real

CLUSTERS = "/v1/accounts/nvcf-default/clusters"
SILENCE = 10


class AgentHost(Daemon):
    """An agent process with two fake GPUs. The constructor registers its cluster, and `start` runs the agent."""

    def __init__(self, up, name):
        key, _, *arguments = shlex.split(fnplane("cluster", "register", name, "--data-dir", up.data_dir).stdout)
        self.port = free_port()
        options = ["--fake-gpus", "H100=2", "--data-dir", up.directory / name, "--port", self.port]
        super().__init__(up.directory, *arguments, *options, cluster_key=key.partition("=")[2], keep_instances=True)
        self.settings["debug_routes"] = True
        self.plane, self.name = up.plane, name
        (id,) = [it["clusterId"] for it in ok(up.plane.http.get(CLUSTERS)) if it["clusterName"] == name]
        self.path = f"{CLUSTERS}/{id}"

    def view(self):
        return ok(self.plane.http.get(self.path))

    def until_status(self, status):
        until(lambda: self.view()["status"] == status)

    def restart(self, **settings):
        self.stop()
        self.settings |= settings
        self.start().until_output_matches("has started")

    @contextmanager
    def frozen(self):
        """Suspend the agent's process for the duration of a `with` block.

        The block is entered only once the control plane has marked the agent's cluster as unhealthy.
        """
        self.process.send_signal(signal.SIGSTOP)
        try:
            self.until_status("UNHEALTHY")
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
        self.until_status("READY")


@pytest.fixture(scope="module")
def two_clusters(tmp_path_factory):
    settings = {"cluster_silence": f"PT{SILENCE}S", "PATH": f"{nats_program().parent}:{os.environ['PATH']}"}
    with Up(tmp_path_factory.mktemp("site"), "--bus", "spawn", bus_port=free_port(), **settings) as up:
        agents = {name: AgentHost(up, name).start() for name in ("a", "b")}
        yield up, agents
        for daemon in (*agents.values(), up):
            daemon.stop()


@pytest.fixture
def agents(two_clusters):
    up, agents = two_clusters
    for agent in agents.values():
        agent.until_status("READY")
    yield agents
    up.plane.clear()
    until(lambda: not any(agent.view()["gpuUsage"]["H100"]["allocated"] for agent in agents.values()))


def hardware(agent):
    (gpu,) = [gpu for gpu in agent.view()["gpus"] if gpu["name"] == "H100"]
    return {"gpu": "H100", "instanceType": gpu["instanceTypes"][0]["name"]}


def instance_locations(function):
    return sorted(f"{it['location']}:{it['instanceStatus']}" for it in function.instances())


def served_by(function):
    return ok(function.call())["environment"]["NVCF_BACKEND"]


def test_agent_serves_debug_stacks_only_to_an_admin(agents):
    plane, url = agents["a"].plane, f"http://127.0.0.1:{agents['a'].port}/debug/stacks"
    agents["a"].until_output_matches("has started")
    assert b"in _run_worker" in ok(plane.http.get(url))
    refused(plane.anonymous.get(url), 401, "Send an API key or a token")


def test_lost_clusters_instances_move_to_a_backup_cluster_unless_they_are_pinned(agents):
    a, plane = agents["a"], agents["a"].plane
    reservation = ok(plane.http.post(f"{a.path}/reservations", json={"gpuType": "H100", "reservedGpuCount": 2}))
    moving, pinned = plane.probe().deploy(**hardware(a)), plane.probe().deploy(**hardware(a), clusters=["a"])
    assert (served_by(moving), served_by(pinned)) == ("a", "a")
    kept = pinned.pids()
    with a.frozen():
        until(lambda: instance_locations(moving) == ["a:TERMINATING", "b:RUNNING"])
        assert served_by(moving.until_status("ACTIVE")) == "b"
        assert "as backup" in moving.events("Scheduled")[-1]["message"]
        assert "cluster a is not connected" in pinned.until_status("DEGRADING").health_error()
        assert (len(moving.pids()), a.view()["gpuUsage"]["H100"]["allocated"]) == (2, 2)
    until(lambda: instance_locations(moving) == ["b:RUNNING"] and len(moving.pids()) == 1)
    assert (served_by(pinned.until_status("ACTIVE")), pinned.pids()) == ("a", kept)
    ok(plane.http.delete(f"{a.path}/reservations/{reservation['reservationId']}"))


def test_a_drain_moves_an_instance_and_fails_no_call(agents):
    function = agents["a"].plane.probe().deploy(**hardware(agents["a"]))
    first = served_by(function)
    (second,) = agents.keys() - {first}
    agents[first].restart(maintenance="drain")
    agents[first].until_status("CORDON_AND_DRAIN")
    until(lambda: served_by(function) == second and instance_locations(function) == [f"{second}:RUNNING"])
    assert len(function.pids()) == 1
    agents[first].restart(maintenance="none")


def test_pausing_the_control_plane_marks_no_cluster_as_lost(two_clusters, agents):
    up, _ = two_clusters
    function = up.plane.probe().deploy(**hardware(agents["a"]))
    instances = function.instances()
    up.process.send_signal(signal.SIGSTOP)
    try:
        throughout(SILENCE + 2, function.pids)
    finally:
        up.process.send_signal(signal.SIGCONT)
    throughout(3, lambda: function.instances() == instances)
    assert "is lost" not in up.output.rpartition("is back")[2]
