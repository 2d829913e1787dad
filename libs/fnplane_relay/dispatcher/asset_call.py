"""A function call with input assets, which are files that the caller uploaded earlier.

The worker receives the first chunk of the request, then the assets, and then the rest of the request's body.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from uuid import UUID

from fnplane_relay.dispatcher.call import Call
from fnplane_relay.protocol.frames import AssetRequestStart, Headers, RequestStart
from fnplane_relay.protocol.link import CallStream

_SECONDS_PER_CHUNK = 5


@dataclass(frozen=True)
class AssetSource:
    """An input asset's id, its size in bytes, and a function that streams its content."""

    id: UUID
    size: int
    read: Callable[[], AsyncIterator[bytes]]


class AssetCall(Call):
    """A call that sends its input assets to the worker before the rest of its request body."""

    def __init__(self, request: RequestStart, account: str, assets: list[AssetSource], *, priority: int) -> None:
        super().__init__(request, account, priority=priority)
        self.offer = AssetRequestStart(request, [(asset.id, asset.size) for asset in assets])
        self._assets = assets
        self._assets_sent = asyncio.Event()

    async def send_assets(self) -> None:
        """Stream the call's assets to the worker.

        Reading starts only once the call has left the queue and the worker can receive data. Each chunk extends the
        call's deadline, so a transfer that keeps making progress does not time out.
        """
        for asset in self._assets:
            if asset.size:
                await CallStream.write(self, b"", False)  # Wait for the worker to give credit.
                async for chunk in asset.read():
                    self.deadline = max(self.deadline, time.monotonic() + _SECONDS_PER_CHUNK)
                    await CallStream.write(self, chunk, False)
        self._assets_sent.set()

    async def write(self, body: bytes | memoryview, end: bool, trailers: Headers | None = None) -> None:
        await self._assets_sent.wait()
        await super().write(body, end, trailers)
