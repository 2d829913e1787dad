"""What a dispatcher and a worker say to each other.

Frames are MessagePack arrays. A release may add frames, and fields with defaults at the end of a frame; older code
skips both. Anything else needs a new version in `subjects`.
"""

import logging
from enum import IntEnum
from uuid import UUID

import msgspec

log = logging.getLogger(__name__)

Headers = list[tuple[bytes, bytes]]

CHUNK_BYTES = 512 * 1024
HEAD_BYTES = 64 * 1024
"""The most that a request or response head may hold, so that it fits in one message with a chunk."""


class Mode(IntEnum):
    STREAM = 0  # The function's answer passes untouched, as it comes.
    COLLECT = 1  # The worker gathers the answer and replaces errors, as `pexec` promises.
    POLL = 2  # Asks after the collected call with this request id, which was still running.
    UPGRADE = 3  # A WebSocket handshake. After a 101, both bodies are the connection's raw bytes.
    HTTP2 = 4  # As STREAM, to a function that speaks HTTP/2.
    BIND = 5  # Asks the worker to keep a slot for `target`, the owner, until it has been idle for `poll_seconds`.


class Outcome(IntEnum):
    ANSWER = 0
    PENDING = 1  # The worker holds the call, and expects a poll.
    ARCHIVE = 2  # The body is a zip of the answer and the files that came with it.


HELD = "held"
"""Stands for a dispatcher in the slots of bindings, and of calls that wait to be polled."""

GONE = 504
"""The status of an `Abort` which says that no worker has a polled call any more."""


class Frame(msgspec.Struct, array_like=True, gc=False):
    pass


class Chunk(Frame):
    """A numbered part of a request or of a response."""

    call: str
    number: int
    body: bytes
    end: bool


class Open(Chunk, tag=1):
    """Offers a call, with the start of its body. More follows only once the worker has given credit."""

    request_id: str
    """The same in every offer of a call. `call` is not, so that nothing said of a refused offer can touch the next."""
    method: str
    target: bytes
    headers: Headers
    mode: Mode
    patience: float
    """The seconds that the caller will still wait for a head."""
    poll_seconds: int
    """What that was to begin with."""
    trace: dict[str, str] | None = None
    """The trace context of a sampled call."""
    bound: bool = False
    """It takes no slot, but runs in the binding with its request id."""
    stores: bool = False
    """It is a poll whose sender stores the result, and sends `Cancel` once it has. Until then the worker keeps it."""


class Head(Chunk, tag=2):
    status: int
    headers: Headers
    outcome: Outcome = Outcome.ANSWER
    held_seconds: float = 0
    """For the result of a call that answered 202, how long the call ran after that."""


class Data(Chunk, tag=3):
    trailers: Headers | None = None


class Credit(Frame, tag=4):
    call: str
    total: int
    """How much the other end may have sent in all. It is absolute, so a later one makes up for a lost one."""


INSTANCE_STOPPED = "The instance was stopped before it had answered."
"""The detail of an `Abort` that is no fault of the function's."""


class Abort(Frame, tag=5):
    call: str
    detail: str
    status: int = 500
    source: str = "nvcf-worker-service"


class Pulse(Frame, tag=6):
    calls: dict[str, tuple[int, int]]
    """For each open call, the chunks sent and the credit given."""


class Status(Frame, tag=7):
    accepting: bool
    limit: int
    taken: dict[str, int]
    """Slots in use or held, by dispatcher."""
    invited: bool = False
    """A slot is being held for the dispatcher that this is sent to."""
    gone: bool = False


class Refused(Frame, tag=8):
    """The call did not reach the function, so it can be sent again."""

    call: str
    accepting: bool
    unreachable: bool = False


class Want(Frame, tag=9):
    """Describes a dispatcher's first waiting call. Without `waited` it has none, and gives up any slot held for it."""

    waited: float | None = None
    priority: int = 0
    accounts: tuple[str, ...] = ()
    """Whose turns are next, beginning with that call's."""


class Cancel(Frame, tag=10):
    """Ends a call that the worker holds for polling, or lets it drop the result."""

    request_id: str


class Join(Frame, tag=11):
    """Adds a client connection to a binding."""

    call: str


class Joined(Frame, tag=12):
    call: str
    owner: bytes


class Leave(Frame, tag=13):
    binding: str
    broken: bool
    """The client did not mean to leave, and may be back."""


class Laden(Frame, tag=14):
    """Offers a call whose next chunks are assets. It is a frame apart, or older code would take them for the body."""

    request: Open
    assets: list[tuple[UUID, int]]
    """The id and size of each, in the order in which they come. No chunk spans two."""


class Finished(Frame, tag=15):
    """Asks any one replica to fetch and store the result of a call that answered 202. It is repeated until `Cancel`."""

    request_id: str
    seconds_ago: float


AnyFrame = (
    Laden
    | Cancel
    | Open
    | Head
    | Data
    | Credit
    | Abort
    | Pulse
    | Status
    | Refused
    | Want
    | Join
    | Joined
    | Leave
    | Finished
)

encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[AnyFrame] = msgspec.msgpack.Decoder(AnyFrame)


def decode(data: bytes) -> AnyFrame | None:
    try:
        return _decoder.decode(data)
    except msgspec.DecodeError as error:
        log.debug("Skipped a frame: %s", error)
        return None
