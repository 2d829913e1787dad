"""The stages of a graceful stop, as a process's server tells them to its services."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fnplane_core.errors import Unavailable

DRAINING_HEADER = b"fnplane-draining"
"""A gateway that is draining adds this to what it passes on, since only `invocation` can tell a call from a poll."""


class Drain:
    """While a process drains, its ports still answer, and it waits for the requests that were open when it began."""

    def __init__(self, queue_seconds: float = 0) -> None:
        self.queue_seconds = queue_seconds
        """How long queued calls may go on waiting for a slot."""
        self.begun = asyncio.Event()
        self.began_at = math.inf
        """On the monotonic clock."""
        self.closing = asyncio.Event()
        """Set when the drain is over, and the ports are about to close."""
        self.not_awaited: set[asyncio.Task[object] | None] = set()

    def begin(self) -> None:
        self.began_at = time.monotonic()
        self.begun.set()

    async def check(self) -> None:
        """Raise `Unavailable` once the drain has begun."""
        if self.begun.is_set():
            raise Unavailable("fnplane is stopping.")

    @contextmanager
    def not_waiting(self) -> Iterator[None]:
        """Keep the current request from delaying the drain. It must end by itself once `closing` is set."""
        task = asyncio.current_task()
        self.not_awaited.add(task)
        try:
            yield
        finally:
            self.not_awaited.discard(task)
