"""What the agent needs of a way to run instances on its own machine."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Protocol

from fnplane_core.clients.agent_link import Assignment
from fnplane_core.clients.ess import SecretData
from fnplane_core.workloads import RuntimeKind


class StartFailed(Exception):
    """The message is the cause, as a sentence."""


class Launched(Protocol):
    """A function that was started, by this agent or by one before it. It outlives the agent."""

    @property
    def assignment(self) -> Assignment: ...
    @property
    def devices(self) -> list[str]: ...
    @property
    def started_at(self) -> datetime: ...
    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    @property
    def health_port(self) -> int: ...
    @property
    def output_dir(self) -> Path: ...

    async def ended(self) -> str:
        """Wait until nothing of it runs, and say how it ended, as a sentence."""

    def write_secrets(self, secrets: SecretData) -> None:
        """Replace its secrets file, so that a reader sees the old one or the new."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def last_log_lines(self) -> str: ...

    def remove(self) -> None:
        """Forget an ended instance."""


class Runtime(Protocol):
    kind: RuntimeKind

    async def start(
        self, assignment: Assignment, devices: list[str], environment: Mapping[str, str], secrets: SecretData | None
    ) -> Launched:
        """Raises `StartFailed`."""

    def adopt(self) -> list[Launched]:
        """Whatever an earlier agent left, running or ended."""
