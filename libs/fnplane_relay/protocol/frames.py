"""The messages, called frames, that a dispatcher and a worker exchange over the bus.

Frames are MessagePack arrays. A release may add frame types, and may append fields with defaults to a frame, because
older code ignores unknown types and extra fields. Any other change needs a new protocol version, which is the `v1` in
the names in the `subjects` module.
"""

import logging
from enum import IntEnum
from uuid import UUID

import msgspec

log = logging.getLogger(__name__)

Headers = list[tuple[bytes, bytes]]
REDIRECT_PATH_HEADER = b"nvcf-redirect-path"
"""The header in which a worker gives the path, within the function, to which a response redirects."""

MAX_INLINE_BYTES = 5 * 1024 * 1024
"""The largest buffered result that is returned in the response itself.

A larger one is stored and returned as a link. The limit does not apply to a streamed response.
"""
CHUNK_BYTES = 512 * 1024
MAX_HEADER_BYTES = 64 * 1024
"""The maximum size of a request's or a response's headers, in bytes.

The headers and the first chunk of the body must fit in one bus message together.
"""


class CallMode(IntEnum):
    """What a worker is to do with a call, such as stream the response, buffer it, or look up an earlier result."""

    STREAM = 0  # Stream the function's response back unchanged.
    COLLECT = 1  # Buffer the whole response and replace error bodies, as `pexec` requires.
    POLL = 2  # Ask for the outcome of an earlier COLLECT call that has this request id and returned 202.
    UPGRADE = 3  # Send a WebSocket handshake. After a 101, both bodies carry the connection's raw bytes.
    HTTP2 = 4  # Like STREAM, but for a function that speaks HTTP/2.
    OPEN_SESSION = 5  # Reserve a slot for the owner named in `target`, until it has been idle for `poll_seconds`.


class HostChoice(IntEnum):
    """Which `Host` header a worker is to send to its function."""

    PREFERRED = 0  # The request's `host`, if it has one and the function accepts any host. Else the instance's address.
    REQUIRED = 1  # The request's `host`, if it has one.
    LOOPBACK = 2  # A loopback address, wherever the instance is.


class Outcome(IntEnum):
    """What a worker's response to a call holds.

    That is the function's response, a notice that the call is still running, or a zip archive of the function's
    response and output files.
    """

    RESPONSE = 0
    PENDING = 1  # The call is still running. The worker holds it and expects a poll.
    ARCHIVE = 2  # The body is a zip of the response and the function's output files.


HELD_BY_WORKER = "held"
"""A pseudo dispatcher name, under which a worker counts the busy slots that belong to no dispatcher.

A slot is the capacity for one concurrent call, and a worker counts its busy slots by dispatcher name. Two things occupy
a slot without a dispatcher: a sticky session, and a call that has returned 202 and is still running.
"""

TIMED_OUT_STATUS = 408
"""The `Abort.status` with which a dispatcher ends a call whose response did not begin in time."""
CALL_GONE_STATUS = 504
"""The HTTP status with which a poll for a call's result fails when no worker has that call any more."""


class Frame(msgspec.Struct, array_like=True, gc=False):
    """The base class of all frames. Fields are encoded by position, so their order must not change."""


class Chunk(Frame):
    """A numbered part of a request or a response. `call` is the call id, and `end` marks the last part."""

    call: str
    number: int
    body: bytes
    end: bool


class RequestStart(Chunk, tag=1):
    """Offers a call to a worker, which may refuse it. The frame includes the start of the request body.

    The dispatcher sends the rest of the body only after the worker has allowed that with a `Credit` frame.
    """

    request_id: str
    """The id of the request, which stays the same if a worker refuses the call and it is sent again.

    The `call` field, in contrast, gets a new value for each attempt. Late frames about a refused attempt therefore
    cannot affect the next one.
    """
    method: str
    target: bytes
    headers: Headers
    mode: CallMode
    timeout_seconds: float
    """The remaining seconds for which the caller will wait for response headers."""
    poll_seconds: int
    """The value of the caller's `NVCF-POLL-SECONDS` header: how long it offered to wait for a response.

    Unlike `timeout_seconds`, it is not reduced by the time that the call spent in the queue. In a request that opens a
    sticky session, this field instead holds the session's idle timeout in seconds.
    """
    trace: dict[str, str] | None = None
    """The trace context, if the call is sampled for tracing."""
    in_session: bool = False
    """Whether the call belongs to a sticky session. If so, `request_id` holds the session's id.

    Such a call uses the capacity that the session has already reserved on the worker.
    """
    stores_result: bool = False
    """Whether this request is a poll that fetches a call's result so that the control plane can store it.

    If so, the worker does not discard the result after sending it. It keeps the result until the control plane
    confirms, with a `Cancel` frame, that the result is stored.
    """
    host: bytes = b""
    """The function's public host. It is not among `headers`, because a worker of release 0.1.0 adds its own."""
    host_choice: HostChoice = HostChoice.PREFERRED
    is_pinned: bool = False
    """Whether the call continues a session of the function's own, so that even a draining worker admits it."""


