"""One instance's container, and the host directory that holds its saved details, secrets and output files."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
from pydantic import Field

from fnplane_agent.instances.identity import TASK_RESULTS_DIR
from fnplane_agent.instances.secrets import SecretDirectory, SecretFiles
from fnplane_agent.logs.lines import assemble_lines
from fnplane_agent.logs.reading import LogLine, TimestampedRecord, follow_timestamped
from fnplane_agent.runtimes.base import EXCERPT_LINES, log_excerpt
from fnplane_agent.runtimes.docker import podman_log
from fnplane_agent.runtimes.docker.engine import ContainerEngine, EngineError, EngineNotFound
from fnplane_agent.runtimes.docker.permissions import make_accessible
from fnplane_agent.runtimes.docker.progress_bars import ProgressBarWatcher
from fnplane_agent.runtimes.docker.spec import LOOPBACK, BindMount, Relabel
from fnplane_contracts.agents import Assignment
from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import Unavailable
from fnplane_core.loops import background
from fnplane_relay.worker.assets import ASSETS_DIR_NAME

_OUTPUT_DIR = "/var/inf/response"
_RETRY_SECONDS = 0.5
_SIGKILL_EXIT_CODE = 128 + 9
_NOT_STARTED_STATUSES = ("created", "configured", "initialized")


class ContainerRecord(ApiModel):
    """The details of a container that the agent saves on disk.

    With them, a restarted agent can relay calls to the container even while Docker or Podman is not responding.
    """

    assignment: Assignment
    devices: list[str]
    host: str = LOOPBACK
    port: int = 0
    health_port: int = 0
    started_at: datetime
    bundle_entries: list[str] = Field(default_factory=list)
    """The directories of the bundle cache that the container uses."""


class ContainerDir:
    """The directory on the host that holds one container's files. It is named after the container.

    Some of its subdirectories are mounted in the container, where every user can read them. On the host, only the
    agent's user can enter the directory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.record = path / "instance.json"
        self.image_id = path / "image"
        """The file that names the container's image. It is written before the container can create any file."""
        self.podman_log = path / "podman.log"
        self.output = path / "output"
        self.working_dir = path / "app"
        """The instance's own copy of its bundle, if it has one."""
        self.writable_dirs = (self.output, self.working_dir)
        self.assets = path / ASSETS_DIR_NAME
        self._secrets = path / "secrets"
        self.secrets = SecretDirectory(self._secrets, path, mode=0o644)

    def create(self, *, is_task: bool) -> list[BindMount]:
        """Create the host directory for one container's output, assets and secrets, and return its bind mounts."""
        secrets = self.create_with_secrets()
        for mounted in (self.output, self.assets):
            mounted.mkdir()
            mounted.chmod(0o777 if is_task and mounted == self.output else 0o755)
        output_target = TASK_RESULTS_DIR if is_task else _OUTPUT_DIR
        output = BindMount(self.output, output_target, writable=True, relabel=Relabel.PRIVATE)
        assets = BindMount(self.assets, f"/var/inf/{ASSETS_DIR_NAME}", writable=False, relabel=Relabel.PRIVATE)
        return [secrets, output] if is_task else [secrets, output, assets]

    def create_with_secrets(self) -> BindMount:
        """Create the host directory with only its subdirectory for secrets, and return the bind mount of that."""
        self.path.mkdir(mode=0o700)
        self._secrets.mkdir()
        self._secrets.chmod(0o755)
        return BindMount(self._secrets, "/var/secrets", writable=False, relabel=Relabel.PRIVATE)


def container_address(inspected: Mapping[str, Any], port: int) -> tuple[str, int]:
    """Return the host and port at which the agent reaches a container's `port`.

    If the agent's host is on the container's network, the result is the container's own IP address and `port`.
    Otherwise, as with rootless Docker or Podman, the result is a loopback port that the engine forwards to the
    container.

    The container's own address is preferred. If the function has died, a connection to that address is refused, so the
    agent knows that the call was not delivered and can be retried. A forwarded port accepts the connection even then,
    so the agent cannot tell whether the function received the call.
    """
    settings = inspected["NetworkSettings"]
    host_addresses = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    for network in (settings.get("Networks") or {}).values():
        if network.get("Gateway") in host_addresses and network.get("IPAddress"):
            return network["IPAddress"], port
    published = (settings.get("Ports") or {}).get(f"{port}/tcp")
    return LOOPBACK, int(published[0]["HostPort"]) if published else 0  # An exited container has no published port.


