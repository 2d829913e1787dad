"""Tests that a task's result files are stored however the task ends."""

import zipfile

import pytest

from tests.support.cli_runner import (
    admin,  # noqa: F401 (A fixture.)
    home,  # noqa: F401 (A fixture.)
    run,
    run_json,
)
from tests.support.plane import ok
from tests.support.tasks import CHECKPOINTS, SAVES_ON_SIGTERM, SURVIVES_SIGTERM, Task
from tests.support.waiting import until

SAVES_WHEN_ALLOWED = """
def save(*_):
    wait("go"); (results / "final.ckpt").write_text("final"); sys.exit(0)
signal.signal(signal.SIGTERM, save)
(results / "epoch1.ckpt").write_text("one"); report(1); wait("never")"""


@pytest.mark.also_distributed
def test_what_a_task_wrote_is_kept_however_it_ends(plane):
    canceled, killed = (
        Task.process(plane, SAVES_WHEN_ALLOWED),
        Task.process(plane, SAVES_ON_SIGTERM, **SURVIVES_SIGTERM),
    )
    late = Task.process(plane, SAVES_ON_SIGTERM, maxRuntimeDuration="PT3S")
    crashed = Task.process(plane, "mark(results / 'a'); os.kill(os.getpid(), signal.SIGKILL)")
    discarding = Task.process(plane, "mark(results / 'a')", resultHandlingStrategy="NONE")
    for task in (canceled, killed):
        task.until("RUNNING")
        assert task.cancel()["resultsPending"]
    assert ok(plane.http.get(f"{canceled.path}/results"))["resultsPending"]
    canceled.touch("go")

    # On a busy machine, the time limit may pass before the task has started its work.
    for longer in ("PT12S", "PT48S"):
        if not late.until("EXCEEDED_MAX_RUNTIME_DURATION").get("percentComplete"):
            late = Task.process(plane, SAVES_ON_SIGTERM, maxRuntimeDuration=longer)
    late.until("EXCEEDED_MAX_RUNTIME_DURATION")
    for task in (canceled, killed, late):
        assert (task.files(), task.get().get("resultsError")) == (CHECKPOINTS, None)
    assert (crashed.files(), crashed.get()["status"]) == ({"a": b"x"}, "ERRORED")
    assert (discarding.files(), discarding.get()["status"]) == ({}, "COMPLETED")


def test_a_result_that_is_reported_on_sigterm_is_kept_and_the_status_stays(plane):
    program = """
def save(*_):
    (results / "last").mkdir(); mark(results / "last" / "a"); report(100, name="last"); sys.exit(0)
signal.signal(signal.SIGTERM, save)
report(10); wait("never")"""
    task = Task.process(plane, program)
    task.until("RUNNING")
    task.cancel()
    assert (task.files(), task.results()[-1]["name"][:5]) == ({"a": b"x"}, "last_")
    assert (task.get()["status"], task.get()["percentComplete"]) == ("CANCELED", 10)


@pytest.mark.slow
def test_a_task_that_reports_100_and_is_still_saving_is_not_cut_short(plane):
    saving = "report(100)\nfor _ in range({}): mark(results / 'model'); time.sleep(0.1)\nwait('never')"
    slow = Task.process(plane, saving.format(70))
    endless = Task.process(plane, saving.format(10**6), terminationGracePeriodDuration="PT1S")
    assert (slow.files(), slow.get()["status"]) == ({"model": b"x" * 70}, "COMPLETED")
    endless.until("COMPLETED")


@pytest.mark.also_distributed
def test_deleting_a_running_task_removes_its_files(plane):
    task = Task.process(plane, SAVES_ON_SIGTERM)
    task.until("RUNNING")
    ok(plane.http.delete(task.path), 204)
    until(lambda: not task.leftover_dirs_in(plane.directory))


@pytest.mark.usefixtures("admin")
def test_a_download_right_after_cancelling_gets_every_file_however_many_or_deep(plane, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    many = r"""
for name in (*map(str, range(10_000)), "a_b", "a\\b", "\udcff"): (results / name).touch()
deep = results.joinpath(*"d" * 40); deep.mkdir(parents=True); mark(deep / "e")"""
    task = Task.process(plane, many + SAVES_ON_SIGTERM)
    task.until("RUNNING")
    run("task", "cancel", task.id)
    files = run_json("task", "download", task.id)["files"]
    assert [name.partition(f"-{task.id[:8]}-")[2] for name in files] == ["the-rest.zip", "the-rest.2.zip"]
    names = [name for path in tmp_path.glob("*.zip") for name in zipfile.ZipFile(path).namelist()]
    assert sorted(names) == sorted([*map(str, range(10_000)), *CHECKPOINTS, "a_b", "a%5Cb", "%FF", "d/" * 40 + "e"])
