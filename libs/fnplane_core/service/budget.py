"""Limits the memory that buffered request and response bodies take in one process, and shares it between accounts."""

import asyncio
from collections.abc import AsyncIterable, Callable
from functools import cache
from typing import Self

from fnplane_contracts.errors import Overloaded, TooLarge

_SMALL_BYTES = 64 * 1024
_JOIN_ON_LOOP_BYTES = 2 * 1024 * 1024


class BodyBudget:
    """Counts the bytes of the bodies that are in memory, by owner. An owner is usually an account.

    An owner may hold as many bytes as it leaves free. So one owner gets at most half of the budget, and there is always
    room for the next. Small bodies get a little more, so that they pass while their owner's large ones are stuck. If an
    owner finds no room, unfinished uploads of owners that hold more are refused to make room for it.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self._held: dict[str, int] = {}
        self._uploads: dict[Reservation, Callable[[], None]] = {}
        """The reservations whose bodies are still arriving, oldest first, each with a function that interrupts it."""

    def _add(self, reservation: "Reservation", size: int) -> None:
        owner, own = reservation.owner, reservation.size + size
        held = self._held.get(owner, 0) + size
        while held > (self.total - self.used - size) * (2 if own <= _SMALL_BYTES else 1):
            if held == own and self.used - reservation.size <= self.total // 2:
                break  # An owner's only body passes even if its size limit is set above half of the budget.
            victim = max(self._uploads, key=lambda upload: self._held.get(upload.owner, 0), default=None)
            if victim is None or self._held.get(victim.owner, 0) <= held:
                raise _no_room()
            self._uploads.pop(victim)()
            victim.release()
        self._held[owner] = held
        self.used += size

    def _remove(self, owner: str, size: int) -> None:
        self.used -= size
        if held := self._held.pop(owner) - size:
            self._held[owner] = held


@cache
def process_budget(total: int) -> BodyBudget:
    """Return the budget that all the services in this process share."""
    return BodyBudget(total)


class Reservation:
    """The part of a `BodyBudget` that one request holds, until `release` is called or its `with` block ends."""

    __slots__ = ("_budget", "owner", "size")

    def __init__(self, budget: BodyBudget, owner: str) -> None:
        self._budget = budget
        self.owner = owner
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def add(self, size: int) -> None:
        """Reserve `size` more bytes, or raise `Overloaded`."""
        if size > 0:
            self._budget._add(self, size)
            self.size += size

    def release(self) -> None:
        if self.size:
            self._budget._remove(self.owner, self.size)
            self.size = 0

    async def read(self, chunks: AsyncIterable[bytes], declared: int, limit: int, setting: str) -> bytes:
        """Read a whole body, and keep its bytes reserved.

        `declared` is the body's `Content-Length`, or 0 if it has none. That much is reserved before anything is read.
        Raise `Overloaded` if there is no room, and `TooLarge` if the body exceeds `limit`, which `setting` controls.
        """
        if declared > limit:
            raise too_large_error(limit, setting)
        self.add(declared)
        parts, size = Parts(), 0
        try:
            async with asyncio.timeout(None) as interruption:
                self._budget._uploads[self] = lambda: interruption.reschedule(0)
                async for chunk in chunks:
                    if (size := size + len(chunk)) > limit:
                        raise too_large_error(limit, setting)
                    self.add(min(len(chunk), size - declared))
                    parts.append(chunk)
                self._budget._uploads.pop(self, None)
            return await parts.join()
        except TimeoutError:
            raise _no_room() from None
        finally:
            self._budget._uploads.pop(self, None)
            del parts  # An error's traceback keeps this frame alive.


class Parts:
    """Collects the parts of a body. Tiny parts are merged, as each would take far more memory than its bytes."""

    __slots__ = ("_parts", "_tail", "size")

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._tail = bytearray()
        self.size = 0

    def append(self, part: bytes | bytearray) -> None:
        self.size += len(part)
        self._tail += part
        if len(self._tail) >= _SMALL_BYTES:
            self._parts.append(bytes(self._tail))
            self._tail.clear()

    async def join(self) -> bytes:
        """Remove the parts, and return them as one body."""
        parts, size = [*self._parts, bytes(self._tail)], self.size
        self._parts, self._tail, self.size = [], bytearray(), 0
        # Python releases the interpreter's lock while it joins large `bytes` objects.
        return b"".join(parts) if size <= _JOIN_ON_LOOP_BYTES else await asyncio.to_thread(b"".join, parts)


def _no_room() -> Overloaded:
    return Overloaded("Too many large bodies are in progress at once (FNPLANE_MAX_BODY_MEMORY_BYTES). Try again.")


def too_large_error(limit: int, setting: str) -> TooLarge:
    return TooLarge(f"The body is larger than {limit} bytes ({setting}).")
