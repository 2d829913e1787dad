"""Runs the `fnplane` command as a subprocess, either to completion or as a daemon."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.fork_server import ForkServer
from tests.support.plane import Plane, processes_in
from tests.support.waiting import DEADLINE, until

FNPLANE = [sys.executable, "-m", "fnplane"]
_SERVER_COMMANDS = ("up", "serve", "agent", "migrate", "backup", "restore", "cluster", "generate-secrets")
_fork_servers = []


def environment(**settings):
    """Return the environment for a child process: a copy of this process's environment, plus `settings`.

    Each lower-case keyword becomes an `FNPLANE_` variable. Upper-case keywords are set as they are.

    The copy omits the developer's own `FNPLANE_` and `VAULT_` variables. It also sets `DOCKER_HOST` to a socket that
    does not exist, so that the child cannot reach the developer's Docker engine.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FNPLANE_", "VAULT_"))}
    inherited["DOCKER_HOST"] = "unix:///nonexistent"  # No test may touch the developer's own Docker engine.
    inherited["FNPLANE_RESOLVE_IMAGE_TAGS"] = "false"  # No test may ask a public registry about the images it names.
    # Hide the developer's saved contexts and any `fnplane up` that the developer is running.
    inherited |= {"FNPLANE_PLANE": "local", "XDG_STATE_HOME": os.devnull}
    return inherited | {name if name.isupper() else f"FNPLANE_{name.upper()}": str(it) for name, it in settings.items()}


@contextmanager
def forking_server_commands():
    """Within the block, start `fnplane up`, `serve` and the other `_SERVER_COMMANDS` from a fork server.

    A fork server has already imported the services, so the commands start faster. A command whose environment the fork
    server cannot reproduce is still started as an ordinary subprocess.
    """
    with closing(ForkServer(environment())) as server:
        _fork_servers.append(server)
        try:
            yield
        finally:
            _fork_servers.remove(server)


def _start(command, variables, directory, stdout, stderr):
    """Start a command, and return its process.

    To save start-up time, an `fnplane` command in `_SERVER_COMMANDS` is forked from a process that has already imported
    the services. That process must have compatible environment variables. In all other cases the command is an ordinary
    subprocess.
    """
    program, arguments = command[: len(FNPLANE)], command[len(FNPLANE) :]
    if program == FNPLANE and arguments and arguments[0] in _SERVER_COMMANDS:
        for server in _fork_servers:
            if server.can_start(variables):
                return server.start(arguments, variables, directory, stdout, stderr)
    return subprocess.Popen(command, env=variables, cwd=directory, stdout=stdout, stderr=stderr)


def fnplane(*arguments, **settings):
    """Run an `fnplane` command to completion, and return the finished process without checking its exit code.

    The keyword arguments become environment variables, as described in `environment`.
    """
    command = [*FNPLANE, *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
        process = _start(command, environment(**settings), Path.cwd(), stdout, stderr)
        try:
            code = process.wait(4 * DEADLINE)
        finally:
            process.kill()
            process.wait()
        return subprocess.CompletedProcess(command, code, *(Path(it.name).read_text() for it in (stdout, stderr)))


def error_line(result):
    """Assert that a command exited with code 1 and one line on stderr, and return that line."""
    assert result.returncode == 1, result
    (line,) = result.stderr.splitlines()
    return line


class Daemon:
    """A command to run in the background, with its output captured in a file.

    The constructor starts nothing. `start()` starts the process without waiting for it to be ready, and `output` holds
    only what was printed since the latest start. The caller must end the process with `stop()` or `kill()`.
    """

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
            self.process = _start(self.command, environment(**self.settings), self.directory, log, log)
        return self

    def until_output_matches(self, pattern):
        """Wait until the output matches a regular expression, and return the match. Fail if the process exits first."""
        until(lambda: re.search(pattern, self.output) or self.process.poll() is not None, within=2 * DEADLINE)
        match = re.search(pattern, self.output)
        assert match, self.output
        return match

    def stop(self):
        self.process.terminate()
        self.until_stopped()

    def until_stopped(self):
        """Wait for the process to exit, and assert that it exited with code 0 and logged no traceback."""
        assert self.process.wait(DEADLINE) == 0, self.output
        assert "Traceback" not in self.output, self.output

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def kill_all_in(directory):
    """Kill every process whose working directory is under `directory`, to clean up after a failed test.

    Each test has its own directory, so no other process is affected.
    """
    for process in processes_in(directory):
        with suppress(psutil.Error):
            process.kill()


class Up(Daemon):
    """An `fnplane up` process, and an API client for it in `self.plane`.

    The constructor starts nothing, and leaves `plane` as None. `start()` or a `with` block starts the process, waits
    until it is up, and sets `plane`. The port is kept across restarts, so that client stays usable.

    Leaving the block kills the process, and every other process whose working directory is under `directory`. Call
    `stop()` first to shut down gracefully and assert a clean exit.
    """

    def __init__(self, directory, *arguments, **settings):
        self.data_dir = directory / "data"
        super().__init__(directory, "up", "--data-dir", self.data_dir, *arguments, **{"port": 0} | settings)
        self.plane = None

    def launch(self):
        """Start the process unless it is already running, without waiting for it to be ready."""
        return self if self.process and self.process.poll() is None else super().start()

    def start(self):
        self.launch()
        self.settings["port"] = self.until_output_matches(r"is up at \S+:(\d+)")[1]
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


FAST_SCALING = {"scaling_step_seconds": 1, "scaling_sample_seconds": 1}
