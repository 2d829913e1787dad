"""The embedded bus, which delivers messages to subscribers in the same process."""

import asyncio
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass

from fnplane_core.bus.interface import MAX_PAYLOAD, Handler, Message

log = logging.getLogger(__name__)

_MAX_CACHED_SUBJECTS = 50_000


@dataclass(eq=False)
class _Subscription:
    handler: Handler
    group: str
    on_cancel: Callable[["_Subscription"], None]
    active: bool = True

    def cancel(self) -> None:
        if self.active:
            self.active = False
            self.on_cancel(self)

    def deliver(self, message: Message) -> None:
        if self.active:
            try:
                self.handler(message)
            except Exception:
                log.exception("A subscriber failed", extra={"subject": message.subject})


class MemoryBus:
    """An in-process implementation of `Bus`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._exact: dict[str, list[_Subscription]] = {}
        self._patterns: dict[_Subscription, list[str]] = {}
        self._receivers: dict[str, list[list[_Subscription]]] = {}

    def publish(self, subject: str, data: bytes, reply: str = "") -> bool:
        if len(data) > MAX_PAYLOAD:
            raise ValueError(f"A message holds at most {MAX_PAYLOAD} bytes, not {len(data)}.")
        receivers = self._receivers.get(subject) or self._find_receivers(subject)
        message = Message(subject, data, reply)
        for group in receivers:
            subscription = group[0] if len(group) == 1 else random.choice(group)
            # Deliver on a later turn of the loop, as a network would, so that no handler runs inside `publish`.
            self._loop.call_soon(subscription.deliver, message)
        if reply and not receivers:
            self.publish(reply, b"")
        return True

    def subscribe(self, subject: str, handler: Handler, *, group: str = "") -> _Subscription:
        subscription = _Subscription(handler, group, lambda ended: self._unsubscribe(subject, ended))
        parts = subject.split(".")
        if "*" in parts or ">" in parts:
            self._patterns[subscription] = parts
            self._receivers.clear()
        else:
            self._exact.setdefault(subject, []).append(subscription)
            self._receivers.pop(subject, None)
        return subscription

    def check(self) -> None:
        """Do nothing, as an in-process bus is never down."""

    async def close(self) -> None:
        await asyncio.sleep(0)

    def _unsubscribe(self, subject: str, subscription: _Subscription) -> None:
        if self._patterns.pop(subscription, None):
            self._receivers.clear()
            return
        self._receivers.pop(subject, None)
        self._exact[subject].remove(subscription)
        if not self._exact[subject]:
            del self._exact[subject]

    def _find_receivers(self, subject: str) -> list[list[_Subscription]]:
        """Return the subscriptions that match a subject, as a list of groups, and cache that list.

        Each message goes to one member of every group. A subscription without a group name forms a group of its own.
        """
        parts = subject.split(".")
        matching = (subscription for subscription, pattern in self._patterns.items() if _matches(pattern, parts))
        groups: dict[object, list[_Subscription]] = {}
        for subscription in (*self._exact.get(subject, ()), *matching):
            groups.setdefault(subscription.group or subscription, []).append(subscription)
        if len(self._receivers) >= _MAX_CACHED_SUBJECTS:
            self._receivers.clear()
        receivers = self._receivers[subject] = list(groups.values())
        return receivers


def _matches(pattern: list[str], parts: list[str]) -> bool:
    """Return whether a subject matches a pattern, in which `*` matches one part and a final `>` one or more."""
    length_matches = len(parts) >= len(pattern) if pattern[-1] == ">" else len(parts) == len(pattern)
    return length_matches and all(wanted in (part, "*", ">") for wanted, part in zip(pattern, parts, strict=False))
