"""The client side of sticky sessions, which keep a client's calls on one function instance.

A session is opened through the dispatcher's queue. Its calls then bypass the queue and go straight to its worker.
"""

import asyncio
import secrets
from typing import NamedTuple

from fnplane_contracts.errors import Unavailable
from fnplane_core.bus import Bus, Message
from fnplane_relay.dispatcher.polls import CallRefused, Poll, PollClient
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.frames import JoinSession, LeaveSession, SessionJoined
from fnplane_relay.protocol.subjects import WorkerAddress

_JOIN_TIMEOUT_SECONDS = 5


class SessionLocation(NamedTuple):
    """The worker that holds a sticky session, and the function id and account that the session belongs to.

    A sticky session keeps a client's calls on one function instance.
    """

    worker: WorkerAddress
    owner: bytes


class SessionCall(Poll):
    """A call in a sticky session, which keeps a client's calls on one function instance.

    The session has already reserved capacity on that instance, so the call is not queued.
    """

    async def wait_until_admitted(self) -> None:
        """Wait until the worker has accepted the call and has asked for the rest of the request body.

        Call this before sending more of the body. Until the worker accepts, only the body's first chunk has been sent,
        so a refused call can still be retried on another worker. Do not call this if the first chunk was the whole
        body, because the worker then never asks for more.
        """
        while not self._credit:
            await self._wait_for_writer_wakeup()


class SessionClient(PollClient):
    """Joins and leaves sticky sessions, and sends each session's calls directly to its worker."""

    def __init__(self, bus: Bus) -> None:
        super().__init__(bus)
        self._pending_joins: dict[str, asyncio.Future[SessionLocation | None]] = {}

    async def join(self, session_id: str) -> SessionLocation | None:
        """Add a client connection to an existing sticky session, and return where the session is.

        Return None if no worker has the session. Raises `Unavailable` if the bus is down or no reply arrives in time.
        After a successful join, the caller must call `leave`.
        """
        call_id = secrets.token_hex(8)
        reply = self._pending_joins[call_id] = asyncio.Future[SessionLocation | None]()
        try:
            subject, bounce = subjects.session(session_id, self._name), subjects.bounce(self._name, call_id)
            if self._bus.publish(subject, frames.encode(JoinSession(call_id)), bounce):
                await asyncio.wait([reply], timeout=_JOIN_TIMEOUT_SECONDS)
        finally:
            del self._pending_joins[call_id]
        if not reply.done():
            raise Unavailable("The session's instance cannot be reached.")
        return reply.result()

    def leave(self, worker: WorkerAddress, session_id: str, *, broken: bool) -> None:
        """Tell a worker that a client connection has left a sticky session.

        Set `broken` if the client did not close the connection deliberately. The worker then keeps the session for a
        while, so that the client can reconnect.
        """
        self._link(worker).send(LeaveSession(session_id, broken))

    def _on_frame(self, message: Message) -> None:
        if not (self._pending_joins and isinstance(joined := frames.decode(message.data), SessionJoined)):
            super()._on_frame(message)
        elif (reply := self._pending_joins.get(joined.call)) and not reply.done():
            reply.set_result(SessionLocation(WorkerAddress.from_subject(message.subject), joined.owner))

    def _on_bounce(self, message: Message) -> None:
        call_id = subjects.last_token(message.subject)
        if (reply := self._pending_joins.get(call_id)) and not reply.done():
            reply.set_result(None)
        for link in self._links.values():
            if session_call := link.streams.get(call_id):
                session_call.fail(CallRefused())
