"""What a backend of the bus must do. It is no more than core NATS can promise."""

import asyncio
import secrets
from collections.abc import Callable
from typing import NamedTuple, Protocol

from fnplane_core.errors import Unavailable

MAX_PAYLOAD = 1024 * 1024


class Message(NamedTuple):
    subject: str
    data: bytes
    reply: str = ""


Handler = Callable[[Message], None]
"""Runs on the event loop and must not block. An exception is logged, and the subscription goes on."""


class Subscription(Protocol):
    def cancel(self) -> None:
        """Stop at once: the handler is not called again."""


class Bus(Protocol):
    """Subjects are dotted names; in a subscription `*` stands for one part and a final `>` for the rest.

    A message arrives at most once, and one publisher's messages reach one subscription in order. Any may be lost, so
    none carries desired state. Publishing and subscribing take effect in the order in which they are called, and never
    wait, so that the relay's state machines run without interleaving.
    """

    def publish(self, subject: str, data: bytes, reply: str = "") -> bool:
        """Send, or return False if the bus is down; nothing is kept for later. Too much data raises ValueError.

        If nobody subscribes to `subject`, the publisher's own subscription to `reply` gets an empty message.
        """

    def subscribe(self, subject: str, handler: Handler, *, group: str = "") -> Subscription:
        """Receive messages, through reconnections. Of the subscribers in one group, one gets each message."""

    def check(self) -> None:
        """Raise `Unavailable` if the bus is down."""

    async def close(self) -> None:
        """Send what has been published, then disconnect."""


class NoResponder(Unavailable):
    """Nobody got the request, so it is safe to send again."""


def is_connected(bus: Bus) -> bool:
    try:
        bus.check()
    except Unavailable:
        return False
    return True


async def request(bus: Bus, subject: str, data: bytes, *, timeout: float) -> bytes:
    """Publish, and return the first reply, which must not be empty. Raises `NoResponder` or `TimeoutError`."""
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
