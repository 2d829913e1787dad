"""The process runtime, which runs instances as processes on the agent's host.

Each instance has a supervisor process, and a directory that is named after the instance. A restarted agent takes the
instances over from those directories.
"""

import logging
import marshal
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from fnplane_agent.artifacts.cache import directory_variables
from fnplane_agent.bundles.sandbox import command_with_port
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import DEFAULT_VARIABLES, result_variables
from fnplane_agent.instances.secrets import ACCOUNTS_SECRETS_FILE, SECRETS_FILE, SecretDirectory
from fnplane_agent.runtimes.base import RunningProgram, StartRequest
from fnplane_agent.runtimes.process.bundles import WORKING_DIR, host_sandbox, prepare_bundle
from fnplane_agent.runtimes.process.spawning import spawn_supervisor
from fnplane_agent.runtimes.process.workload import (
    INSTANCE_DIR_VARIABLE,
    ProcessRecord,
    SupervisedProcess,
    remove_instance_dir,
    rlimit_marker,
)
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.workloads import PROCESS_SCHEME
from fnplane_core.clock import utc_now
from fnplane_core.files import write_atomically

log = logging.getLogger(__name__)

_RECORD_FILE = "instance.json"
_INHERITED_VARIABLES = re.compile(r"PATH|HOME|LANG|LANGUAGE|LC_\w+")


class ProcessRuntime:
    """Runs instances as processes on the agent's host, each under its own supervisor. Implements `Runtime`."""

    kind = RuntimeKind.PROCESS
    error: str | None = None
    firewall_error = None

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def bundle_entries(self) -> set[str]:
        return set()

    async def watch(self, on_change: Callable[[], None]) -> None:
        pass

    async def start(self, request: StartRequest) -> RunningProgram:
        instance_dir = self._directory / request.assignment.instance_id
        try:
            (instance_dir / "output").mkdir(parents=True)
            (secrets := SecretDirectory(instance_dir, instance_dir)).write(request.secrets)
            if request.bundle:
                await prepare_bundle(request, request.bundle, instance_dir, secrets.masker)
            await request.before_start()
            for mount_path, cache_path in request.artifacts.items():
                (instance_dir / mount_path).parent.mkdir(parents=True, exist_ok=True)
                (instance_dir / mount_path).symlink_to(cache_path)
            return await self._start(request, instance_dir)
        except BaseException as error:
            remove_instance_dir(instance_dir)
            if isinstance(error, OSError):
                raise StartFailed(f"The agent could not start a process: {error.strerror}.") from error
            raise

    def adopt(self) -> list[RunningProgram]:
        workloads: list[RunningProgram] = []
        for instance_dir in self._directory.iterdir():
            try:
                record = ProcessRecord.model_validate_json((instance_dir / _RECORD_FILE).read_bytes())
                workloads.append(SupervisedProcess(instance_dir, record))
            except (FileNotFoundError, ValidationError):
                # Nothing starts before its record is complete. A power cut can lose a function's record, but a task's
                # is synced to disk.
                shutil.rmtree(instance_dir, ignore_errors=True)
            except NotADirectoryError:
                log.warning("%s is not an instance's directory", instance_dir)
        return workloads

    async def _start(self, request: StartRequest, instance_dir: Path) -> SupervisedProcess:
        """Start the supervisor process that will run the instance's command.

        The supervisor at first only waits. The agent saves the supervisor's pid and other details on disk, and only
        then sends it the command to run. If the agent crashes at any point, a restarted agent can therefore find every
        function that is running.
        """
        child, port = await spawn_supervisor(instance_dir)
        assert child.stdin
        with child.stdin:
            assignment = request.assignment
            record = ProcessRecord(
                assignment=assignment,
                devices=request.devices,
                port=port,
                supervisor_pid=child.pid,
                started_at=utc_now(),
            )
            supervisor_input = _supervisor_input(request, instance_dir, port)
            write_atomically(instance_dir / _RECORD_FILE, record.model_dump_json(), durable=assignment.launch.runs_once)
            process = SupervisedProcess(instance_dir, record, child)
            child.stdin.write(supervisor_input)
        return process


def _supervisor_input(request: StartRequest, instance_dir: Path, port: int) -> bytes:
    """Return the message that tells a supervisor what to run."""
    assignment, devices = request.assignment, request.devices
    launch = assignment.launch
    directory, command = launch.image.removeprefix(PROCESS_SCHEME), command_with_port(launch, port)
    inherited = {name: value for name, value in os.environ.items() if _INHERITED_VARIABLES.fullmatch(name)}
    injected = {
        "PORT": str(port),
        "CUDA_VISIBLE_DEVICES": ",".join(devices),
        INSTANCE_DIR_VARIABLE: str(instance_dir),
        "SECRETS_PATH": str(instance_dir / SECRETS_FILE),
        "ACCOUNTS_SECRETS_PATH": str(instance_dir / ACCOUNTS_SECRETS_FILE),
        **result_variables(assignment, str(instance_dir / "output")),
        **directory_variables(launch, instance_dir),
    }
    environment = {**inherited, **DEFAULT_VARIABLES, **request.environment, **injected}
    if bundle := request.bundle:
        sandbox = host_sandbox(bundle, instance_dir)
        directory, command = str(instance_dir / WORKING_DIR), sandbox.command(launch, port)
        # The agent's own Python comes last, for a host that has no program called `python`.
        path = os.pathsep.join([environment.get("PATH", os.defpath), str(Path(sys.executable).parent)])
        environment |= sandbox.variables(launch, port) | {"PATH": path}
    read_only = str(bundle.root) if bundle else None
    return marshal.dumps((directory, command, environment, rlimit_marker(instance_dir), read_only))
