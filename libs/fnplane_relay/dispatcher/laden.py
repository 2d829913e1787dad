"""A call that brings assets. They travel as its first chunks after the offer, ahead of the rest of its body."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from uuid import UUID

from fnplane_relay.dispatcher.call import Call
from fnplane_relay.frames import Headers, Laden, Open
from fnplane_relay.link import Stream

_SECONDS_PER_CHUNK = 5


@dataclass(frozen=True)
class Attachment:
    id: UUID
    size: int
    read: Callable[[], AsyncIterator[bytes]]


class LadenCall(Call):
    def __init__(self, request: Open, account: str, assets: list[Attachment], *, priority: int) -> None:
        super().__init__(request, account, priority=priority)
        self.offer = Laden(request, [(asset.id, asset.size) for asset in assets])
        self._assets = assets
        self._unloaded = asyncio.Event()

    async def send_assets(self) -> None:
        """Nothing is read while the call is queued. Once they move, it is not timed out however long they take."""
        for asset in self._assets:
            if asset.size:
                await Stream.write(self, b"", False)  # Waits for credit.
                async for chunk in asset.read():
                    self.wait_until = max(self.wait_until, time.monotonic() + _SECONDS_PER_CHUNK)
                    await Stream.write(self, chunk, False)
        self._unloaded.set()

    async def write(self, body: bytes, end: bool, trailers: Headers | None = None) -> None:
        await self._unloaded.wait()
        await super().write(body, end, trailers)
