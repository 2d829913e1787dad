"""One instance's container, and the host directory that holds its record, its secrets and its outputs."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from fnplane_agent.docker import podman_log
from fnplane_agent.docker.blueprint import LOOPBACK, Bind
from fnplane_agent.docker.engine import Engine, Missing, Refused
from fnplane_agent.docker.permissions import open_up
from fnplane_agent.docker.progress import ProgressBars
from fnplane_agent.identity import RESULTS
from fnplane_agent.lines import lines_of
from fnplane_agent.logs import LogLine, Stamped, follow_stamped
from fnplane_agent.runtime import LOG_LINES, last_lines
from fnplane_agent.secrets import SecretDirectory, SecretFiles
from fnplane_core.clients.agent_link import Assignment
from fnplane_core.errors import Unavailable
from fnplane_core.loops import background
from fnplane_core.wire import Wire
from fnplane_relay.worker.assets import ASSETS

_OUTPUT_DIR = "/var/inf/response"
_RETRY_SECONDS = 0.5
_KILLED = 128 + 9
_NOT_STARTED = ("created", "configured", "initialized")


class ContainerRecord(Wire):
    """What is saved on disk about a container, so that a later agent can serve calls even if the engine is down."""

    assignment: Assignment
    devices: list[str]
    host: str = LOOPBACK
    port: int = 0
    health_port: int = 0
    started_at: datetime


class Home:
    """The host directory of one container, which has the container's name.

    Every user in the container can read the mounted subdirectories. Other users on the host cannot.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.record = path / "instance.json"
        self.podman_log = path / "podman.log"
        self.output = path / "output"
        self.assets = path / ASSETS
        self._secrets = path / "secrets"
        self.secrets = SecretDirectory(self._secrets, path, mode=0o644)

    def make(self, *, is_task: bool) -> list[Bind]:
        """Create the directory and its subdirectories, and return the mounts for the container."""
        self.path.mkdir(mode=0o700)
        for mounted in (self.output, self.assets, self._secrets):
            mounted.mkdir()
            mounted.chmod(0o777 if is_task and mounted == self.output else 0o755)
        return [
            Bind(self._secrets, "/var/secrets", writable=False, private=True),
            Bind(self.output, RESULTS if is_task else _OUTPUT_DIR, writable=True, private=True),
            *([] if is_task else [Bind(self.assets, f"/var/inf/{ASSETS}", writable=False, private=True)]),
        ]


def address(inspected: Mapping[str, Any], port: int) -> tuple[str, int]:
    """Return the host and port at which the agent reaches a container's `port`.

    This is the container's own IP address if the agent's host is on its network. Otherwise, as with a rootless engine,
    it is a port published on loopback. The direct address is better: the engine's proxy accepts a connection even when
    the function is dead, and such a call cannot safely be retried.
    """
    settings = inspected["NetworkSettings"]
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    for network in (settings.get("Networks") or {}).values():
        if network.get("Gateway") in own and network.get("IPAddress"):
            return network["IPAddress"], port
    published = (settings.get("Ports") or {}).get(f"{port}/tcp")
    return LOOPBACK, int(published[0]["HostPort"]) if published else 0  # An exited container has no published port.


