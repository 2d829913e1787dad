"""The lists of faults to inject. A random seed decides their order, and which replica each fault hits."""

import random
from typing import NamedTuple

from tests.system.drill.history import Action

OFF_PATH_ROLES = "autoscaler+ess+reval+tasks"
"""Four of the services that no function call passes through, joined by `+`.

These four are tested together: a single fault hits one replica of each of them.
"""


class Step(NamedTuple):
    action: Action
    role: str
    seconds: float = 0.5
    """How many seconds the test waits, with the fault in effect, before it undoes the fault.

    The wait begins after anything else that the step does, such as the restart that `restarting` asks for.
    """
    restarting: str | None = None
    """The kind of process to restart while the fault is in effect, such as `invocation` or `agent`.

    Only one process of that kind is restarted. If this is None, nothing is restarted.
    """
    start_cpus: float | None = None
    """The share of one CPU that a restarted agent gets until it has started. If this is None, it has no limit."""

    def __str__(self):
        return f"{self.action}:{self.role}{':slow-start' if self.start_cpus else ''}"


# How long each role is paused or cut off: enough for a bus connection to time out, or else for a gateway's probe to
# fail.
_SILENCE_SECONDS = dict.fromkeys(("invocation", "nats", "agent", "cassandra"), 6) | dict.fromkeys(
    ("gateway", "api", "apikeys", "icms", OFF_PATH_ROLES, "vault"), 3.5
)

FULL = (
    *(Step(action, role) for role in (*_SILENCE_SECONDS, "instance") for action in (Action.STOP, Action.KILL)),
    *(
        Step(action, role, seconds)
        for role, seconds in _SILENCE_SECONDS.items()
        for action in (Action.PAUSE, Action.CUT)
    ),
    Step(Action.PAUSE, "instance", 3.5),
    Step(Action.LOSE, "agent"),
    Step(Action.OUTAGE, "api", 4, restarting="invocation"),
    Step(Action.OUTAGE, "icms", 4, restarting="agent"),
    Step(Action.OUTAGE, "apikeys", 2),
    Step(Action.OUTAGE, "autoscaler", 2),
    Step(Action.OUTAGE, "nats", 2),
    # Together with Cassandra's start-up, this exceeds both the lifetime of cached values and the time that a cluster
    # may be silent.
    Step(Action.OUTAGE, "cassandra", 18),
)

SLOW_START = Step(Action.KILL, "agent", start_cpus=0.03)
"""A restart in which the agent takes about as long to start as a cluster may be silent. It ends every full run."""

SHORT = (
    *(Step(Action.KILL, role) for role in ("invocation", "agent", "instance", "nats")),
    Step(Action.PAUSE, "agent", 4),
    Step(Action.OUTAGE, "api", 3, restarting="invocation"),
)


def shuffled(steps, seed):
    return random.Random(seed).sample(steps, len(steps))
