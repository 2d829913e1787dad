"""Tracks which instances recently received which prompt prefixes, and so may have them in their KV caches."""

import asyncio
import zlib
from collections import OrderedDict
from collections.abc import Container

import msgspec

from fnplane_core.bus import Bus, Message, Subscription

_LEAST_STEP = 64
_MOST_PREFIXES = 50_000
_MOST_HOLDERS = 4
_SUBJECT = "llm.v1.prefixes.{}"
_MOST_TOLD_AT_ONCE = 1000
TELL_SECONDS = 0.1

News = list[tuple[list[int], str]]


def prefixes_of(pool: str, opening: bytes) -> list[int]:
    """Return checksums of increasingly long prefixes of a prompt.

    Each prefix is an eighth longer than the previous one, and at least 64 bytes longer, so even a long prompt has few.
    """
    prefixes, checksum, start = [], zlib.crc32(pool.encode()), 0
    while (end := start + max(_LEAST_STEP, start // 8)) <= len(opening):
        checksum = zlib.crc32(opening[start:end], checksum)
        prefixes.append(checksum)
        start = end
    return prefixes


class Prefixes:
    """An LRU map from prefix checksums to the instances that received them. A wrong entry only costs a cache miss."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def remember(self, prefixes: list[int], instance: str) -> list[int]:
        """Record that an instance received these prefixes, and return those that it was not known to have."""
        news = []
        for prefix in prefixes:
            holders = self._holders.pop(prefix, ())
            if instance not in holders:
                holders = (instance, *holders[: _MOST_HOLDERS - 1])
                news.append(prefix)
            self._holders[prefix] = holders
        while len(self._holders) > _MOST_PREFIXES:
            self._holders.popitem(last=False)
        return news

    def longest_among(self, prefixes: list[int], instances: Container[str]) -> list[str]:
        """Return those of `instances` that have the longest prefix that any of them has."""
        for prefix in reversed(prefixes):
            if holders := [instance for instance in self._holders.get(prefix, ()) if instance in instances]:
                return holders
        return []


class Gossip:
    """Shares prefix index updates between replicas. Updates are batched, so a call costs no message of its own."""

    def __init__(self, bus: Bus, name: str, prefixes: Prefixes) -> None:
        self._bus = bus
        self._subject = _SUBJECT.format(name)
        self._prefixes = prefixes
        self._untold: News = []

    def listen(self) -> Subscription:
        def hear(message: Message) -> None:
            if message.subject != self._subject:
                for prefixes, instance in msgspec.msgpack.decode(message.data, type=News):
                    self._prefixes.remember(prefixes, instance)

        return self._bus.subscribe(_SUBJECT.format("*"), hear)

    def tell(self, prefixes: list[int], instance: str) -> None:
        if not self._untold:
            asyncio.get_running_loop().call_later(TELL_SECONDS, self._send)
        if len(self._untold) < _MOST_TOLD_AT_ONCE:
            self._untold.append((prefixes, instance))

    def _send(self) -> None:
        untold, self._untold = self._untold, []
        self._bus.publish(self._subject, msgspec.msgpack.encode(untold))
