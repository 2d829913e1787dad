"""The records of calls, writes and faults that a fault-injection run collects.

Times come from the machine's monotonic clock, which every process shares.
"""

import time
from dataclasses import dataclass, field
from enum import StrEnum

CONNECTION_BROKEN, NO_RESPONSE = 0, -1
"""Stand-ins for an HTTP status: the connection broke, or no response came before the caller's timeout."""

REPORTED_ERROR = -2
"""A stand-in for the HTTP status of a gRPC call that ended with an error, or of a stream with an error event."""

CALL_PATH = ("gateway", "invocation", "nats", "agent", "instance")


class Action(StrEnum):
    STOP = "stop"
    KILL = "kill"
    PAUSE = "pause"
    CUT = "cut"
    LOSE = "lose"
    """A fault that disconnects a cluster's agent until the cluster's instances are replaced elsewhere."""
    OUTAGE = "outage"
    """Kill every process of one kind, such as all the replicas of a service."""


class Kind(StrEnum):
    """The route by which a call is sent. A streamed call gets half of its answer before the function does the work."""

    DIRECT = "direct"
    STREAMED = "streamed"
    PEXEC = "pexec"
    POLLED = "polled"
    """A `pexec` call that asks for a 202 after one second, and is then polled."""
    LLM = "LLM"
    LLM_STREAMED = "streamed LLM"
    GRPC = "gRPC"
    GRPC_STREAMED = "streamed gRPC"


@dataclass(frozen=True)
class Call:
    """A call as its caller saw it. `answer` is the response's text, which for a successful call is the call's id."""

    id: str
    began: float
    ended: float
    via: str
    """The name of the process that the caller connected to: a gateway or, for gRPC, an `invocation` replica."""
    status: int
    answer: str
    kind: Kind = Kind.DIRECT
    request_id: str | None = None
    """The id with which the result was polled, or None if the call never got 202."""

    @property
    def failed(self) -> bool:
        return self.status != 200


@dataclass(frozen=True)
class Run:
    """A call as the function saw it.

    `door` is the name of the `invocation` replica that delivered the call. `cluster` is the name of both the instance's
    cluster and that cluster's agent.
    """

    call: str
    began: float
    ended: float
    door: str
    cluster: str
    instance: str
    function: str


@dataclass(frozen=True)
class FetchedResult:
    """What the `invocation` replica `door` returned, at the end of the run, for a call that had got 202."""

    call: str
    door: str
    status: int
    answer: str


@dataclass(frozen=True)
class Write:
    """A management request that creates, changes or deletes a function, a task or an API key.

    `subject` is the resource's name. `value` describes its state after the request, and is None for a deletion.
    """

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
class KeyCheck:
    """One attempt to use a revoked API key, and whether the key was accepted.

    `door` is the name of the `invocation` replica that got the request, and `asked` is when the request was sent.
    """

    key: str
    door: str
    asked: float
    accepted: bool


@dataclass(frozen=True)
class Fault:
    """One injected fault, with the names of the processes that it hit (`victims`) and the times of its phases."""

    action: Action
    role: str
    victims: frozenset[str]
    began: float
    struck: float
    """The time by which the fault had taken effect."""
    healed: float
    """The time by which the affected processes had been restarted, resumed or reconnected."""
    settled: float
    """The time by which the system had fully recovered, or else the time at which the test stopped waiting.

    Recovery means that every process was ready, earlier calls had ended, every instance had run a call from every
    `invocation` replica, and a call of every kind had succeeded.
    """
    clients: frozenset[str] = frozenset()
    """For a fault in NATS, the names of the `invocation` replicas and agents connected to the affected servers."""
    removed: frozenset[tuple[str, str]] = frozenset()
    """The instances that existed before the fault and not after it, each with its cluster."""
    management: int | None = None
    """The HTTP status of a management request that was sent while the fault had a whole service down.

    The request is one that needs that service. It is sent only in an outage of `api`, `apikeys`, `icms` or Cassandra.
    For any other fault, this is None.
    """
    replaced: float | None = None
    """If this fault cut off a cluster, the time by which its instances had been replaced on another cluster.

    It is None unless the fault is an `Action.LOSE`.
    """
    silence: float = 0
    """For how many seconds the agent `silenced` could not report to the control plane.

    An agent that is restarted is silent from its exit until the new process first connects to a gateway. It must
    report from then on, however long the rest of its start takes.
    """
    silenced: str | None = None
    lost: frozenset[str] = frozenset()
    """The clusters that `icms` declared lost during the fault, according to its logs."""

    def __str__(self) -> str:
        return f"{self.action} {', '.join(sorted(self.victims))}"

    def overlaps(self, began: float, ended: float) -> bool:
        return began <= self.settled and self.began <= ended


@dataclass(frozen=True)
class InstanceCount:
    """One function's instances: how many are wanted, which the API lists as running, and which have a process."""

    wanted: int
    listed: frozenset[str]
    processes: tuple[str, ...]
    """One instance id for each of the function's live processes, read from that process's environment."""


@dataclass
class History:
    """Everything that one fault-injection run recorded. The reliability checks read nothing else."""

    doors: tuple[str, ...]
    limits: dict[str, int]
    """The most calls that one instance may run at once, by the name of its function."""
    cluster_silence: float
    """The seconds of silence after which the control plane is set to declare a cluster lost."""
    epoch: float = field(default_factory=lambda: time.time() - time.monotonic())
    """The seconds to add to a monotonic time to get the wall-clock time, which the logs use."""
    sent: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    task_starts: list[str] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    verdicts: list[KeyCheck] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    stall: float = 0
    """The longest time by which the test's own timer fired late, in seconds.

    A high value means that the machine was overloaded, so slow responses may not be the control plane's fault.
    """

    # The remaining fields hold the state at the end of the drill.
    results: list[FetchedResult] = field(default_factory=list)
    stored: dict[str, str] = field(default_factory=dict)
    headcounts: dict[str, InstanceCount] = field(default_factory=dict)
    claimed: int = 0
    """The number of instances that hold capacity on a cluster when the fault-injection test ends."""
    mishaps: list[str] = field(default_factory=list)
    """Tracebacks in the logs, and faults from which the control plane did not recover."""

    @property
    def revocations(self) -> list[Write]:
        return [it for it in self.writes if it.subject.startswith("key-") and it.value is None and it.acknowledged]
