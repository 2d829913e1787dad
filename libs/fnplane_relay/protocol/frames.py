"""The frames that a dispatcher and a worker exchange over the bus.

Frames are MessagePack arrays. A release may add frames, and may append fields with defaults to a frame, because older
code skips both. Any other change needs a new protocol version in `subjects`.
"""

import logging
from enum import IntEnum
from uuid import UUID

import msgspec

log = logging.getLogger(__name__)

Headers = list[tuple[bytes, bytes]]

MAX_INLINE_BYTES = 5 * 1024 * 1024
"""The largest result that is returned in the response itself. A larger one is stored and returned as a link."""
CHUNK_BYTES = 512 * 1024
MAX_HEADER_BYTES = 64 * 1024
"""The maximum size of a request's or a response's headers, chosen so that they fit in one message with a chunk."""


class CallMode(IntEnum):
    """How a worker handles a call."""

    STREAM = 0  # Stream the function's response back unchanged.
    COLLECT = 1  # Buffer the whole response and replace error bodies, as `pexec` requires.
    POLL = 2  # Ask for the outcome of an earlier COLLECT call that has this request id and returned 202.
    UPGRADE = 3  # Send a WebSocket handshake. After a 101, both bodies carry the connection's raw bytes.
    HTTP2 = 4  # Like STREAM, but for a function that speaks HTTP/2.
    OPEN_SESSION = 5  # Reserve a slot for the owner named in `target`, until it has been idle for `poll_seconds`.


class Outcome(IntEnum):
    """The kind of response that a `ResponseStart` begins."""

    RESPONSE = 0
    PENDING = 1  # The call is still running. The worker holds it and expects a poll.
    ARCHIVE = 2  # The body is a zip of the response and the function's output files.


HELD_BY_WORKER = "held"
"""The pseudo dispatcher name that owns the slots of sticky sessions and of calls that wait to be polled."""

CALL_GONE_STATUS = 504
"""The status of an `Abort` that reports that no worker has the polled call any more."""


class Frame(msgspec.Struct, array_like=True, gc=False):
    """The base class of all frames. Fields are encoded by position, so their order must not change."""


class Chunk(Frame):
    """A numbered part of a request or a response. `call` is the call id, and `end` marks the last part."""

    call: str
    number: int
    body: bytes
    end: bool


class RequestStart(Chunk, tag=1):
    """Offers a call to a worker, with the start of its body. The rest is sent only after the worker gives credit."""

    request_id: str
    """The id that stays the same across all offers of a call.

    `call` changes with each offer, so that late frames about a refused offer cannot affect the next one.
    """
    method: str
    target: bytes
    headers: Headers
    mode: CallMode
    timeout_seconds: float
    """The remaining seconds for which the caller will wait for response headers."""
    poll_seconds: int
    """The caller's original NVCF-POLL-SECONDS."""
    trace: dict[str, str] | None = None
    """The trace context, if the call is sampled for tracing."""
    in_session: bool = False
    """Whether the call runs in the sticky session whose id is `request_id`, instead of taking a slot."""
    stores_result: bool = False
    """Whether this is a poll whose sender will store the result. The worker then keeps it until it gets `Cancel`."""


class ResponseStart(Chunk, tag=2):
    """The status and headers of a response, with the start of its body."""

    status: int
    headers: Headers
    outcome: Outcome = Outcome.RESPONSE
    held_seconds: float = 0
    """For the result of a call that returned 202, the seconds that the call ran after the first 202."""


class Data(Chunk, tag=3):
    """A later part of a request or response body. The last part may carry trailers."""

    trailers: Headers | None = None


class Credit(Frame, tag=4):
    """Flow control: allows the other end to send more of a call's body."""

    call: str
    total: int
    """The total bytes that the other end may send. The value is cumulative, so a later frame replaces a lost one."""


INSTANCE_STOPPED = "The instance was stopped before it had answered."
"""The `Abort.detail` for an instance that was stopped rather than failed. Frontends compare this exact text."""


class Abort(Frame, tag=5):
    """Ends a call with an error. `status`, `detail` and `source` make up the error response for the caller."""

    call: str
    detail: str
    status: int = 500
    source: str = "nvcf-worker-service"


class Heartbeat(Frame, tag=6):
    """Lists the sender's open calls once a second, so that the receiver can detect lost messages."""

    calls: dict[str, tuple[int, int]]
    """For each open call id, the number of chunks sent and the total credit given."""


class WorkerStatus(Frame, tag=7):
    """Reports whether a worker accepts calls, how many slots it has and who uses them.

    `gone` means that the worker has stopped.
    """

    accepting: bool
    limit: int
    taken: dict[str, int]
    """The number of slots in use or reserved, by dispatcher name."""
    reserved: bool = False
    """Whether the worker has reserved a slot for the dispatcher that receives this frame."""
    gone: bool = False


class Refused(Frame, tag=8):
    """Tells a dispatcher that its call did not reach the function, so the call can safely be retried."""

    call: str
    accepting: bool
    unreachable: bool = False


class SlotRequest(Frame, tag=9):
    """Asks a worker to reserve its next free slot, and describes the dispatcher's first queued call.

    If `waited` is None, the dispatcher has no queued call and releases any slot that is reserved for it.
    """

    waited: float | None = None
    priority: int = 0
    accounts: tuple[str, ...] = ()
    """The accounts that are next in the dispatcher's queue, starting with that of the first call."""


class Cancel(Frame, tag=10):
    """Cancels a call that the worker holds for polling, or allows the worker to discard the call's result."""

    request_id: str


class JoinSession(Frame, tag=11):
    """Adds a client connection to a sticky session."""

    call: str


class SessionJoined(Frame, tag=12):
    """Confirms a `JoinSession`, and names the session's owner."""

    call: str
    owner: bytes


class LeaveSession(Frame, tag=13):
    """Removes a client connection from a sticky session."""

    session_id: str
    broken: bool
    """Whether the connection was cut unintentionally, so that the client may reconnect."""


class AssetRequestStart(Frame, tag=14):
    """Offers a call whose next chunks are input assets.

    This is a separate frame type because an older worker would otherwise mistake the assets for the request body.
    """

    request: RequestStart
    assets: list[tuple[UUID, int]]
    """The id and the size in bytes of each asset, in the order of sending. No chunk spans two assets."""


class ResultReady(Frame, tag=15):
    """Asks any one replica to fetch and store the result of a call that returned 202.

    The worker repeats this frame until it receives `Cancel`.
    """

    request_id: str
    seconds_ago: float


AnyFrame = (
    AssetRequestStart
    | Cancel
    | RequestStart
    | ResponseStart
    | Data
    | Credit
    | Abort
    | Heartbeat
    | WorkerStatus
    | Refused
    | SlotRequest
    | JoinSession
    | SessionJoined
    | LeaveSession
    | ResultReady
)

encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[AnyFrame] = msgspec.msgpack.Decoder(AnyFrame)


def decode(data: bytes) -> AnyFrame | None:
    """Decode a frame, or return None if it is malformed or of an unknown type."""
    try:
        return _decoder.decode(data)
    except msgspec.DecodeError as error:
        log.debug("Skipped a frame: %s", error)
        return None
