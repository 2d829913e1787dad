"""Which faults a drill has. A seed decides their order, and which replica each one strikes."""

import random
from typing import NamedTuple

from tests.drill.history import Action

SIDELINES = "autoscaler+ess+reval+tasks"
"""No call passes through these, so one replica of each is struck at once."""


class Step(NamedTuple):
    action: Action
    role: str
    seconds: float = 0.5
    """For how long it lasts once it has taken effect."""
    restarting: str | None = None
    """The role of a part that is restarted meanwhile."""

    def __str__(self):
        return f"{self.action}:{self.role}"


# Long enough for a bus connection to be given up, or else for a gateway's probe to fail.
_SILENCES = dict.fromkeys(("invocation", "nats", "agent", "cassandra"), 6) | dict.fromkeys(
    ("gateway", "api", "apikeys", "icms", SIDELINES, "vault"), 3.5
)

FULL = (
    *(Step(action, role) for role in (*_SILENCES, "instance") for action in (Action.STOP, Action.KILL)),
    *(Step(action, role, seconds) for role, seconds in _SILENCES.items() for action in (Action.PAUSE, Action.CUT)),
    Step(Action.PAUSE, "instance", 3.5),
    Step(Action.LOSE, "agent"),
    Step(Action.OUTAGE, "api", 4, restarting="invocation"),
    Step(Action.OUTAGE, "icms", 4, restarting="agent"),
    Step(Action.OUTAGE, "apikeys", 2),
    Step(Action.OUTAGE, "autoscaler", 2),
    Step(Action.OUTAGE, "nats", 2),
    # With its start, longer than cached answers are trusted, and than a cluster may be silent.
    Step(Action.OUTAGE, "cassandra", 18),
)

SHORT = (
    *(Step(Action.KILL, role) for role in ("invocation", "agent", "instance", "nats")),
    Step(Action.PAUSE, "agent", 4),
    Step(Action.OUTAGE, "api", 3, restarting="invocation"),
)


def shuffled(steps, seed):
    return random.Random(seed).sample(steps, len(steps))
