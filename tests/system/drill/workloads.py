"""The functions that the drill deploys, and the calls that it sends to each."""

import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from tests.system.drill.history import Kind

MODEL = "drill"


class Workload(NamedTuple):
    name: str
    program: tuple[str, ...]
    """The options of Python, and then the name of a script in `functions/`."""
    fields: dict
    """The fields of the function's registration that set its protocol."""
    instances: int
    limit: int
    """The most calls that one instance may run at once."""
    bursts: tuple[tuple[tuple[Kind, float], ...], ...]
    """The groups of calls that are sent together, in rotation. Each call has a kind, and its seconds of work."""

    def definition(self, directory, name=None):
        *options, script = self.program
        command = [sys.executable, *options, str(Path(__file__).with_name("functions") / script)]
        image = f"process://{directory}"
        return {"name": name or self.name, "containerImage": image, "containerArgs": shlex.join(command)} | self.fields


def _one_long_and_two_short(*kinds):
    """Return a burst for each kind. Of three calls, two share a replica, which sends them to different instances."""
    return tuple(((kind, _LONG / 2), *((each, _SHORT) for each in kinds)) for kind in kinds)


_LONG, _SHORT = 0.8, 0.08
_POLLED = 1.0  # The shortest time after which a running call gets 202.
_SHORT_CALLS = tuple((kind, _SHORT) for kind in [*[Kind.DIRECT] * 4, *[Kind.STREAMED, Kind.PEXEC] * 2, Kind.DIRECT])

# A burst has more calls than the instances can run at once, so some calls queue. Only one call is long, so that the
# instances can keep up even when a fault stops half of them.
HTTP = Workload(
    "steady",
    ("-S", "http_server.py"),
    {"inferenceUrl": "/"},
    instances=4,
    limit=2,
    bursts=(
        ((Kind.POLLED, _POLLED + 0.3), *_SHORT_CALLS),
        ((Kind.STREAMED, _LONG), *_SHORT_CALLS),
        ((Kind.POLLED, _POLLED), *_SHORT_CALLS),  # This one ends while its 202 is being recorded.
        ((Kind.DIRECT, _LONG / 2), *_SHORT_CALLS),
    ),
)
LLM = Workload(
    "chat",
    ("-S", "http_server.py"),
    {
        "inferenceUrl": "/",
        "functionType": "LLM",
        "models": [{"name": MODEL, "llmConfig": {"uris": ["/v1/chat/completions"]}}],
    },
    instances=2,
    limit=2,
    bursts=_one_long_and_two_short(Kind.LLM, Kind.LLM_STREAMED),
)
# A killed replica's sessions hold their slots for a while, so this function has slots to spare.
GRPC = Workload(
    "rpc",
    ("grpc_server.py",),
    {"inferenceUrl": "/grpc"},
    instances=2,
    limit=8,
    bursts=_one_long_and_two_short(Kind.GRPC, Kind.GRPC_STREAMED),
)
WORKLOADS = (HTTP, LLM, GRPC)
