"""All that a drill records. Times are of the machine's monotonic clock, which every process shares."""

import time
from dataclasses import dataclass, field
from enum import StrEnum

BROKEN, UNANSWERED = 0, -1
"""In place of a status: the connection broke, or the caller got nothing for as long as it would wait."""

CALL_PATH = ("gateway", "invocation", "nats", "agent", "instance")


class Action(StrEnum):
    STOP = "stop"
    KILL = "kill"
    PAUSE = "pause"
    CUT = "cut"
    LOSE = "lose"
    """Cut off a cluster until the plane has given up on it."""
    OUTAGE = "outage"
    """Kill every replica."""


@dataclass(frozen=True)
class Call:
    """As its caller saw it. A good answer is the call's own id."""

    id: str
    began: float
    ended: float
    gateway: str
    status: int
    answer: str

    @property
    def failed(self) -> bool:
        return self.status != 200


@dataclass(frozen=True)
class Run:
    """A call as the function saw it. `door` is the replica of `invocation`, and `cluster` names an agent too."""

    call: str
    began: float
    ended: float
    door: str
    cluster: str
    instance: str


@dataclass(frozen=True)
class Write:
    """A management request that gives `subject` a new value. None is deletion."""

    subject: str
    value: str | None
    began: float
    ended: float
    status: int
    answer: str = ""

    @property
    def acknowledged(self) -> bool:
        return 200 <= self.status < 300


@dataclass(frozen=True)
class Verdict:
    """What a door said to a key that had been revoked before `asked`."""

    key: str
    door: str
    asked: float
    accepted: bool


@dataclass(frozen=True)
class Fault:
    action: Action
    role: str
    victims: frozenset[str]
    began: float
    struck: float
    """It has taken effect."""
    healed: float
    """The victim has been started again, or is back on the network."""
    settled: float
    """Every part is ready, the calls of its time have ended, and every instance has run one from every door."""
    clients: frozenset[str] = frozenset()
    """For NATS, the parts that were connected to the victim."""
    removed: frozenset[tuple[str, str]] = frozenset()
    """The instances that were there before it and not after, each with its cluster."""
    management: int | None = None
    """In an outage, the status of a request that needs the victim."""
    replaced: float | None = None
    """When a lost cluster's instances ran elsewhere."""

    def __str__(self) -> str:
        return f"{self.action} {', '.join(sorted(self.victims))}"

    def overlaps(self, began: float, ended: float) -> bool:
        return began <= self.settled and self.began <= ended


@dataclass(frozen=True)
class Headcount:
    """Of one function's instances."""

    wanted: int
    listed: frozenset[str]
    processes: tuple[str, ...]
    """The instance that each live process takes itself for."""


@dataclass
class History:
    doors: tuple[str, ...]
    limit: int
    """How many calls an instance may run at once."""
    epoch: float = field(default_factory=lambda: time.time() - time.monotonic())
    """Added to a time, it gives that of the logs."""
    sent: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    task_starts: list[str] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    stall: float = 0
    """The most that the drill's own timer was late, which tells a starved machine from a slow plane."""

    # As found at the end.
    stored: dict[str, str] = field(default_factory=dict)
    headcounts: dict[str, Headcount] = field(default_factory=dict)
    claimed: int = 0
    """How many instances the clusters' ledgers hold room for."""
    mishaps: list[str] = field(default_factory=list)
    """Tracebacks in the logs, and faults from which the plane did not recover."""

    @property
    def revocations(self) -> list[Write]:
        return [it for it in self.writes if it.subject.startswith("key-") and it.value is None and it.acknowledged]
