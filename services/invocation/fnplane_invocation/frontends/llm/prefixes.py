"""Tracks which instances recently received which prompt prefixes, and so may have them in their KV caches."""

import asyncio
import zlib
from collections import OrderedDict
from collections.abc import Container

import msgspec

from fnplane_core.bus import Bus, Message, Subscription

_MIN_STEP_BYTES = 64
_MAX_PREFIXES = 50_000
_MAX_INSTANCES_PER_PREFIX = 4
_SUBJECT = "llm.v1.prefixes.{}"
_MAX_BATCH_SIZE = 1000
GOSSIP_INTERVAL_SECONDS = 0.1

PrefixUpdates = list[tuple[list[int], str]]


def prefix_checksums(pool: str, prompt_start: bytes) -> list[int]:
    """Return checksums of increasingly long prefixes of a prompt.

    Each prefix is an eighth longer than the previous one, and at least 64 bytes longer, so even a long prompt has few.
    """
    prefixes, checksum, start = [], zlib.crc32(pool.encode()), 0
    while (end := start + max(_MIN_STEP_BYTES, start // 8)) <= len(prompt_start):
        checksum = zlib.crc32(prompt_start[start:end], checksum)
        prefixes.append(checksum)
        start = end
    return prefixes


class PrefixIndex:
    """An LRU map from prefix checksums to the instances that received them. A wrong entry only costs a cache miss."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def record(self, prefixes: list[int], instance: str) -> list[int]:
        """Record that an instance received these prefixes, and return those that it was not known to have."""
        added = []
        for prefix in prefixes:
            holders = self._holders.pop(prefix, ())
            if instance not in holders:
                holders = (instance, *holders[: _MAX_INSTANCES_PER_PREFIX - 1])
                added.append(prefix)
            self._holders[prefix] = holders
        while len(self._holders) > _MAX_PREFIXES:
            self._holders.popitem(last=False)
        return added

    def with_longest_prefix(self, prefixes: list[int], instances: Container[str]) -> list[str]:
        """Return those of `instances` that have the longest prefix that any of them has."""
        for prefix in reversed(prefixes):
            if holders := [instance for instance in self._holders.get(prefix, ()) if instance in instances]:
                return holders
        return []


class PrefixGossip:
    """Shares prefix index updates between replicas. Updates are batched, so a call costs no message of its own."""

    def __init__(self, bus: Bus, name: str, prefixes: PrefixIndex) -> None:
        self._bus = bus
        self._subject = _SUBJECT.format(name)
        self._prefixes = prefixes
        self._batch: PrefixUpdates = []

    def listen(self) -> Subscription:
        def on_message(message: Message) -> None:
            if message.subject != self._subject:
                for prefixes, instance in msgspec.msgpack.decode(message.data, type=PrefixUpdates):
                    self._prefixes.record(prefixes, instance)

        return self._bus.subscribe(_SUBJECT.format("*"), on_message)

    def publish(self, prefixes: list[int], instance: str) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_later(GOSSIP_INTERVAL_SECONDS, self._flush)
        if len(self._batch) < _MAX_BATCH_SIZE:
            self._batch.append((prefixes, instance))

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        self._bus.publish(self._subject, msgspec.msgpack.encode(batch))
