"""The process runtime: starts and adopts supervised processes, each in a directory named after its instance."""

import logging
import marshal
import os
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fnplane_agent.identity import result_variables
from fnplane_agent.instance import StartFailed
from fnplane_agent.logs import UNBUFFERED
from fnplane_agent.models.paths import directory_variables
from fnplane_agent.process.launched import HOST, MARKER, Process, ProcessRecord, mark_of
from fnplane_agent.process.supervisor import EXIT_BYTES
from fnplane_agent.runtime import Launched, Order
from fnplane_agent.secrets import ACCOUNTS_SECRETS, SECRETS, SecretDirectory
from fnplane_core.clock import utc_now
from fnplane_core.files import write_atomically
from fnplane_core.workloads import PROCESS_SCHEME, RuntimeKind

log = logging.getLogger(__name__)

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_RECORD = "instance.json"
_INHERITED = re.compile(r"PATH|HOME|LANG|LANGUAGE|LC_\w+")
_PORT_IN_ARGS = re.compile(r"\$PORT\b|\$\{PORT\}")
# These are below the kernel's ephemeral range, where an outgoing connection could take a port while a model loads.
_PORTS = range(20_000, 30_000)


class ProcessRuntime:
    """Runs instances as processes on the agent's host, each under its own supervisor. Implements `Runtime`."""

    kind = RuntimeKind.PROCESS
    trouble: str | None = None
    firewall_trouble = None

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._ports: dict[Path, int] = {}

    async def watch(self, on_change: Callable[[], None]) -> None:
        pass

    async def start(self, order: Order) -> Launched:
        home = self._directory / order.assignment.instance_id
        await order.before_start()
        try:
            (home / "output").mkdir(parents=True)
            SecretDirectory(home, home).write(order.secrets)
            for seen, kept in order.artifacts.items():
                (home / seen).parent.mkdir(parents=True, exist_ok=True)
                (home / seen).symlink_to(kept)
            port = self._ports[home] = self._free_port()
            return self._start(order, home, port)
        except OSError as error:
            shutil.rmtree(home, ignore_errors=True)
            raise StartFailed(f"The agent could not start a process: {error.strerror}.") from error

    def adopt(self) -> list[Launched]:
        found: list[Launched] = []
        for home in self._directory.iterdir():
            try:
                record = ProcessRecord.model_validate_json((home / _RECORD).read_bytes())
                found.append(Process(home, record))
                self._ports[home] = record.port
            except (FileNotFoundError, ValidationError):
                # Nothing starts before its record is complete. A power cut can lose a function's record, but a task's
                # is synced to disk.
                shutil.rmtree(home, ignore_errors=True)
            except NotADirectoryError:
                log.warning("%s is not an instance's directory", home)
        return found

    def _start(self, order: Order, home: Path, port: int) -> Process:
        """Start a supervisor, save its record, and only then send it the command to run."""
        assignment, devices = order.assignment, order.devices
        launch = assignment.launch
        command = [_PORT_IN_ARGS.sub(str(port), word) for word in shlex.split(launch.args)]
        inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        ours = {
            "PORT": str(port),
            "CUDA_VISIBLE_DEVICES": ",".join(devices),
            MARKER: str(home),
            "SECRETS_PATH": str(home / SECRETS),
            "ACCOUNTS_SECRETS_PATH": str(home / ACCOUNTS_SECRETS),
            **result_variables(assignment, str(home / "output")),
            **directory_variables(launch, home),
        }
        environment = {**inherited, **UNBUFFERED, **order.environment, **ours}
        task = (launch.image.removeprefix(PROCESS_SCHEME), command, environment, mark_of(home))
        (home / "log").touch()
        with (home / "exit").open("wb") as exit_file:  # Preallocate, as the disk may be full when the function ends.
            os.posix_fallocate(exit_file.fileno(), 0, EXIT_BYTES)
        os.mkfifo(home / "alive", 0o600)
        alive = os.open(home / "alive", os.O_RDWR)
        try:
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", _SUPERVISOR, str(alive)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=home,
                env={},
                pass_fds=[alive],
                start_new_session=True,
            )
        finally:
            os.close(alive)
        assert child.stdin
        with child.stdin:
            record = ProcessRecord(
                assignment=assignment, devices=devices, port=port, supervisor_pid=child.pid, started_at=utc_now()
            )
            write_atomically(home / _RECORD, record.model_dump_json(), durable=launch.task is not None)
            process = Process(home, record, child)
            child.stdin.write(marshal.dumps(task))
        return process

    def _free_port(self) -> int:
        """Return a port that is free, and is not reserved for an instance that has yet to listen on it."""
        self._ports = {home: port for home, port in self._ports.items() if home.exists()}
        for port in random.sample(_PORTS, 200):
            if port not in self._ports.values():
                with suppress(OSError), socket.socket() as probe:
                    probe.bind((HOST, port))
                    return port
        raise OSError(0, f"no port is free from {_PORTS.start} to {_PORTS.stop - 1}")
