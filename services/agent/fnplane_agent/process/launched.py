"""Controls an instance's supervised process through the files in its directory, so any agent can adopt it."""

import asyncio
import hashlib
import os
import resource
import shutil
import signal
import subprocess
from collections.abc import AsyncGenerator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil

from fnplane_agent.lines import lines_of
from fnplane_agent.logs import LogLine
from fnplane_agent.process import log
from fnplane_agent.process.supervisor import RLIMIT_LOCKS, SUCCESS
from fnplane_agent.runtime import last_lines
from fnplane_agent.secrets import SecretDirectory, SecretFiles
from fnplane_core.clients.agent_link import Assignment
from fnplane_core.processes import is_running
from fnplane_core.wire import Wire

HOST = "127.0.0.1"
MARKER = "NVCF_INSTANCE_DIR"
_LAST_LINES_BYTES = 64 * 1024


def mark_of(home: Path) -> int:
    """Return the `RLIMIT_LOCKS` value that marks an instance's processes. It is too large to be a real limit."""
    return 1 << 62 | int.from_bytes(hashlib.sha256(bytes(home)).digest()[:7])


class ProcessRecord(Wire):
    """What is saved on disk about an instance's process, so that a later agent can adopt it."""

    assignment: Assignment
    devices: list[str]
    port: int
    supervisor_pid: int
    started_at: datetime


class Process:
    """A process that this agent or an earlier one started under a supervisor. Implements `Workload`."""

    host = HOST
    output_dir_as_seen = None

    def __init__(self, home: Path, record: ProcessRecord, child: subprocess.Popen[bytes] | None = None) -> None:
        self.assignment = record.assignment
        self.devices = record.devices
        self.started_at = record.started_at
        self.port = self.health_port = record.port
        self.output_dir = home / "output"
        self.log_bookmark = home / "log.sent"
        self._home = home
        self._secrets = SecretDirectory(home, home)
        self._pid = record.supervisor_pid
        self._child = child
        self._alive = os.open(home / "alive", os.O_RDONLY | os.O_NONBLOCK)
        self._was_seen_running = self._is_supervised()

    async def ended(self) -> str:
        loop, gone = asyncio.get_running_loop(), asyncio.Event()
        if self._is_supervised():
            loop.add_reader(self._alive, gone.set)
            try:
                await gone.wait()
            finally:
                loop.remove_reader(self._alive)
        if self._child:
            await asyncio.to_thread(self._child.wait)
        while await asyncio.to_thread(self._kill_leftovers):  # noqa: ASYNC110  # They are not children, so poll.
            await asyncio.sleep(0.05)
        self._secrets.remove_files()
        return self._exit() or "The function's supervisor was killed, or its machine was restarted."

    @property
    def has_succeeded(self) -> bool:
        return self._exit() == SUCCESS

    def write_secrets(self, secrets: SecretFiles) -> None:
        self._secrets.write(secrets)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGUSR1)

    def last_log_lines(self) -> str:
        kept = b"".join(path.read_bytes() for name in ("log.old", "log") if (path := self._home / name).exists())
        return last_lines(log.STAMP.sub(b"", kept[-_LAST_LINES_BYTES:]).decode(errors="replace"), self._secrets.masker)

    def follow_log(self, place: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        return lines_of(log.follow(self._home, self._is_supervised, place, last), self._secrets.masker, place)

    def remove(self) -> None:
        os.close(self._alive)
        shutil.rmtree(self._home, ignore_errors=True)

    def _exit(self) -> str:
        """Return the supervisor's sentence on how the function ended, or "" if it has not written one.

        The file is preallocated, so its unwritten part reads as zero bytes.
        """
        try:
            return (self._home / "exit").read_bytes().rstrip(b"\0").decode(errors="replace")[:1000]
        except FileNotFoundError:
            return ""

    def _is_supervised(self) -> bool:
        """Return whether the supervisor is alive.

        The supervisor holds a pipe open and never writes to it, so a read would block for exactly as long as it lives.
        """
        try:
            os.read(self._alive, 1)
        except BlockingIOError:
            return True
        return False

    def _signal(self, number: signal.Signals) -> None:
        if self._is_supervised():  # Otherwise the pid may belong to another process by now.
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _kill_leftovers(self) -> bool:
        """Kill the instance's remaining processes, and return whether there were any.

        The supervisor normally kills them, but cannot if it was itself killed.
        """
        # A pid is not reused while a session has it as its id, except after a reboot.
        session_is_ours = self._was_seen_running and not is_running(self._pid)
        found, mark = False, mark_of(self._home)
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                is_ours = (
                    (session_is_ours and os.getsid(pid) == self._pid)
                    or resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark
                    or process.environ().get(MARKER) == str(self._home)  # Checked last, as reading it may be denied.
                )
                if is_ours and is_running(pid):
                    process.kill()
                    found = True
        return found
