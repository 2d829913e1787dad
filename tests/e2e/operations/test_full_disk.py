"""Tests of `fnplane up` when the disk that holds its data directory is full."""

import pytest

from tests.support.bundles import BUNDLES, Bundle
from tests.support.commands import Up, fnplane
from tests.support.machine_faults import SmallDisk
from tests.support.plane import CONTAINER, ok, processes_in, refused
from tests.support.tasks import Task
from tests.support.waiting import until

pytestmark = pytest.mark.real

SAVES_AND_EXITS = """
(results / "final.ckpt").write_text("weights")
mark("saved")
wait("go")
print("done" * 5000)
sys.exit({})
"""


@pytest.mark.parametrize("resource", ["inodes", "bytes"])
def test_full_disk_fails_no_call_and_task_outcomes_stay_correct(tmp_path, resource):
    with SmallDisk(tmp_path / "data") as disk, Up(tmp_path) as up:
        plane = up.plane
        function = plane.probe().deploy()
        pid = ok(function.call())["pid"]
        good, bad = (Task.process(plane, SAVES_AND_EXITS.format(code)) for code in (0, 3))
        until(lambda: good.marks("saved") and bad.marks("saved"))

        disk.fill(resource)
        ready = plane.anonymous.get("/ready")
        assert ready.status_code == 503
        assert f"The disk that holds {up.data_dir} cannot be written: No space left on device." in ready.text
        for _ in range(3):
            assert ok(function.call())["pid"] == ok(function.pexec())["pid"] == pid
        status = fnplane("status", "probe", "--data-dir", up.data_dir)
        assert (status.returncode, "ACTIVE" in status.stdout) == (0, True), status
        written = plane.http.post("/v2/nvcf/functions", json=CONTAINER)
        assert written.status_code == 200 or (written.status_code, "disk" in written.text) == (503, True), written.text
        for task in (good, bad):
            task.touch("go")
        until(lambda: not any(processes_in(task.directory) for task in (good, bad)))

        disk.free()
        good.until("COMPLETED")
        assert "code 3" in bad.error()
        for task in (good, bad):
            assert task.download(until(task.results)[0]) == {"final.ckpt": b"weights"}
        names = [each["name"] for each in ok(plane.http.get("/v2/nvcf/functions"))["functions"]]
        assert (CONTAINER["name"] in names) == (written.status_code == 200)
        until(lambda: plane.anonymous.get("/ready").status_code == 200)
        assert ok(function.call())["pid"] == pid
        up.stop()


def test_a_bundle_that_would_fill_the_disk_is_refused_before_its_upload(tmp_path):
    large = Bundle({f"shard-{number}": bytes([number]) * 2**23 for number in range(4)})
    with SmallDisk(tmp_path / "data"), Up(tmp_path) as up:
        refused(large.begin(up.plane.http), 413, "disk has room for")
        assert ok(up.plane.http.get(BUNDLES))["usedBytes"] == 0
        Bundle({"main.py": "serve()"}).upload(up.plane.http).assert_stored(up.plane.http)
