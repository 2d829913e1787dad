"""Tests of two real agents under one control plane, while one is unreachable, is drained or has a reservation."""

import os
import shlex
import signal
from contextlib import contextmanager

import pytest

from tests.e2e.commands import Daemon, Up, fnplane
from tests.e2e.plane import ok, refused
from tests.servers import free_port, nats_program
from tests.waiting import throughout, until

pytestmark = pytest.mark.real

CLUSTERS = "/v1/accounts/nvcf-default/clusters"
SILENCE = 10


class Box(Daemon):
    """The agent process of a newly registered cluster with two fake GPUs."""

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
        self.start().until_it_says("has started")

    @contextmanager
    def frozen(self):
        """Suspend the agent during the block, which starts once the control plane considers the cluster unhealthy."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            self.until_status("UNHEALTHY")
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
        self.until_status("READY")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = {"cluster_silence": f"PT{SILENCE}S", "PATH": f"{nats_program().parent}:{os.environ['PATH']}"}
    with Up(tmp_path_factory.mktemp("site"), "--bus", "spawn", bus_port=free_port(), **settings) as up:
        boxes = {name: Box(up, name).start() for name in ("a", "b")}
        yield up, boxes
        for daemon in (*boxes.values(), up):
            daemon.stop()


@pytest.fixture
def boxes(site):
    up, boxes = site
    for box in boxes.values():
        box.until_status("READY")
    yield boxes
    up.plane.clear()
    until(lambda: not any(box.view()["gpuUsage"]["H100"]["allocated"] for box in boxes.values()))


def hardware(box):
    (gpu,) = [gpu for gpu in box.view()["gpus"] if gpu["name"] == "H100"]
    return {"gpu": "H100", "instanceType": gpu["instanceTypes"][0]["name"]}


def places(function):
    return sorted(f"{it['location']}:{it['instanceStatus']}" for it in function.instances())


def served_by(function):
    return ok(function.call())["environment"]["NVCF_BACKEND"]


def test_an_agent_shows_its_stacks_to_the_planes_admin(boxes):
    plane, url = boxes["a"].plane, f"http://127.0.0.1:{boxes['a'].port}/debug/stacks"
    boxes["a"].until_it_says("has started")
    assert b"in _work" in ok(plane.http.get(url))
    refused(plane.anonymous.get(url), 401)


def test_a_lost_clusters_work_moves_to_its_backup_unless_it_has_nowhere_to_go(boxes):
    a, plane = boxes["a"], boxes["a"].plane
    reservation = ok(plane.http.post(f"{a.path}/reservations", json={"gpuType": "H100", "reservedGpuCount": 2}))
    moving, pinned = plane.probe().deploy(**hardware(a)), plane.probe().deploy(**hardware(a), clusters=["a"])
    assert (served_by(moving), served_by(pinned)) == ("a", "a")
    kept = pinned.pids()
    with a.frozen():
        until(lambda: places(moving) == ["a:TERMINATING", "b:RUNNING"])
        assert served_by(moving.until_status("ACTIVE")) == "b"
        assert "as backup" in moving.events("Scheduled")[-1]["message"]
        assert "cluster a is not connected" in pinned.until_status("DEGRADING").trouble()
        assert (len(moving.pids()), a.view()["gpuUsage"]["H100"]["allocated"]) == (2, 2)
    until(lambda: places(moving) == ["b:RUNNING"] and len(moving.pids()) == 1)
    assert (served_by(pinned.until_status("ACTIVE")), pinned.pids()) == ("a", kept)
    ok(plane.http.delete(f"{a.path}/reservations/{reservation['reservationId']}"))


def test_a_drain_moves_an_instance_and_fails_no_call(boxes):
    function = boxes["a"].plane.probe().deploy(**hardware(boxes["a"]))
    first = served_by(function)
    (second,) = boxes.keys() - {first}
    boxes[first].restart(maintenance="drain")
    boxes[first].until_status("CORDON_AND_DRAIN")
    until(lambda: served_by(function) == second and places(function) == [f"{second}:RUNNING"])
    assert len(function.pids()) == 1
    boxes[first].restart(maintenance="none")


def test_a_pause_of_the_plane_loses_no_cluster(site, boxes):
    up, _ = site
    function = up.plane.probe().deploy(**hardware(boxes["a"]))
    instances = function.instances()
    up.process.send_signal(signal.SIGSTOP)
    try:
        throughout(SILENCE + 2, function.pids)
    finally:
        up.process.send_signal(signal.SIGCONT)
    throughout(3, lambda: function.instances() == instances)
    assert "is lost" not in up.output.rpartition("is back")[2]
