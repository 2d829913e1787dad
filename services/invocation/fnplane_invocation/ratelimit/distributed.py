"""Enforces a rate limit across all replicas of this service.

Each counter is kept by one replica, called its owner. Any other replica tells the owner how many calls or tokens to
count, and the owner replies whether they are within the limit. All replicas agree on a counter's owner, because they
choose it by rendezvous hashing over the live replicas. They know which replicas are live from the load reports that
each replica publishes on the message bus.
"""

import asyncio
import hashlib
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from fnplane_core.bus import Bus, Message, NoResponder, request
from fnplane_core.loops import background, repeat
from fnplane_core.store import Table
from fnplane_invocation.ratelimit.counters import SAVE_INTERVAL_SECONDS, CounterKey, Counters, CounterStore, RateCounter
from fnplane_relay.protocol import frames
from fnplane_relay.protocol.load import LoadAggregator

ChargeT = TypeVar("ChargeT")
DecisionT = TypeVar("DecisionT")

_REPLY_TIMEOUT_SECONDS = 1.0
_LOAD_TIMEOUT_SECONDS = 2.0
_REMOTE_LOAD_TIMEOUT_SECONDS = 0.7 * _REPLY_TIMEOUT_SECONDS
_EXPIRY_INTERVAL_SECONDS = 60


class DistributedLimiter(Generic[ChargeT, DecisionT]):
    """The base class of a rate limiter whose counters are spread over the replicas of this service.

    The amount that one request counts against a limit is called a charge. Each subclass defines its own kind of charge,
    such as one call or a number of LLM tokens, and decides whether a charge is within the limit. Every replica runs one
    limiter of each subclass.
    """

    _kind: str
    _subject: Callable[[str], str]
    _charge_decoder: msgspec.msgpack.Decoder[ChargeT]
    _decision_decoder: msgspec.msgpack.Decoder[DecisionT]

    def __init__(
        self, bus: Bus, load_aggregator: LoadAggregator, name: str, counters: Counters, table: Table[RateCounter]
    ) -> None:
        self._bus = bus
        self._load_aggregator = load_aggregator
        self._name = name
        self._store = CounterStore(self._kind, counters, table, load_aggregator, name)
        self._reply_tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Answer other replicas' rate limit requests, and periodically save the counters, until cancelled."""
        subscription = self._bus.subscribe(self._subject(self._name), self._on_charge)
        try:
            async with background(
                repeat(f"Expiring {self._kind}", self._store.remove_expired, every=_EXPIRY_INTERVAL_SECONDS)
            ):
                await repeat(f"Saving {self._kind}", self._store.save, every=SAVE_INTERVAL_SECONDS)
        finally:
            subscription.cancel()

    async def close(self) -> None:
        await asyncio.gather(*self._reply_tasks)
        await self._store.close()

    def _keys(self, charge: ChargeT) -> list[CounterKey]:
        """Return the keys of the rate limit counters against which `charge` (some calls or tokens) is counted."""
        raise NotImplementedError

    def _decide(self, charge: ChargeT) -> DecisionT:
        """Decide whether `charge` (some calls or LLM tokens) is within the rate limit, and count it in memory.

        Each subclass implements this method, and returns the decision as an object of its own type.
        """
        raise NotImplementedError

    def _adjust(self, charge: ChargeT) -> None:
        """Apply `charge` to a rate limit's counters, when the caller needs no decision on whether it is allowed.

        An example is a refund of LLM tokens that a request reserved but did not use.
        """
        self._decide(charge)

    async def _charge_at_owner(self, shard_key: str, charge: ChargeT) -> tuple[str, DecisionT]:
        """Ask the replica that keeps a rate limit's counters whether `charge` (some calls or tokens) is allowed.

        Return the name of the replica that decided, and its decision. To find the replica, all replicas are ranked by
        rendezvous hashing of `shard_key`, which identifies the counters. The first is asked. If it is no longer
        connected to the message bus, the next is asked. If a replica is connected but does not reply in time, this
        replica decides from its own counters.
        """
        replicas = {self._name, *self._load_aggregator.dispatchers}
        for owner_replica in sorted(
            replicas, key=lambda replica: hashlib.sha256(f"{replica}{shard_key}".encode()).digest(), reverse=True
        ):
            if owner_replica == self._name:
                break
            try:
                reply = await request(
                    self._bus, self._subject(owner_replica), frames.encode(charge), timeout=_REPLY_TIMEOUT_SECONDS
                )
                return owner_replica, self._decision_decoder.decode(reply)
            except NoResponder:
                continue
            except TimeoutError:
                break
        if missing := self._store.unloaded_keys(self._keys(charge)):
            await self._store.load(missing, timeout_seconds=_LOAD_TIMEOUT_SECONDS)
        return self._name, self._decide(charge)

    def _on_charge(self, message: Message) -> None:
        charge = self._charge_decoder.decode(message.data)

        def reply() -> None:
            self._bus.publish(message.reply, frames.encode(self._decide(charge)))

        async def load_and_reply() -> None:
            await self._store.load(missing, timeout_seconds=_REMOTE_LOAD_TIMEOUT_SECONDS)
            reply()

        if not message.reply:
            self._adjust(charge)
        elif missing := self._store.unloaded_keys(self._keys(charge)):
            task = asyncio.create_task(load_and_reply())
            self._reply_tasks.add(task)
            task.add_done_callback(self._reply_tasks.remove)
        else:
            reply()
