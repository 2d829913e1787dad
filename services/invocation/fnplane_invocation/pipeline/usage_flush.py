"""Has every replica save the usage that it has counted, so that a usage report includes the latest calls."""

import asyncio
from contextlib import suppress

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.bus import Bus, Message, NoResponder, request
from fnplane_invocation.pipeline.meter import UsageMeter
from fnplane_relay.protocol import subjects
from fnplane_relay.protocol.load import LoadAggregator

_REPLY_SECONDS = 2
_MAX_WAITING = 1000


class UsageFlusher:
    """Asks the other replicas to save their usage, and saves that of this replica, called `name`, when they ask."""

    def __init__(self, bus: Bus, load_aggregator: LoadAggregator, name: str, meter: UsageMeter) -> None:
        self._bus = bus
        self._load_aggregator = load_aggregator
        self._name = name
        self._meter = meter
        self._reply_to: list[str] = []
        self._asked = asyncio.Event()

    async def flush_others(self) -> None:
        """Wait until the other replicas have saved. One that does not reply in time still saves within seconds."""

        async def flush(replica: str) -> None:
            with suppress(NoResponder, TimeoutError):
                await request(self._bus, subjects.usage_flush(replica), b"", timeout=_REPLY_SECONDS)

        await asyncio.gather(*(flush(name) for name in self._load_aggregator.dispatchers if name != self._name))

    async def run(self) -> None:
        """Serve the other replicas' requests until cancelled."""
        subscription = self._bus.subscribe(subjects.usage_flush(self._name), self._on_request)
        try:
            while await self._asked.wait():
                self._asked.clear()
                reply_to, self._reply_to = self._reply_to, []
                with suppress(Unavailable, Misconfigured):  # The periodic save reports the problem.
                    await self._meter.save()
                for subject in reply_to:
                    self._bus.publish(subject, self._name.encode())
        finally:
            subscription.cancel()

    def _on_request(self, message: Message) -> None:
        if len(self._reply_to) < _MAX_WAITING:
            self._reply_to.append(message.reply)
            self._asked.set()