class DockerContainer:
    """A container that this agent or an earlier one started. Implements `RunningProgram`."""

    output_dir_in_function = _OUTPUT_DIR

    def __init__(
        self,
        engine: ContainerEngine,
        directory: ContainerDir,
        record: ContainerRecord,
        discard: Callable[[ContainerDir], None],
    ) -> None:
        self.assignment = record.assignment
        self.devices = record.devices
        self.started_at = record.started_at
        self.host, self.port, self.health_port = record.host, record.port, record.health_port
        self.output_dir = directory.output
        self.log_cursor_file = directory.path / "log.sent"
        self._engine = engine
        self._directory = directory
        self._discard = discard
        self._signals = {"SIGTERM": asyncio.Event(), "SIGKILL": asyncio.Event()}
        self._log_tail = ""
        self._progress_bars = ProgressBarWatcher(engine, directory.name)
        self._has_ended = False
        self.has_succeeded = False

    async def wait(self) -> str:
        """Wait until Docker or Podman confirms that the container has exited, and return a sentence that says why.

        There is no timeout. While it waits, this method also sends the container any signal that `terminate` or `kill`
        has requested. Those two methods send nothing themselves, so they have no effect unless this method is running.
        """
        async with background(self._progress_bars.watch(), *map(self._send_signal_on_request, self._signals)):
            while (cause := await self._wait_for_exit()) is None:  # noqa: ASYNC110  # Nothing announces that an engine is back.
                await asyncio.sleep(_RETRY_SECONDS)
        self._has_ended = True
        self._directory.secrets.remove_files()
        return cause

    def write_secrets(self, secrets: SecretFiles) -> None:
        self._directory.secrets.write(secrets)

    def terminate(self) -> None:
        self._signals["SIGTERM"].set()

    def kill(self) -> None:
        self._signals["SIGKILL"].set()

    def last_log_lines(self) -> str:
        return self._log_tail

    def follow_log(self, cursor: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        # Fall back to the engine's API: Docker writes no such file, and only Podman's user may be able to read it.
        read = self._read_podman_file if os.access(self._directory.podman_log, os.R_OK) else self._read_engine_log
        fragments = follow_timestamped(read, lambda: self._has_ended, cursor, last)
        return assemble_lines(fragments, self._directory.secrets.masker, cursor, self._progress_bars.follow())

    def remove(self) -> None:
        self._discard(self._directory)

    def _read_podman_file(self, since: int, last: int | None) -> AsyncGenerator[TimestampedRecord, None]:
        return podman_log.read_log(self._directory.podman_log, since, last, lambda: self._has_ended)

    async def _read_engine_log(self, since: int, last: int | None) -> AsyncGenerator[TimestampedRecord, None]:
        """Yield the container's log records from the API of Docker or Podman.

        If the container exits while its log is being followed, this stops at once, because Podman drops random lines
        from the stream at that point. The caller then calls this method again, to read the remaining lines from the
        finished log.
        """
        follow = not self._has_ended
        async with aclosing(self._engine.read_log(self._directory.name, since, last, follow=follow)) as lines:
            async for line in lines:
                if follow and self._has_ended:
                    return
                yield line

    async def _wait_for_exit(self) -> str | None:
        """Wait for the container to exit, and return a sentence that says how it ended.

        Return None if the container engine failed to answer, or if the container is still running. The caller should
        then call this again.
        """
        name, inspected = self._directory.name, None
        try:
            inspected = await self._engine.inspect(name)
            # A container that was never started misleadingly has exit code 0.
            if inspected["State"]["Status"] in _NOT_STARTED_STATUSES:
                return "The function was not started, as its agent stopped while making its container."
            with suppress(EngineError):
                await self._engine.wait(name)
            inspected = await self._engine.inspect(name)
            if inspected["State"]["Running"] or inspected["State"]["Paused"]:
                return None
            with suppress(EngineError):
                self._log_tail = log_excerpt(
                    await self._engine.tail_log(name, EXCERPT_LINES), self._directory.secrets.masker
                )
            await self._make_files_accessible(inspected)
        except EngineNotFound:
            if inspected:
                with suppress(Unavailable):
                    await self._make_files_accessible(inspected)
            return "The function's container was removed from its host."
        except (Unavailable, EngineError):
            return None
        self.has_succeeded = inspected["State"]["ExitCode"] == 0
        return _exit_cause(inspected)

    async def _make_files_accessible(self, inspected: Mapping[str, Any]) -> None:
        image_id, labels = inspected["Image"], inspected["Config"]["Labels"]
        for writable in self._directory.writable_dirs:
            await make_accessible(self._engine, self._directory.name, image_id, labels, writable)

    async def _send_signal_on_request(self, signal: str) -> None:
        """Wait until the method `terminate` or `kill` asks for `signal` to be sent, then send it to the container.

        Sending is retried until Docker or Podman accepts the request.
        """
        await self._signals[signal].wait()
        while True:
            with suppress(Unavailable, EngineError):
                return await self._engine.signal(self._directory.name, signal)
            await asyncio.sleep(_RETRY_SECONDS)


def _exit_cause(inspected: Mapping[str, Any]) -> str:
    code, memory = inspected["State"]["ExitCode"], f"{inspected['HostConfig']['Memory'] >> 20} MiB"
    if inspected["State"]["OOMKilled"]:
        return f"The function ran out of memory, of which it may use {memory}, and exited with code {code}."
    if code == _SIGKILL_EXIT_CODE:  # An engine can miss the kernel's out-of-memory event.
        return (
            f"The function exited with code {code}: it was killed, or ran out of memory, of which it may use {memory}."
        )
    return f"The function exited with code {code}."
