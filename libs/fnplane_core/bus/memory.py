"""The embedded bus, which delivers messages to subscribers in the same process."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context
from dataclasses import dataclass, field

from fnplane_core.bus.interface import MAX_PAYLOAD, Handler, Message

log = logging.getLogger(__name__)

_MAX_CACHED_SUBJECTS = 50_000
_DELIVERIES_PER_TURN = 256


@dataclass(eq=False, slots=True)
class _Subscription:
    subject: str
    handler: Handler
    group: str
    on_cancel: Callable[["_Subscription"], None]
    active: bool = True

    def cancel(self) -> None:
        if self.active:
            self.active = False
            self.on_cancel(self)


@dataclass(slots=True)
class _SubjectTree:
    """A prefix tree of subscriptions, with one level for each dot-separated part of their subjects."""

    subscriptions: dict[_Subscription, None] = field(default_factory=dict)
    children: dict[str, "_SubjectTree"] = field(default_factory=dict)

    def add(self, parts: list[str], subscription: _Subscription) -> None:
        node = self
        for part in parts:
            node = node.children.setdefault(part, _SubjectTree())
        node.subscriptions[subscription] = None

    def remove(self, parts: list[str], subscription: _Subscription) -> None:
        if not parts:
            del self.subscriptions[subscription]
            return
        child = self.children[parts[0]]
        child.remove(parts[1:], subscription)
        if not (child.subscriptions or child.children):
            del self.children[parts[0]]

    def matching(self, parts: list[str]) -> Iterator[_Subscription]:
        """Yield the subscriptions that match a subject. In theirs, `*` matches one part and a final `>` one or more."""
        nodes = [self]
        for part in parts:
            for node in nodes:
                if rest := node.children.get(">"):
                    yield from rest.subscriptions
            keys = ("*",) if part in ("*", ">") else (part, "*")
            nodes = [node.children[key] for node in nodes for key in keys if key in node.children]
        for node in nodes:
            yield from node.subscriptions


class MemoryBus:
    """An in-process implementation of `Bus`.

    Published messages wait in one queue, which a callback on the event loop empties. So no handler runs inside
    `publish`, and messages arrive in order.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = Context()  # As over a network, a handler does not see the publisher's context variables.
        self._tree = _SubjectTree()
        self._receivers: dict[str, list[list[_Subscription]]] = {}
        self._queue: deque[tuple[_Subscription, Message]] = deque()
        self._is_delivering = False

    def publish(self, subject: str, data: bytes, reply: str = "") -> bool:
        if len(data) > MAX_PAYLOAD:
            raise ValueError(f"A message holds at most {MAX_PAYLOAD} bytes, not {len(data)}.")
        if (receivers := self._receivers.get(subject)) is None:
            receivers = self._find_receivers(subject)
        if not receivers:
            return self.publish(reply, b"") if reply else True
        message = Message(subject, data, reply)
        for group in receivers:
            self._queue.append((group[0] if len(group) == 1 else random.choice(group), message))
        if not self._is_delivering:
            self._is_delivering = True
            self._loop.call_soon(self._deliver, context=self._context)
        return True

    def subscribe(self, subject: str, handler: Handler, *, group: str = "") -> _Subscription:
        subscription = _Subscription(subject, handler, group, self._unsubscribe)
        self._tree.add(subject.split("."), subscription)
        self._forget_receivers(subject)
        return subscription

    def check(self) -> None:
        """Do nothing, as an in-process bus is never down."""

    async def close(self) -> None:
        for _ in range(len(self._queue) // _DELIVERIES_PER_TURN + 1):
            await asyncio.sleep(0)

    def _deliver(self) -> None:
        """Run the handlers of queued messages, up to a limit. What they publish waits for the loop's next turn."""
        queue = self._queue
        try:
            for _ in range(min(len(queue), _DELIVERIES_PER_TURN)):
                subscription, message = queue.popleft()
                if subscription.active:
                    try:
                        subscription.handler(message)
                    except Exception:
                        log.exception("A subscriber failed", extra={"subject": message.subject})
        finally:
            if queue:
                self._loop.call_soon(self._deliver, context=self._context)
            else:
                self._is_delivering = False

    def _unsubscribe(self, subscription: _Subscription) -> None:
        self._tree.remove(subscription.subject.split("."), subscription)
        self._forget_receivers(subscription.subject)

    def _forget_receivers(self, subject: str) -> None:
        if "*" in subject or ">" in subject:
            self._receivers.clear()  # Finding a subject's receivers again takes one step for each of its parts.
        else:
            self._receivers.pop(subject, None)

    def _find_receivers(self, subject: str) -> list[list[_Subscription]]:
        """Return the subscriptions that match a subject, as a list of groups, and cache that list.

        Each message goes to one member of every group. A subscription without a group name forms a group of its own.
        """
        groups: dict[object, list[_Subscription]] = {}
        for subscription in self._tree.matching(subject.split(".")):
            groups.setdefault(subscription.group or subscription, []).append(subscription)
        if len(self._receivers) >= _MAX_CACHED_SUBJECTS:
            self._receivers.clear()
        receivers = self._receivers[subject] = list(groups.values())
        return receivers
