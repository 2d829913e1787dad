"""Tests of tasks when their files cannot be stored, when the disk is full, and when the wall clock jumps."""

import shutil

import pytest

from tests.support.commands import Up
from tests.support.machine_faults import SmallDisk, SteppedClock
from tests.support.plane import ok, refused
from tests.support.tasks import CHECKPOINTS, SAVES_ON_SIGTERM, TASKS, Task
from tests.support.waiting import until

pytestmark = pytest.mark.slow

DAY = 24 * 3600


def test_result_files_are_kept_until_storage_works_and_the_size_limit_allows_them(tmp_path):
    with Up(tmp_path, max_task_result_bytes=5000, progress_timeout="PT1S") as up:
        (up.data_dir / "blobs").mkdir(exist_ok=True)
        (blocked := up.data_dir / "blobs" / "tasks").touch()
        three_files = "for name in 'abc': (results / name).write_bytes(bytes(3000))"
        split, stale = Task.process(up.plane, three_files), Task.process(up.plane, SAVES_ON_SIGTERM)
        too_large = "(results / 'large').write_bytes(bytes(9000)); mark(results / 'a'); sys.exit(3)"
        large = Task.process(up.plane, too_large)
        deleted = Task.process(up.plane, three_files)
        short_grace = Task.process(up.plane, too_large, terminationGracePeriodDuration="PT1S")

        waiting = split.until("COMPLETED")
        assert (waiting["resultsPending"], "blob location" in waiting["resultsError"]) == (True, True)
        assert large.error().startswith("The task exited with code 3.")
        assert "lastUpdatedAt has not changed for PT1S" in stale.error()
        ok(up.plane.http.delete(deleted.path), 204)
        until(lambda: not deleted.leftover_dirs_in(up.data_dir))

        blocked.unlink()
        assert split.files() == dict.fromkeys("abc", bytes(3000))
        assert ([it.get("part") for it in split.results()], split.get().get("resultsError")) == ([None, 2, 3], None)
        assert stale.files() == CHECKPOINTS
        until(lambda: "large does not fit" in large.get().get("resultsError", ""))
        assert (short_grace.files(), "large does not fit" in short_grace.get()["resultsError"]) == ({"a": b"x"}, True)
        until((up.data_dir / "unstored" / short_grace.id / "large").exists)
        up.kill()
        up.settings["max_task_result_bytes"] = 50_000
        up.start()
        assert large.files() == {"a": b"x", "large": bytes(9000)}
        up.stop()


def test_files_of_a_task_missing_from_the_store_are_set_aside(tmp_path):
    with Up(tmp_path) as up:
        up.stop()
        shutil.copytree(up.data_dir, earlier := tmp_path / "earlier")
        up.start()
        task = Task.process(up.plane, SAVES_ON_SIGTERM)
        task.until("RUNNING")
        up.stop()
        for file in up.data_dir.glob("store.db*"):
            file.unlink()
        for file in earlier.glob("store.db*"):
            shutil.copy(file, up.data_dir)
        up.start()
        until((kept := up.data_dir / "unstored" / task.id).exists)
        assert {file.name: file.read_bytes() for file in kept.glob("*.ckpt")} == CHECKPOINTS


@pytest.mark.parametrize("resource", ["inodes", "bytes"])
@pytest.mark.real
def test_on_a_full_disk_a_task_that_exits_0_completes_and_its_files_follow(tmp_path, resource):
    with SmallDisk(tmp_path / "data") as disk, Up(tmp_path) as up:
        function = up.plane.probe().deploy()
        pids = function.pids()
        task = Task.process(up.plane, "(results / 'model').write_text('weights'); report(1); wait('go')")
        task.until("RUNNING")
        disk.fill(resource)
        task.touch("go")
        if resource == "inodes":
            task.until("COMPLETED")
        else:  # The store cannot record the outcome yet.
            until(lambda: "Reporting a task is waiting" in up.output or task.get()["status"] != "RUNNING")
        disk.free()
        assert (task.files(), task.get()["status"]) == ({"model": b"weights"}, "COMPLETED")
        assert (ok(function.call())["pid"] in pids, function.pids()) == (True, pids)


@pytest.mark.real
def test_clock_jump_ends_no_healthy_task_and_duration_limits_still_apply(tmp_path):
    clock = SteppedClock(tmp_path / "clock")
    with Up(tmp_path, keep_instances=True, **clock.environment) as up:
        plane = up.plane

        def sign_in():
            fresh = up.connect()
            plane.http.headers.update(fresh.http.headers)
            fresh.close()

        account = "/v2/nvcf/accounts/nvcf-default"
        starting = plane.probe(environment={"BOOT_GATE": "1"})
        ok(starting.try_deploy())
        kept, empty = Task.process(plane, "mark(results / 'a')"), Task.process(plane, "pass")
        running = Task.process(plane, "report(1); wait('go')", maxRuntimeDuration="PT1H")
        queued = Task(plane, {"containerImage": "registry.example/job", "maxQueuedDuration": "PT1H"})
        slow_to_save = "lambda *_: (mark('told'), wait('go'), mark(results / 'a'), sys.exit(0))"
        stopping = Task.process(plane, f"signal.signal(signal.SIGTERM, {slow_to_save}); report(1); wait('never')")
        assert (kept.files(), empty.files()) == ({"a": b"x"}, {})
        (orphan := up.data_dir / "blobs" / "tasks" / kept.id / "never-reported").touch()
        stopping.until("RUNNING")
        stopping.cancel()
        until(lambda: stopping.marks("told") and starting.journal("booted"))
        running.until("RUNNING")
        limited = Task.process(plane, "wait('never')", maxRuntimeDuration="PT6S")
        until(lambda: limited.get()["status"] != "QUEUED")

        clock.set(8 * DAY)
        up.kill()
        up.start()
        sign_in()
        limited.until("EXCEEDED_MAX_RUNTIME_DURATION")
        assert (running.get()["status"], queued.get()["status"]) == ("RUNNING", "QUEUED")

        # A week after it ends, a task is purged unless it has files. Either way, it no longer counts toward the quota.
        until(lambda: plane.http.get(empty.path).status_code == 404 and not orphan.exists())
        assert kept.files() == {"a": b"x"}
        stored = len(ok(plane.http.get(TASKS))["tasks"])
        ok(plane.http.patch(account, json={"maxTasksAllowed": stored}))
        short = Task.process(plane, "wait('never')", maxRuntimeDuration="PT2S")
        until(lambda: short.get()["status"] != "QUEUED")

        clock.set(0)
        sign_in()
        short.until("EXCEEDED_MAX_RUNTIME_DURATION")
        for each, gate in ((running, "go"), (stopping, "go"), (starting, "boot")):
            each.touch(gate)
        running.until("COMPLETED")
        assert stopping.files() == {"a": b"x"}
        ok(starting.until_status("ACTIVE").call())
        assert len(starting.journal("booted")) == 1

        up.kill()
        up.settings["keep_tasks_for"] = "PT1S"
        up.start()
        until(lambda: not list(up.data_dir.glob(f"blobs/tasks/{kept.id}")))
        refused(plane.http.get(kept.path), 404, "There is no task")
