"""The interface of a runtime, which starts instances as processes or containers on the agent's own host.

An instance's process or container is called its workload.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Protocol

from fnplane_agent.bundles.cache import CachedBundle
from fnplane_agent.instances.monitor import FunctionEndpoint
from fnplane_agent.instances.secrets import SecretFiles
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.logs.reading import LogLine
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.enums import RuntimeKind

EXCERPT_LINES = 20
_EXCERPT_CHARS, _MASKED_CHARS = 4000, 64 * 1024


def log_excerpt(log: str, masker: SecretMasker) -> str:
    """Return the last lines of a log, for inclusion in a failure report.

    Secrets are masked, and each progress bar is reduced to the text that it showed last.
    """
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in log.removesuffix("\n").split("\n")[-EXCERPT_LINES:]]
    return masker.mask("\n".join(lines)[-_MASKED_CHARS:])[-_EXCERPT_CHARS:]


@dataclass(frozen=True)
class StartRequest:
    """Everything that a runtime needs to start one instance."""

    assignment: Assignment
    devices: list[str]
    environment: Mapping[str, str] = field(repr=False)
    secrets: SecretFiles = field(repr=False)
    artifacts: Mapping[PurePosixPath, Path]
    """The cache directory of each model and resource, keyed by its mount path, such as `models/llama`."""
    bundle: CachedBundle | None
    record_event: Callable[[RuntimeEvent], None]
    before_start: Callable[[], Awaitable[None]]
    """A callback that the runtime awaits just before it starts the instance's process or container."""


class RunningProgram(FunctionEndpoint, Protocol):
    """An instance's process or container. It can outlive the agent, so an earlier agent may have started it."""

    @property
    def assignment(self) -> Assignment: ...
    @property
    def started_at(self) -> datetime: ...
    @property
    def devices(self) -> list[str]: ...
    @property
    def has_succeeded(self) -> bool:
        """Whether the workload has exited with code 0."""

    async def wait(self) -> str:
        """Wait until all of the instance's processes have exited, and return a sentence that says how it ended."""

    def write_secrets(self, secrets: SecretFiles) -> None:
        """Replace the files from which the workload reads its secrets."""

    def terminate(self) -> None:
        """Ask the workload to exit, with SIGTERM."""

    def kill(self) -> None:
        """Kill the function's or task's program with SIGKILL."""

    def last_log_lines(self) -> str:
        """Return the last lines of the instance's log, with secrets masked.

        Call this only after `wait` has returned.
        """

    def follow_log(self, cursor: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        """Yield the lines of this process's or container's log, with the instance's secrets masked.

        Reading starts after the saved position `cursor`. If `last` is given, skip ahead to roughly the final `last`
        lines that exist now.
        """

    @property
    def log_cursor_file(self) -> Path:
        """The file that records how much of the log has been exported to the account's telemetry endpoint.

        The file is deleted when the instance's other files are.
        """

    def remove(self) -> None:
        """Delete the files and anything else that this process or container has left behind after ending."""


class Runtime(Protocol):
    """A way to run workloads on the agent's host, as processes or as containers."""

    kind: RuntimeKind
    error: str | None
    """Why this runtime, such as Docker, cannot start instances now, or None if it can."""

    @property
    def firewall_error(self) -> str | None:
        """Why the agent could not set up the firewall that protects the host from containers. Normally None.

        Without that firewall, other accounts' code cannot be trusted on this host. So while this is set, the runtime
        starts instances only for the account that owns the cluster.
        """

    def bundle_entries(self) -> set[str]:
        """Return the directories of the bundle cache that instances need, if their launches alone do not tell."""

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Run the runtime's background work, such as checking that the container engine responds.

        Call `on_change` whenever the runtime's `error` (why it cannot start instances) or its `firewall_error` (why its
        firewall rules are not in force) changes.
        """

    async def start(self, request: StartRequest) -> RunningProgram:
        """Start an instance's process or container. If the call is cancelled, nothing is left behind.

        Raises `StartFailed` for a permanent failure, or `Unavailable` if the caller should try again.
        """

    def adopt(self) -> list[RunningProgram]:
        """Return the processes or containers that an earlier run of the agent left, whether running or ended."""
