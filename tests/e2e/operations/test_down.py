"""Tests of `fnplane down`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cli_runner import home, run  # noqa: F401 (A fixture.)
from tests.support.commands import Up
from tests.support.plane import ok
from tests.support.waiting import until


def test_down_waits_for_calls_and_names_the_tasks_that_stay(tmp_path):
    with Up(tmp_path) as up, ThreadPoolExecutor() as pool:
        function = up.plane.probe(name="served").deploy()
        task = ["task", "run", "--data-dir", up.data_dir, "-d", "fit-1.5", "--image", f"process://{tmp_path}"]
        run(*task, "--", "sh", "-c", "touch started; exec sleep 600")
        until((tmp_path / "started").exists)
        call = function.call_soon("/hold")
        until(lambda: function.journal("began"))

        down = pool.submit(run, "down", "--data-dir", up.data_dir)
        up.until_output_matches("Stopping")
        assert not down.done()
        (function.directory / "go").touch()

        ok(call.result())
        left = "Still running, for the next `fnplane up` to take over: task fit-1.5."
        assert down.result().stdout == f"Stopped fnplane in {up.data_dir}. {left}\n"
        assert up.process.poll() == 0


@pytest.mark.slow
def test_down_finds_the_running_up_and_names_the_instances_that_it_keeps(tmp_path):
    with Up(tmp_path, "--keep-instances", XDG_STATE_HOME=tmp_path / "state") as up:
        up.plane.probe(name="served").deploy()
        assert f"One is running in {up.data_dir}." in run("down", "--data-dir", tmp_path / "other").stdout
        assert run("down").stdout.endswith("to take over: function served.\n")
        assert up.process.poll() == 0
        assert "No `fnplane up` is running" in run("down", "--data-dir", up.data_dir).stdout


def test_a_process_that_only_has_the_file_open_is_not_signalled(tmp_path):
    with (
        (tmp_path / "up.lock").open("w") as file,
        subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE, stdout=file) as other,
    ):
        print(other.pid, file=file, flush=True)
        assert run("down", "--data-dir", tmp_path).stdout == f"No `fnplane up` is running in {tmp_path}.\n"
        other.communicate(b"\n")
    assert other.returncode == 0