class ResponseStart(Chunk, tag=2):
    """The status and headers of a response, with the start of its body."""

    status: int
    headers: Headers
    outcome: Outcome = Outcome.RESPONSE
    held_seconds: float = 0
    """The seconds that a slow call kept running after its caller first got status 202.

    It is set only in the response that carries such a call's final result.
    """


class Data(Chunk, tag=3):
    """A chunk of a request or response body, other than the first. The last chunk may carry HTTP trailers."""

    trailers: Headers | None = None


class Credit(Frame, tag=4):
    """Flow control: allows the other end to send more of a call's body."""

    call: str
    total: int
    """The total bytes of body that the recipient of this `Credit` frame may send for the call.

    The total is counted from the start of the call, and includes the bytes already sent. So if one `Credit` frame is
    lost, the next one makes up for it.
    """


INSTANCE_STOPPED = "The instance was stopped before it had answered."
"""The error text (`Abort.detail`) for a call that ends because its instance was deliberately stopped.

The `invocation` service uses this exact text to distinguish a stopped instance from a failed one, so the text must not
change.
"""


class Abort(Frame, tag=5):
    """Ends a call with an error. `status`, `detail` and `source` make up the error response for the caller."""

    call: str
    detail: str
    status: int = 500
    source: str = "nvcf-worker-service"


class Heartbeat(Frame, tag=6):
    """Lists the sender's open calls once a second, so that the receiver can detect lost messages."""

    calls: dict[str, tuple[int, int]]
    """Two counters for each call that the heartbeat's sender has open, by call id.

    The first is how many chunks the sender has sent, so that the receiver can detect a lost chunk. The second is for
    flow control: the total bytes that the receiver is allowed to send back.
    """


class WorkerStatus(Frame, tag=7):
    """Reports whether a worker accepts calls, how many it can run at once, and which dispatchers use it.

    `limit` is the number of slots, each of which runs one call at a time. `gone` means that the worker has stopped.
    """

    accepting: bool
    limit: int
    taken: dict[str, int]
    """The number of slots in use or reserved, by dispatcher name."""
    reserved: bool = False
    """Whether the worker has reserved a slot for the dispatcher that receives this status message."""
    gone: bool = False


class Refused(Frame, tag=8):
    """Tells a dispatcher that its call did not reach the function, so the call can safely be retried."""

    call: str
    accepting: bool
    unreachable: bool = False


class SlotRequest(Frame, tag=9):
    """Asks a worker to reserve its next free slot (capacity for one call) for the sending dispatcher.

    The fields describe the dispatcher's first queued call, so that the worker can choose fairly between dispatchers. A
    lower `priority` is more urgent. `waited` is the seconds that this call has been queued. If `waited` is None, the
    dispatcher gives up its request and any slot that is reserved for it.
    """

    waited: float | None = None
    priority: int = 0
    accounts: tuple[str, ...] = ()
    """The accounts that made the next few calls in the dispatcher's queue, in order and without repeats.

    The worker uses them to let accounts take turns at its free slots.
    """


class Cancel(Frame, tag=10):
    """Tells a worker to cancel a call that returned 202 or, if the call has finished, to discard its result."""

    request_id: str


class JoinSession(Frame, tag=11):
    """Adds a client connection to a sticky session."""

    call: str


class SessionJoined(Frame, tag=12):
    """A worker's reply to `JoinSession`. `owner` identifies the function and account that the session is for."""

    call: str
    owner: bytes


class LeaveSession(Frame, tag=13):
    """Removes a client connection from a sticky session."""

    session_id: str
    broken: bool
    """Whether the connection broke, rather than being closed by the client. If so, the client may reconnect."""


class AssetRequestStart(Frame, tag=14):
    """Offers a worker a call that has input assets (files that the caller uploaded earlier).

    The assets' contents follow as chunks, before the rest of the request body. This is a separate frame type, and not a
    new field of `RequestStart`, because an older worker would ignore the field and mistake the assets for the body.
    """

    request: RequestStart
    assets: list[tuple[UUID, int]]
    """The id and the size in bytes of each asset, in the order of sending. No chunk spans two assets."""


class ResultReady(Frame, tag=15):
    """Sent by a worker when a slow call, whose caller already got a 202 response, has finished.

    It asks one replica of the `invocation` service to fetch the result and store it. The replica then sends a `Cancel`
    frame, which tells the worker to discard its copy. Until then, the worker repeats this frame for up to an hour.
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
