"""A server as a child process, with a directory and a port that stay the same when it restarts."""

import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from tests.waiting import until

_START_SECONDS = 180

# Below the ports that the kernel gives to outgoing connections, one of which could take that of a stopped server.
_unused_ports = random.SystemRandom().sample(range(15_000, 32_000), 17_000)


def free_port() -> int:
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", _unused_ports.pop()))
            return probe.getsockname()[1]


class Server(ABC):
    """`with` starts it, and at the end removes it and its data. Each method but `launch` waits for its effect."""

    def __init__(self, host: str = "127.0.0.1", port: int | None = None) -> None:
        self.host, self.port = host, port or free_port()
        self.launcher: Sequence[str] = ()
        """A command that the server's is appended to, and that becomes the server."""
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
        """Where it listens for clients and for its peers."""
        return [(self.host, self.port)]

    def launch(self) -> None:
        """Start it without waiting, for members that need each other."""
        if self._process:
            return
        command = [*self.launcher, *self._command()]
        with (self.directory / "log").open("ab") as log:
            # Linux shares the CPU between sessions, so in its own a server is not starved by the tests' processes.
            self._process = subprocess.Popen(
                command, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        # The pipe closes however this process ends, even by SIGKILL, and the server then goes too.
        self._reaper = subprocess.Popen(
            ["sh", "-c", f"read _; kill -9 {self._process.pid}"], stdin=subprocess.PIPE, start_new_session=True
        )

    def start(self) -> None:
        self.launch()
        give_up = time.monotonic() + _START_SECONDS
        while not (self._listens() and self._ready()):
            if self._process.poll() is not None or time.monotonic() > give_up:
                self.stop()
                raise RuntimeError(f"{type(self).__name__} did not start. Its log ends:\n{self.log[-4000:]}")
            time.sleep(0.02)

    def stop(self) -> None:
        """Kill it, as a crash would. What it has acknowledged is there at the next `start`."""
        if self._process:
            self._reaper.kill()
            self._reaper.communicate()
            self._process.kill()
            self._process.wait()
            self._process = None

    def shut_down(self) -> None:
        """Ask it to stop, and let it say goodbye."""
        self._process.terminate()
        self._process.wait(_START_SECONDS)
        self.stop()

    def pause(self) -> None:
        """Freeze it: connections stay open, and nothing answers."""
        self._process.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def remove(self) -> None:
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    @abstractmethod
    def _command(self) -> list[str]:
        """Write the settings, and return what to run."""

    def _ready(self) -> bool:
        return True

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0
