"""Splits long work on the event loop into time slices, so that calls are served in between.

Yielding alone is not enough: a hundred tasks that each yield every 2 ms still make each iteration of the loop take
200 ms. So tasks wait for a turn, and an iteration runs only one turn. Accounts get their turns in rotation.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

OWNER: ContextVar[str] = ContextVar("owner", default="")
"""Whom the current task works for, which is usually an account. It is empty for background work."""

_SLICE_SECONDS = 0.002

_Waiters = dict[str, deque[asyncio.Future[None]]]
_waiters_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()


async def take_turn() -> None:
    """Wait until the current task may use the event loop for a few milliseconds."""
    loop = asyncio.get_running_loop()
    waiters = _waiters_by_loop.setdefault(loop, {})
    if not waiters:
        loop.call_soon(_give_turn, loop, waiters)
    turn = loop.create_future()
    waiters.setdefault(OWNER.get(), deque()).append(turn)
    await turn


def _give_turn(loop: asyncio.AbstractEventLoop, waiters: _Waiters) -> None:
    owner = next(iter(waiters))
    turns = waiters.pop(owner)
    if not (turn := turns.popleft()).done():
        turn.set_result(None)
    if turns:
        waiters[owner] = turns
    if waiters:
        loop.call_soon(_give_turn, loop, waiters)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Iterate over `items`, and wait for a turn whenever the loop over them has used up its time slice.

    Other tasks run in between, so `items` must not be a collection that they change.
    """
    slice_ends = time.monotonic() + _SLICE_SECONDS
    for item in items:
        if time.monotonic() > slice_ends:
            await take_turn()
            slice_ends = time.monotonic() + _SLICE_SECONDS
        yield item
