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
    """Return the checksums of increasingly long prefixes of a prompt, shortest first.

    Each prefix is 12.5% longer than the previous one, and at least 64 bytes longer. Because the lengths grow
    geometrically, even a long prompt produces only a few checksums. A prompt under 64 bytes produces none.

    `pool` names the function and the model. It seeds the checksums, so that they differ between models.
    """
    prefixes, checksum, start = [], zlib.crc32(pool.encode()), 0
    while (end := start + max(_MIN_STEP_BYTES, start // 8)) <= len(prompt_start):
        checksum = zlib.crc32(prompt_start[start:end], checksum)
        prefixes.append(checksum)
        start = end
    return prefixes


class PrefixIndex:
    """An LRU map from the checksums of prompt prefixes to the instances that recently received those prefixes.

    The map need not be exact. A wrong entry only sends a prompt to an instance that lacks the prefix in its KV cache.
    """

    def __init__(self) -> None:
        self._holders: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def record(self, prefixes: list[int], instance: str) -> list[int]:
        """Record that an instance has received a prompt with these prefix checksums.

        Return the checksums that were not yet recorded for that instance.
        """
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
        """Return the instances that are likely to have the longest part of a prompt in their KV cache.

        `prefixes` holds the checksums of the prompt's prefixes, shortest first. Only members of `instances` are
        considered. The list is empty if none of them has received any of the prefixes.
        """
        for prefix in reversed(prefixes):
            if holders := [instance for instance in self._holders.get(prefix, ()) if instance in instances]:
                return holders
        return []


class PrefixGossip:
    """Tells the other replicas which instances have received which prompt prefixes, and learns the same from them.

    Updates are published in batches, so that there is not one bus message for every call.
    """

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
