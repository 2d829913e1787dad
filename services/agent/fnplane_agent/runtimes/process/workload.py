"""Controls an instance that runs as a process under a supervisor process.

Everything that the agent needs is in files in the instance's directory, so a restarted agent can take the instance
over.
"""

import asyncio
import hashlib
import os
import resource
import shutil
import signal
import subprocess
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from secrets import token_hex

import psutil

from fnplane_agent.instances.secrets import SecretDirectory, SecretFiles
from fnplane_agent.logs.lines import assemble_lines
from fnplane_agent.logs.reading import LogLine
from fnplane_agent.runtimes.base import log_excerpt
from fnplane_agent.runtimes.process import log
from fnplane_agent.runtimes.process.bundles import WORKING_DIR
from fnplane_agent.runtimes.process.supervisor import RLIMIT_LOCKS, SUCCESS_MESSAGE
from fnplane_contracts.agents import Assignment
from fnplane_contracts.base import ApiModel
from fnplane_core.processes import is_running

HOST = "127.0.0.1"
INSTANCE_DIR_VARIABLE = "NVCF_INSTANCE_DIR"
_LAST_LINES_BYTES = 64 * 1024


def rlimit_marker(instance_dir: Path) -> int:
    """Return the number that tags an instance's processes, so that the agent can find and kill them.

    The number is set as their `RLIMIT_LOCKS` resource limit, which children inherit. It is so large that no genuine
    limit would equal it.
    """
    return 1 << 62 | int.from_bytes(hashlib.sha256(bytes(instance_dir)).digest()[:7])


def remove_instance_dir(instance_dir: Path) -> None:
    """Delete an instance's directory. A bundle's working directory, which can be large, is deleted in the background.

    If the agent exits first, the next one deletes what is left, as it does any directory without an instance's record.
    """
    if (working_dir := instance_dir / WORKING_DIR).exists():
        with suppress(OSError):
            # It moves one level down, so that none of the bundle's files can be taken for a record.
            (discarded := instance_dir.with_name(f"discarded-{token_hex(8)}")).mkdir()
            working_dir.rename(discarded / WORKING_DIR)
            threading.Thread(target=shutil.rmtree, args=(discarded, True), daemon=True).start()
    shutil.rmtree(instance_dir, ignore_errors=True)


class ProcessRecord(ApiModel):
    """What is saved on disk about an instance's process, so that a later agent can adopt it."""

    assignment: Assignment
    devices: list[str]
    port: int
    supervisor_pid: int
    started_at: datetime


class SupervisedProcess:
    """A process that this agent or an earlier one started under a supervisor. Implements `RunningProgram`."""

    host = HOST
    output_dir_in_function = None

    def __init__(self, instance_dir: Path, record: ProcessRecord, child: subprocess.Popen[bytes] | None = None) -> None:
        self.assignment = record.assignment
        self.devices = record.devices
        self.started_at = record.started_at
        self.port = self.health_port = record.port
        self.output_dir = instance_dir / "output"
        self.log_cursor_file = instance_dir / "log.sent"
        self._directory = instance_dir
        self._secrets = SecretDirectory(instance_dir, instance_dir)
        self._pid = record.supervisor_pid
        self._child = child
        self._liveness_pipe = os.open(instance_dir / "alive", os.O_RDONLY | os.O_NONBLOCK)
        self._was_seen_running = self._is_supervised()

    async def wait(self) -> str:
        loop, gone = asyncio.get_running_loop(), asyncio.Event()
        if self._is_supervised():
            loop.add_reader(self._liveness_pipe, gone.set)
            try:
                await gone.wait()
            finally:
                loop.remove_reader(self._liveness_pipe)
        if self._child:
            await asyncio.to_thread(self._child.wait)
        # Searching all the host's processes is slow, and a supervisor that exited normally has left none.
        is_clean = self._child is not None and self._child.returncode == 0
        while not is_clean and await asyncio.to_thread(self._kill_leftovers):  # noqa: ASYNC110  # Not our children.
            await asyncio.sleep(0.05)
        self._secrets.remove_files()
        return self._exit_message() or "The function's supervisor was killed, or its machine was restarted."

    @property
    def has_succeeded(self) -> bool:
        return self._exit_message() == SUCCESS_MESSAGE

    def write_secrets(self, secrets: SecretFiles) -> None:
        self._secrets.write(secrets)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGUSR1)

    def last_log_lines(self) -> str:
        log_bytes = b"".join(
            path.read_bytes() for name in ("log.old", "log") if (path := self._directory / name).exists()
        )
        return log_excerpt(
            log.LINE_PREFIX.sub(b"", log_bytes[-_LAST_LINES_BYTES:]).decode(errors="replace"), self._secrets.masker
        )

    def follow_log(self, cursor: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        return assemble_lines(
            log.follow(self._directory, self._is_supervised, cursor, last), self._secrets.masker, cursor
        )

    def remove(self) -> None:
        os.close(self._liveness_pipe)
        remove_instance_dir(self._directory)

    def _exit_message(self) -> str:
        """Return the sentence that the supervisor process wrote about how the function ended, or "" if there is none.

        The sentence is read from a preallocated file, so the zero bytes that pad the file are removed.
        """
        try:
            return (self._directory / "exit").read_bytes().rstrip(b"\0").decode(errors="replace")[:1000]
        except FileNotFoundError:
            return ""

    def _is_supervised(self) -> bool:
        """Return whether the instance's supervisor process is alive.

        The supervisor holds a pipe open and never writes to it. While it is alive, a read from the pipe would block.
        Once it has exited, a read returns end-of-file.
        """
        try:
            os.read(self._liveness_pipe, 1)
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
        owns_session = self._was_seen_running and not is_running(self._pid)
        has_killed, marker = False, rlimit_marker(self._directory)
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                belongs_to_instance = (
                    (owns_session and os.getsid(pid) == self._pid)
                    or resource.prlimit(pid, RLIMIT_LOCKS)[0] == marker
                    # The environment is checked last, as reading it may be denied.
                    or process.environ().get(INSTANCE_DIR_VARIABLE) == str(self._directory)
                )
                if belongs_to_instance and is_running(pid):
                    process.kill()
                    has_killed = True
        return has_killed
