"""Tracks the progress of a graceful shutdown, for both a process's HTTP server and the services that it runs."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fnplane_contracts.errors import Unavailable

DRAINING_HEADER = b"fnplane-draining"
"""The header that the gateway adds to the requests that it forwards while it is shutting down.

During a shutdown, new function calls must be refused, but polls for earlier calls' results must be served. Only the
`invocation` service can distinguish the two, so the header tells it to refuse the new calls.
"""


class DrainState:
    """The progress of a graceful shutdown, which is called a drain.

    During a drain, the process waits for the requests that were open when the drain began. Its ports still accept new
    requests until the drain is over.
    """

    def __init__(self, queue_seconds: float = 0) -> None:
        self.queue_seconds = queue_seconds
        """How many seconds queued function calls may keep waiting for an instance once a shutdown has begun."""
        self.begun = asyncio.Event()
        self.began_at = math.inf
        """When the graceful shutdown began, on the monotonic clock. It is infinity until then."""
        self.closing = asyncio.Event()
        """Set when a graceful shutdown has stopped waiting for open requests, and the ports are about to close."""
        self.not_awaited: set[asyncio.Task[object] | None] = set()
        """The asyncio tasks of the requests that a graceful shutdown does not wait for."""

    def begin(self) -> None:
        self.began_at = time.monotonic()
        self.begun.set()

    async def check(self) -> None:
        """A readiness check that raises `Unavailable` once a graceful shutdown has begun."""
        if self.begun.is_set():
            raise Unavailable("fnplane is stopping.")

    @contextmanager
    def not_waiting(self) -> Iterator[None]:
        """Exclude the current request, during the `with` block, from those that a graceful shutdown waits for.

        The server may then close its ports while the request is still open. So the request must watch the `closing`
        event, and finish as soon as that is set.
        """
        task = asyncio.current_task()
        self.not_awaited.add(task)
        try:
            yield
        finally:
            self.not_awaited.discard(task)
