"""Running the `fnplane` command."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.e2e.plane import Plane, processes_in
from tests.waiting import DEADLINE, until

FNPLANE = [sys.executable, "-m", "fnplane"]


def environment(**settings):
    """Ours, less any settings of the developer's own, and with these as FNPLANE_ variables."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FNPLANE_", "VAULT_"))}
    inherited["DOCKER_HOST"] = "unix:///nonexistent"  # No test touches the developer's own engine.
    inherited |= {"FNPLANE_PLANE": "local", "XDG_STATE_HOME": os.devnull}  # Nor their contexts, nor their own `up`.
    return inherited | {name if name.isupper() else f"FNPLANE_{name.upper()}": str(it) for name, it in settings.items()}


def fnplane(*arguments, **settings):
    """Run a command that ends by itself."""
    command = [*FNPLANE, *map(str, arguments)]
    return subprocess.run(command, env=environment(**settings), capture_output=True, text=True, timeout=4 * DEADLINE)


def complaint(result):
    """The one line with which a command gave up."""
    assert result.returncode == 1, result
    (line,) = result.stderr.splitlines()
    return line


class Daemon:
    """A command that runs until it is stopped."""

    def __init__(self, directory, *arguments, program=FNPLANE, **settings):
        self.directory = directory
        self.command = [*map(str, program), *map(str, arguments)]
        self.settings = settings
        self.process = None

    @property
    def output(self):
        return self._log.read_text()

    def start(self):
        with tempfile.NamedTemporaryFile(dir=self.directory, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self.process = subprocess.Popen(
                self.command, env=environment(**self.settings), cwd=self.directory, stdout=log, stderr=log
            )
        return self

    def until_it_says(self, pattern):
        until(lambda: re.search(pattern, self.output) or self.process.poll() is not None, within=2 * DEADLINE)
        match = re.search(pattern, self.output)
        assert match, self.output
        return match

    def stop(self):
        self.process.terminate()
        self.until_stopped()

    def until_stopped(self):
        assert self.process.wait(DEADLINE) == 0, self.output
        assert "Traceback" not in self.output, self.output

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def kill_all_in(directory):
    """Whatever a failing test has left. Only its own processes work in its directory."""
    for process in processes_in(directory):
        with suppress(psutil.Error):
            process.kill()


class Up(Daemon):
    """`fnplane up`. After a restart it has the same port, so its `plane` goes on working."""

    def __init__(self, directory, *arguments, **settings):
        self.data_dir = directory / "data"
        super().__init__(directory, "up", "--data-dir", self.data_dir, *arguments, **{"port": 0} | settings)
        self.plane = None

    def launch(self):
        """Start it without waiting for it to be up."""
        return self if self.process and self.process.poll() is None else super().start()

    def start(self):
        self.launch()
        self.settings["port"] = self.until_it_says(r"is up at \S+:(\d+)")[1]
        self.plane = self.plane or self.connect()
        return self

    def connect(self):
        secret = (self.data_dir / "bootstrap-secret").read_text().strip()
        return Plane(f"http://127.0.0.1:{self.settings['port']}", self.directory, bootstrap_secret=secret)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
        kill_all_in(self.directory)
        self.plane.close()
