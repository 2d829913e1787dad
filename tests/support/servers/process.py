"""The base class of servers that run as child processes, with a directory and a port that survive restarts."""

import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from tests.support.waiting import until


def run_in_parallel(work, targets):
    """Call `work` on each target in its own thread, and wait for all of the calls."""
    with ThreadPoolExecutor(len(targets)) as threads:
        list(threads.map(work, targets))


_START_SECONDS = 180

# A server's port is unbound while the server starts or is stopped. To keep anything else from taking it then, each
# pytest worker has its own ports, below those that agents give to functions and the kernel gives to connections.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_own_ports = range(11_000 + _worker, 20_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
_next_ports = itertools.cycle(random.SystemRandom().sample(_own_ports, len(_own_ports)))


def free_port() -> int:
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", next(_next_ports)))
            return probe.getsockname()[1]


class ServerProcess(ABC):
    """A server in a child process. A `with` block starts it, and afterwards kills it and deletes its data.

    The constructor only chooses the port and creates the data directory. Without a `with` block, call `start()`, and
    `remove()` at the end. A method that starts the server waits until it is ready, and a method that stops it waits
    until it has exited. Only `launch` does not wait.
    """

    def __init__(self, host: str = "127.0.0.1", port: int | None = None) -> None:
        self.host, self.port = host, port or free_port()
        self.launcher: Sequence[str] = ()
        """A command prefix for the server. It must exec the server, so that the process id stays the same."""
        self.directory = Path(tempfile.mkdtemp(prefix=f"fnplane-{type(self).__name__}-"))
        self._process: subprocess.Popen | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.remove()
            raise
        return self

    def __exit__(self, *_) -> None:
        self.remove()

    @property
    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def endpoints(self) -> list[tuple[str, int]]:
        """The addresses on which the server listens for clients and peers."""
        return [(self.host, self.port)]

    def launch(self) -> None:
        """Start the server without waiting for it to be ready.

        Use this for the members of a cluster, where none becomes ready until the others have started.
        """
        if self._process:
            return
        command = [*self.launcher, *self._command()]
        with (self.directory / "log").open("ab") as log:
            # Linux shares the CPU between sessions, so a server in its own session is not starved by the tests'
            # processes.
            self._process = subprocess.Popen(
                command, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        # The reaper's pipe closes however this process ends, even by SIGKILL, and the reaper then kills the server.
        self._reaper = subprocess.Popen(
            ["sh", "-c", f"read _; kill -9 {self._process.pid}"], stdin=subprocess.PIPE, start_new_session=True
        )

    def start(self) -> None:
        self.launch()
        deadline = time.monotonic() + _START_SECONDS
        while not (self._listens() and self._ready()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{type(self).__name__} did not start. Its log ends:\n{self.log[-4000:]}")
            time.sleep(0.02)

    def stop(self) -> None:
        """Kill the server, as a crash would. Writes that it acknowledged are still there after the next `start`."""
        if self._process:
            self._reaper.kill()
            self._reaper.communicate()
            self._process.kill()
            self._process.wait()
            self._process = None

    def shut_down(self) -> None:
        """Stop the server gracefully with SIGTERM, and wait for it to exit."""
        self._process.terminate()
        self._process.wait(_START_SECONDS)
        self.stop()

    def pause(self) -> None:
        """Freeze the server, so that its connections stay open but get no response."""
        self._process.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def remove(self) -> None:
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    @abstractmethod
    def _command(self) -> list[str]:
        """Write the server's configuration files, and return its command line."""

    def _ready(self) -> bool:
        return True

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0
