"""The stages of a graceful shutdown, which a process's server shares with its services."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fnplane_contracts.errors import Unavailable

DRAINING_HEADER = b"fnplane-draining"
"""The header that a draining gateway adds to the requests that it forwards.

The gateway cannot refuse new calls itself, because only `invocation` can tell a new call from a poll.
"""


class DrainState:
    """The progress of a graceful shutdown.

    While a process drains, its ports still accept requests, and it waits for those that were open when the drain began.
    """

    def __init__(self, queue_seconds: float = 0) -> None:
        self.queue_seconds = queue_seconds
        """How long queued calls may keep waiting for a slot once the drain has begun."""
        self.begun = asyncio.Event()
        self.began_at = math.inf
        """When the drain began, on the monotonic clock."""
        self.closing = asyncio.Event()
        """Set when the drain is over, and the ports are about to close."""
        self.not_awaited: set[asyncio.Task[object] | None] = set()
        """The tasks of the requests that the drain does not wait for."""

    def begin(self) -> None:
        self.began_at = time.monotonic()
        self.begun.set()

    async def check(self) -> None:
        """Raise `Unavailable` once the drain has begun."""
        if self.begun.is_set():
            raise Unavailable("fnplane is stopping.")

    @contextmanager
    def not_waiting(self) -> Iterator[None]:
        """Keep the current request from delaying the drain. The request must end itself once `closing` is set."""
        task = asyncio.current_task()
        self.not_awaited.add(task)
        try:
            yield
        finally:
            self.not_awaited.discard(task)
