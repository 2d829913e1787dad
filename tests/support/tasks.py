"""A client for batch tasks, and the small Python programs that tests run as tasks."""

import json
import os
import shlex
import sys
import tempfile
import zipfile
from io import BytesIO
from pathlib import Path

import pytest

from tests.support.bundles import Bundle
from tests.support.plane import ok
from tests.support.waiting import until

TASKS = "/v1/nvct/tasks"
EXAMPLE = Path(__file__).parents[2] / "examples" / "batch" / "job.py"
ON_CPU = {"gpu": "CPU", "instanceType": "NCP.CPU_1x"}
FINAL = ("COMPLETED", "ERRORED", "CANCELED", "EXCEEDED_MAX_QUEUED_DURATION", "EXCEEDED_MAX_RUNTIME_DURATION")

_PRELUDE = """
import datetime, json, os, pathlib, signal, sys, time
results = pathlib.Path(os.environ["NVCT_RESULTS_DIR"])
def write(text):
    (results / "progress").write_text(text)
def report(percent, **more):
    now = datetime.datetime.now(datetime.UTC).isoformat()
    write(json.dumps({"percentComplete": percent, "lastUpdatedAt": now} | more))
def wait(gate):
    while not os.path.exists(gate):
        time.sleep(0.02)
def mark(name):
    with open(name, "a") as file:
        file.write("x")
"""

SAVES_ON_SIGTERM = """
def save(*_):
    time.sleep(0.3); (results / "final.ckpt").write_text("final")
    if not os.environ.get("STAYS"): sys.exit(0)
signal.signal(signal.SIGTERM, save)
(results / "epoch1.ckpt").write_text("one"); report(1); wait("never")"""
"""The source of a task program that saves a final checkpoint on SIGTERM, and then exits.

If the environment variable STAYS is set, the program keeps running instead of exiting.
"""
CHECKPOINTS = {"epoch1.ckpt": b"one", "final.ckpt": b"final"}
SURVIVES_SIGTERM = {"containerEnvironment": [{"key": "STAYS", "value": "1"}], "terminationGracePeriodDuration": "PT8S"}


def python_arguments(program):
    """Return the arguments that make Python run the source code `program` as a task.

    Definitions of the helper functions `write`, `report`, `wait` and `mark` are prepended, so that the program can call
    them.
    """
    return ["-S", "-c", _PRELUDE + program]


class Task:
    """A task that is launched on construction, with methods to observe and cancel it."""

    def __init__(self, plane, definition, directory=None):
        self.http, self.directory = plane.http, directory
        self.created = ok(self.http.post(TASKS, json={"name": "job", "gpuSpecification": ON_CPU} | definition))["task"]
        self.id = self.created["id"]
        self.path = f"{TASKS}/{self.id}"
        plane.tasks.append(self)

    @classmethod
    def process(cls, plane, program, **fields):
        """Launch a task that runs Python source code as a local process in a new directory."""
        directory = Path(tempfile.mkdtemp(dir=plane.directory, prefix="task-"))
        command = shlex.join([sys.executable, *python_arguments(program)])
        return cls(plane, {"containerImage": f"process://{directory}", "containerArgs": command} | fields, directory)

    @classmethod
    def in_bundle(cls, plane, program, files=None, **fields):
        """Launch a task that runs Python source code as a local process, in a bundle of `files`.

        The program's variable `shared` is the path of the directory that `touch` and `marks` use.
        """
        directory = Path(tempfile.mkdtemp(dir=plane.directory, prefix="task-"))
        bundle = Bundle(files or {"data.txt": "uploaded"}).upload(plane.http)
        arguments = python_arguments(f"shared = pathlib.Path({str(directory)!r})\n{program}")
        return cls(plane, bundle.program(shlex.join([sys.executable, *arguments]), "process://") | fields, directory)

    def get(self):
        return ok(self.http.get(self.path))["task"]

    def until(self, status):
        """Wait until the task has this status, and return its JSON.

        Fail at once if the task ends with another status.
        """
        task = until(lambda: (task := self.get())["status"] in (status, *FINAL) and task, within=120)
        assert task["status"] == status, task.get("healthInfo")
        return task

    def until_no_instances(self):
        until(lambda: not self.get()["instances"])

    def error(self):
        """Wait until the task has failed, and return its error message."""
        return self.until("ERRORED")["healthInfo"]["error"]

    def events(self):
        return [event["message"] for event in ok(self.http.get(f"{self.path}/events"))["events"]]

    def results(self):
        return ok(self.http.get(f"{self.path}/results", params={"limit": 100}))["results"]

    def download(self, result):
        archive = zipfile.ZipFile(BytesIO(ok(self.http.get(result["downloadUrl"]))))
        return {name: archive.read(name) for name in archive.namelist()}

    def files(self, result_name=""):
        """Wait until the task can upload no more output files, and return each stored file's content, by file name.

        With `result_name`, only the results whose names start with it are read.
        """
        until(lambda: not self.get()["resultsPending"], within=120)
        stored = [
            self.download(it) for it in self.results() if "downloadUrl" in it and it["name"].startswith(result_name)
        ]
        return {name: content for files in stored for name, content in files.items()}

    def leftover_dirs_in(self, directory):
        """Return the names of the directories under `directory` that start with the task's id.

        This uses `os.walk` because, unlike `glob`, it tolerates directories that are deleted during the search.
        """
        return [name for _, folders, _ in os.walk(directory) for name in folders if name.startswith(self.id)]

    def cancel(self):
        return ok(self.http.post(f"{self.path}/cancel"))["task"]

    def touch(self, name):
        (self.directory / name).touch()

    def marks(self, name):
        """Return how many times the task's script has called `mark(name)`, a test helper that counts in a file."""
        return len(path.read_text()) if (path := self.directory / name).exists() else 0


def check_example_task(task):
    """Check the events and results of a task that runs `examples/batch`. They are the same on every runtime."""
    assert task.until("COMPLETED")["percentComplete"] == 100
    steps = [("QUEUED", "LAUNCHED"), ("LAUNCHED", "RUNNING"), ("RUNNING", "COMPLETED")]
    assert task.events() == [f"Changing status from '{before}' to '{after}'" for before, after in steps]
    results = task.results()
    percents = [result["metadata"]["percentComplete"] for result in results]
    assert percents == sorted(percents)
    (last,) = (result for result in results if result["name"].startswith("epoch-4"))
    assert (last["name"], percents[-1], last["metadata"]["loss"] < 0.02) == (f"epoch-4_{last['resultId']}", 100, True)
    assert json.loads(task.download(last)["weights.json"])["slope"] == pytest.approx(3, abs=0.1)
    # If a checkpoint's report was overwritten before it was read, its file is in the result for unreported files.
    assert sum(len(task.download(result)) for result in results) == 4
    task.until_no_instances()
