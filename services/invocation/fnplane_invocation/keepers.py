"""Enforces a limit across replicas by sending each charge to the one replica that owns its counters.

All replicas agree on the owner by rendezvous hashing over the replicas that publish load reports.
"""

import asyncio
import hashlib
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from fnplane_core.bus import Bus, Message, NoResponder, request
from fnplane_core.loops import background, repeat
from fnplane_core.store import Table
from fnplane_invocation.counter_store import SAVE_SECONDS, Counters, CounterStore, Key, RateCounter
from fnplane_relay import frames
from fnplane_relay.load import LoadBoard

Charge = TypeVar("Charge")
Answer = TypeVar("Answer")

_ANSWER_SECONDS = 1.0
_LOAD_SECONDS = 2.0
_LOAD_FOR_ANOTHER_SECONDS = 0.7 * _ANSWER_SECONDS
_FORGET_SECONDS = 60


class Keeper(Generic[Charge, Answer]):
    """One replica's part in enforcing one kind of limit. A subclass defines a charge, and how to decide on one."""

    _kind: str
    _subject: Callable[[str], str]
    _charges: msgspec.msgpack.Decoder[Charge]
    _answers: msgspec.msgpack.Decoder[Answer]

    def __init__(self, bus: Bus, board: LoadBoard, name: str, counters: Counters, table: Table[RateCounter]) -> None:
        self._bus = bus
        self._board = board
        self._name = name
        self._store = CounterStore(self._kind, counters, table, board, name)
        self._answering: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Decide on charges from other replicas and save the counters, until cancelled."""
        subscription = self._bus.subscribe(self._subject(self._name), self._on_charge)
        try:
            async with background(repeat(f"Expiring {self._kind}", self._store.forget_ended, every=_FORGET_SECONDS)):
                await repeat(f"Saving {self._kind}", self._store.save, every=SAVE_SECONDS)
        finally:
            subscription.cancel()

    async def close(self) -> None:
        await asyncio.gather(*self._answering)
        await self._store.close()

    def _keys(self, charge: Charge) -> list[Key]:
        """Return the keys of the counters that a charge affects."""
        raise NotImplementedError

    def _decide(self, charge: Charge) -> Answer:
        """Apply a charge to the in-memory counters, and return the decision."""
        raise NotImplementedError

    def _correct(self, charge: Charge) -> None:
        """Apply a charge whose sender expects no reply."""
        self._decide(charge)

    async def _ask(self, name: str, charge: Charge) -> tuple[str, Answer]:
        """Send a charge to the replica that owns `shard_key`. Return the replica that decided, and its decision.

        If the owner is no longer subscribed, the next replica in the ranking is tried. If a request times out, this
        replica decides.
        """
        replicas = {self._name, *self._board.dispatchers}
        for keeper in sorted(replicas, key=lambda it: hashlib.sha256(f"{it}{name}".encode()).digest(), reverse=True):
            if keeper == self._name:
                break
            try:
                answer = await request(self._bus, self._subject(keeper), frames.encode(charge), timeout=_ANSWER_SECONDS)
                return keeper, self._answers.decode(answer)
            except NoResponder:
                continue
            except TimeoutError:
                break
        if missing := self._store.missing(self._keys(charge)):
            await self._store.load(missing, within=_LOAD_SECONDS)
        return self._name, self._decide(charge)

    def _on_charge(self, message: Message) -> None:
        charge = self._charges.decode(message.data)

        def answer() -> None:
            self._bus.publish(message.reply, frames.encode(self._decide(charge)))

        async def load_and_answer() -> None:
            await self._store.load(missing, within=_LOAD_FOR_ANOTHER_SECONDS)
            answer()

        if not message.reply:
            self._correct(charge)
        elif missing := self._store.missing(self._keys(charge)):
            task = asyncio.create_task(load_and_answer())
            self._answering.add(task)
            task.add_done_callback(self._answering.remove)
        else:
            answer()
