"""Shadow traffic: copies of calls that are sent to other models. Nothing waits for them or reads their responses."""

import asyncio
import hashlib
import logging
import random
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from starlette.types import Message

from fnplane_invocation.frontends.vanity.model import JsonEntry

log = logging.getLogger(__name__)

SHADOW_HEADER = (b"nvcf-shadow", b"true")
_MAX_CONCURRENT = 256
_MAX_BYTES = 64 * 1024 * 1024
_TIMEOUT_SECONDS = 600


def is_sampled(entry: JsonEntry, authorization: bytes) -> bool:
    """Return whether to send copies of this request to shadow models, whose responses are discarded.

    The vanity host's configuration sets the percentage of requests to copy. It also says whether to choose each request
    at random, or to choose by API key, so that all or none of one key's requests are copied.
    """
    if entry.shadow_sampling_method == "perBearerKey":
        return int.from_bytes(hashlib.sha256(authorization.split()[-1]).digest()) % 100 < entry.shadow_percentage
    return random.randrange(100) < entry.shadow_percentage


async def receive_nothing() -> Message:
    """Wait forever. This is the ASGI `receive` for a shadow call (a copy of a request), which has no client."""
    return await asyncio.Future[Message]()


async def discard_message(message: Message) -> None:
    pass


class ShadowRunner:
    """Runs shadow calls in the background, with limits on their number, their total size and their duration."""

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Task[None], int] = {}

    def has_capacity(self, size: int) -> bool:
        """Return whether another shadow call with a body of `size` bytes fits within the limits.

        Copies that do not fit are dropped, so that a slow shadow model never affects the original calls.
        """
        return len(self._sizes) < _MAX_CONCURRENT and sum(self._sizes.values()) + size <= _MAX_BYTES

    def start(self, call: Coroutine[Any, Any, None], size: int) -> asyncio.Task[None]:
        task = asyncio.create_task(call)
        deadline = asyncio.get_running_loop().call_later(_TIMEOUT_SECONDS, task.cancel)
        self._sizes[task] = size

        def on_done(task: asyncio.Task[None]) -> None:
            deadline.cancel()
            del self._sizes[task]
            with suppress(asyncio.CancelledError):
                if error := task.exception():
                    log.error("A shadow call failed", exc_info=error)

        task.add_done_callback(on_done)
        return task

    async def close(self) -> None:
        for task in self._sizes:
            task.cancel()
        await asyncio.gather(*self._sizes, return_exceptions=True)
