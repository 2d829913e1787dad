"""The interface that a bus backend implements. It guarantees no more than core NATS does."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Protocol

import msgspec

from fnplane_contracts.errors import Unavailable

MAX_PAYLOAD = 1024 * 1024


class Message(msgspec.Struct, frozen=True, gc=False):
    """A message on the bus. `reply` is the subject to send a reply to, or empty if none is expected."""

    subject: str
    data: bytes
    reply: str = ""


Handler = Callable[[Message], None]
"""A message handler. It runs on the event loop and must not block.

If it raises, the error is logged and the subscription stays active.
"""


class Subscription(Protocol):
    """An active subscription to a subject."""

    def cancel(self) -> None:
        """End the subscription immediately. The handler is not called again."""


class Bus(Protocol):
    """A publish-subscribe message bus with at-most-once delivery.

    Subjects are dotted names. In a subscription, `*` matches one part and a final `>` matches the rest.

    One publisher's messages reach one subscription in order. Any message may be lost, so state that matters, such as
    which instances should run, must also be stored elsewhere.

    `publish` and `subscribe` are not coroutines, and take effect in the order in which they are called. The code that
    relays function calls relies on this. It can change its state and send messages without any other asyncio task
    running in between.
    """

    def publish(self, subject: str, data: bytes, reply: str = "") -> bool:
        """Send a message, or return False if the bus is down or cannot keep up. A refused message is not kept.

        Raises `ValueError` if `data` exceeds `MAX_PAYLOAD`.

        To learn whether anyone subscribes to `subject`, pass another subject as `reply` and subscribe to it. If
        `subject` has no subscriber, the bus sends an empty message on `reply`.
        """

    def subscribe(self, subject: str, handler: Handler, *, group: str = "") -> Subscription:
        """Call `handler` for each message on a subject. The subscription survives reconnections.

        Subscribers with the same `group` share the messages: only one of them gets each.
        """

    def check(self) -> None:
        """Raise `Unavailable` if the bus is down."""

    async def close(self) -> None:
        """Send the messages already published, then disconnect."""


class NoResponder(Unavailable):
    """No subscriber received the request, so it is safe to send again."""


def is_connected(bus: Bus) -> bool:
    try:
        bus.check()
    except Unavailable:
        return False
    return True


async def request(bus: Bus, subject: str, data: bytes, *, timeout: float) -> bytes:
    """Publish a request and return the first reply.

    Raises `NoResponder` if nobody subscribes to `subject`, or if the bus is down or cannot keep up. Raises
    `TimeoutError` if no reply arrives within `timeout` seconds.

    A responder must not send an empty reply, because the bus uses an empty message to report that nobody is subscribed.
    """
    replies: asyncio.Queue[Message] = asyncio.Queue()
    inbox = f"inbox.{secrets.token_hex(12)}"
    subscription = bus.subscribe(inbox, replies.put_nowait)
    try:
        async with asyncio.timeout(timeout):
            if bus.publish(subject, data, inbox) and (reply := (await replies.get()).data):
                return reply
    finally:
        subscription.cancel()
    raise NoResponder(f"Nothing answers on {subject}.")
