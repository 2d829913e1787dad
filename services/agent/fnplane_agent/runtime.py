"""What the agent needs of a way to run instances on its own machine."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Protocol

from fnplane_agent.attendant import Endpoint
from fnplane_agent.logs import LogLine
from fnplane_agent.masking import Masker
from fnplane_agent.secrets import SecretFiles
from fnplane_core.clients.agent_link import Assignment, RuntimeEvent
from fnplane_core.workloads import RuntimeKind

LOG_LINES = 20
_LOG_CHARS, _MASKED_CHARS = 4000, 64 * 1024


def last_lines(log: str, masker: Masker) -> str:
    """The end of a log, for a failure's report: masked, and with only the last state of each progress bar."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in log.removesuffix("\n").split("\n")[-LOG_LINES:]]
    return masker.mask("\n".join(lines)[-_MASKED_CHARS:])[-_LOG_CHARS:]


@dataclass(frozen=True)
class Order:
    """What to start."""

    assignment: Assignment
    devices: list[str]
    environment: Mapping[str, str]
    secrets: SecretFiles = field(repr=False)
    artifacts: Mapping[PurePosixPath, Path]
    """The directory of each model and resource, by where the instance is to see it, such as `models/llama`."""
    note: Callable[[RuntimeEvent], None]
    before_start: Callable[[], Awaitable[None]]
    """To be awaited when all is ready, just before anything runs."""


class Launched(Endpoint, Protocol):
    """A function that was started, by this agent or by one before it. It outlives the agent."""

    @property
    def assignment(self) -> Assignment: ...
    @property
    def started_at(self) -> datetime: ...
    @property
    def devices(self) -> list[str]: ...
    @property
    def has_succeeded(self) -> bool:
        """Whether it has ended, with exit code 0."""

    async def ended(self) -> str:
        """Wait until nothing of it runs, and say how it ended, as a sentence."""

    def write_secrets(self, secrets: SecretFiles) -> None:
        """Replace its secrets' files."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def last_log_lines(self) -> str:
        """With its secrets masked."""

    def follow_log(self, place: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        """As `FollowLog` has it, with its secrets masked."""

    @property
    def log_bookmark(self) -> Path:
        """A file that lasts as long as it does, for how far its log has been exported."""

    def remove(self) -> None:
        """Forget an ended instance."""


class Runtime(Protocol):
    kind: RuntimeKind
    trouble: str | None
    """Why it can start nothing just now."""

    @property
    def firewall_trouble(self) -> str | None:
        """Why it cannot keep its containers from their host, and so may start only those of the cluster's owner."""

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Do its background work, if it has any, and tell of each change in its troubles."""

    async def start(self, order: Order) -> Launched:
        """Raises `StartFailed`, or `Unavailable` to be tried again. If cancelled, it leaves nothing."""

    def adopt(self) -> list[Launched]:
        """Whatever an earlier agent left, running or ended."""
