"""Tests that the files which a bundle's task writes in its working directory are stored with its results."""

import pytest

from fnplane_agent.bundles.working_dir import MAX_COPIED_FILE_BYTES
from tests.support.commands import Up
from tests.support.tasks import Task
from tests.support.waiting import until

SAVES_ON_SIGTERM = """
signal.signal(signal.SIGTERM, lambda *_: (mark("final"), sys.exit(0)))
mark("first"); report(1); wait("never")"""


@pytest.mark.also_distributed
def test_exactly_the_new_changed_and_renamed_files_are_stored(plane, tmp_path):
    (tmp_path / "private").write_text("not the task's")
    names = ("kept", "edited", "renamed", "moved/inner", "overwritten", "source", "deleted", "same", "empty")
    files = {name: "" if name == "empty" else f"{name:<12}" for name in names}
    files |= {"helper.py": "", "weights": bytes(MAX_COPIED_FILE_BYTES + 1), "retrained": b"1" * 11 * 2**20}
    program = f"""
import shutil, helper
assert os.listdir("__pycache__")
mark("model.pt"); mark("edited"); mark("progress"); (results / "model.pt").write_text("a result")
os.rename("renamed", "new-name"); os.rename("moved", "elsewhere"); os.remove("deleted")
shutil.copy2("source", "overwritten")
pathlib.Path("same").write_text(pathlib.Path("same").read_text())
mark("next"); os.replace("next", "retrained")
os.symlink({str(tmp_path / "private")!r}, "file-link"); os.symlink({str(tmp_path)!r}, "folder-link"); os.mkfifo("pipe")
os.mkdir("env"); mark("env/pyvenv.cfg"); mark("env/package.py")"""
    task = Task.in_bundle(plane, program, files)
    task.until("COMPLETED")
    assert task.files("the-rest") == {"model.pt": b"a result"}
    assert {name: content.decode() for name, content in task.files("working-dir").items()} == {
        "model.pt": "x",
        "progress": "x",
        "retrained": "x",
        "edited": files["edited"] + "x",
        "new-name": files["renamed"],
        "elsewhere/inner": files["moved/inner"],
        "overwritten": files["source"],
        "same": files["same"],
    }
    until(lambda: task.leftover_dirs_in(plane.directory) == [task.id])  # Only the blob store has one.


def test_the_files_are_stored_however_the_task_ends(plane, tmp_path):
    (tmp_path / "private").touch()
    canceled = Task.in_bundle(plane, SAVES_ON_SIGTERM)
    crashed = Task.in_bundle(plane, "mark('a'); os.kill(os.getpid(), signal.SIGKILL)")
    discarding = Task.in_bundle(plane, "mark('a')", resultHandlingStrategy="NONE")
    linked = Task.in_bundle(plane, f"app = os.getcwd(); os.rename(app, app + '2'); os.symlink({str(tmp_path)!r}, app)")
    canceled.until("RUNNING")
    canceled.cancel()
    assert canceled.files() == {"first": b"x", "final": b"x"}
    assert (crashed.files(), crashed.get()["status"]) == ({"a": b"x"}, "ERRORED")
    for task in (discarding, linked):
        assert (task.files(), task.results(), task.get()["status"]) == ({}, [], "COMPLETED")


@pytest.mark.slow
def test_the_files_outlast_a_restart_and_are_set_aside_if_they_cannot_be_stored(tmp_path):
    with Up(tmp_path, keep_instances=True, max_task_result_bytes=5000) as up:
        too_large = "pathlib.Path('large').write_bytes(bytes(9000)); mark('small')"
        abandoned = Task.in_bundle(up.plane, too_large, terminationGracePeriodDuration="PT1S")
        task = Task.in_bundle(up.plane, "mark('a'); report(1); wait(shared / 'go'); mark('b'); mark(shared / 'done')")
        assert (abandoned.files(), "large does not fit" in abandoned.get()["resultsError"]) == ({"small": b"x"}, True)
        until((kept := up.data_dir / "unstored" / f"{abandoned.id}.working-dir" / "large").exists)
        assert kept.read_bytes() == bytes(9000)

        task.until("RUNNING")
        up.kill()
        task.touch("go")
        until(lambda: task.marks("done"))
        up.start()
        assert (task.files(), task.get()["status"]) == ({"a": b"x", "b": b"x"}, "COMPLETED")


@pytest.mark.slow
def test_a_task_that_reports_100_and_is_still_saving_is_not_cut_short(plane):
    task = Task.in_bundle(plane, "report(100)\nfor _ in range(70): mark('model'); time.sleep(0.1)\nwait('never')")
    assert (task.files(), task.get()["status"]) == ({"model": b"x" * 70}, "COMPLETED")