class Container:
    """A container that this agent or an earlier one started. Implements `Workload`."""

    output_dir_as_seen = _OUTPUT_DIR

    def __init__(self, engine: Engine, home: Home, record: ContainerRecord, discard: Callable[[Home], None]) -> None:
        self.assignment = record.assignment
        self.devices = record.devices
        self.started_at = record.started_at
        self.host, self.port, self.health_port = record.host, record.port, record.health_port
        self.output_dir = home.output
        self.log_bookmark = home.path / "log.sent"
        self._engine = engine
        self._home = home
        self._discard = discard
        self._signals = {"SIGTERM": asyncio.Event(), "SIGKILL": asyncio.Event()}
        self._log = ""
        self._bars = ProgressBars(engine, home.name)
        self._has_ended = False
        self.has_succeeded = False

    async def ended(self) -> str:
        """Wait until the engine confirms that the container has exited, and return the cause as a sentence.

        There is no timeout. The signals that `terminate` and `kill` request are sent only while this waits.
        """
        async with background(self._bars.watch(), *map(self._send_when_due, self._signals)):
            while (cause := await self._exit()) is None:  # noqa: ASYNC110  # Nothing announces that an engine is back.
                await asyncio.sleep(_RETRY_SECONDS)
        self._has_ended = True
        self._home.secrets.remove_files()
        return cause

    def write_secrets(self, secrets: SecretFiles) -> None:
        self._home.secrets.write(secrets)

    def terminate(self) -> None:
        self._signals["SIGTERM"].set()

    def kill(self) -> None:
        self._signals["SIGKILL"].set()

    def last_log_lines(self) -> str:
        return self._log

    def follow_log(self, place: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        # Fall back to the engine's API: Docker writes no such file, and only Podman's user may be able to read it.
        read = self._read_file if os.access(self._home.podman_log, os.R_OK) else self._read_log
        fragments = follow_stamped(read, lambda: self._has_ended, place, last)
        return lines_of(fragments, self._home.secrets.masker, place, self._bars.follow())

    def remove(self) -> None:
        self._discard(self._home)

    def _read_file(self, since: int, last: int | None) -> AsyncGenerator[Stamped, None]:
        return podman_log.read_log(self._home.podman_log, since, last, lambda: self._has_ended)

    async def _read_log(self, since: int, last: int | None) -> AsyncGenerator[Stamped, None]:
        """Yield log records from the engine's API, and stop following as soon as the container has exited.

        Just after an exit, Podman drops lines at random from a followed log, so the caller reads the rest again.
        """
        follow = not self._has_ended
        async with aclosing(self._engine.read_log(self._home.name, since, last, follow=follow)) as lines:
            async for line in lines:
                if follow and self._has_ended:
                    return
                yield line

    async def _exit(self) -> str | None:
        """Wait for the container to exit and return the cause, or return None if the caller should try again."""
        name = self._home.name
        try:
            # Such a container misleadingly has exit code 0.
            if (await self._engine.inspect(name))["State"]["Status"] in _NOT_STARTED:
                return "The function was not started, as its agent stopped while making its container."
            with suppress(Refused):
                await self._engine.wait(name)
            inspected = await self._engine.inspect(name)
            if inspected["State"]["Running"] or inspected["State"]["Paused"]:
                return None
            with suppress(Refused):
                self._log = last_lines(await self._engine.log(name, LOG_LINES), self._home.secrets.masker)
            await open_up(self._engine, name, inspected, self._home.output)
        except Missing:
            return "The function's container was removed from its host."
        except (Unavailable, Refused):
            return None
        self.has_succeeded = inspected["State"]["ExitCode"] == 0
        return _cause(inspected)

    async def _send_when_due(self, signal: str) -> None:
        """Wait until the signal is requested, then send it, retrying until the engine accepts it."""
        await self._signals[signal].wait()
        while True:
            with suppress(Unavailable, Refused):
                return await self._engine.signal(self._home.name, signal)
            await asyncio.sleep(_RETRY_SECONDS)


def _cause(inspected: Mapping[str, Any]) -> str:
    code, memory = inspected["State"]["ExitCode"], f"{inspected['HostConfig']['Memory'] >> 20} MiB"
    if inspected["State"]["OOMKilled"]:
        return f"The function ran out of memory, of which it may use {memory}, and exited with code {code}."
    if code == _KILLED:  # An engine can miss the kernel's out-of-memory event.
        return (
            f"The function exited with code {code}: it was killed, or ran out of memory, of which it may use {memory}."
        )
    return f"The function exited with code {code}."
