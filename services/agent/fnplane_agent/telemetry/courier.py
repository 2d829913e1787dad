"""Sends OTLP batches to an instance's telemetry endpoints, using their current credentials."""

import time
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

from fnplane_agent.secrets import TELEMETRY_SECONDS, SecretSource
from fnplane_agent.telemetry.delivery import Channel, Undelivered
from fnplane_core.clients.agent_link import Assignment, RuntimeEvent
from fnplane_core.clock import utc_now
from fnplane_core.errors import DomainError
from fnplane_core.outbound import Outbound
from fnplane_core.telemetries import Destination, Signal

_AFTER_FAILURE_SECONDS = 5


class Courier:
    """Sends one instance's OTLP batches, and records an event the first time that each endpoint fails."""

    def __init__(
        self,
        assignment: Callable[[], Assignment],
        secrets: SecretSource,
        outbound: Outbound,
        note: Callable[[RuntimeEvent], None],
    ) -> None:
        telemetries = assignment().launch.telemetries
        self._ids = telemetries.ids if telemetries else {}
        self._channels = {signal: Channel(signal, outbound) for signal in self._ids}
        self._assignment = assignment
        self._secrets = secrets
        self._note = note
        self._destinations: dict[UUID, Destination] = {}
        self._revision = -1
        self._good_until = 0.0
        self._complained_of: set[UUID] = set()

    async def aclose(self) -> None:
        for channel in self._channels.values():
            await channel.aclose()

    async def refresh(self) -> None:
        """Fetch the endpoints and their credentials if they may be stale. Keep the old ones if the fetch fails."""
        assignment = self._assignment()
        revision = assignment.launch.secrets_revision
        if not self._destinations or revision != self._revision or time.monotonic() > self._good_until:
            self._revision, self._good_until = revision, time.monotonic() + TELEMETRY_SECONDS
            with suppress(DomainError):
                self._destinations = await self._secrets.destinations(assignment)

    async def deliver(self, signal: Signal, body: bytes) -> bool:
        """Send one batch. Return False if it should be retried, and True if it was accepted or rejected for good."""
        await self.refresh()
        id = self._ids[signal]
        if (destination := self._destinations.get(id)) is None:
            return False
        try:
            await self._channels[signal].send(destination, body)
        except Undelivered as error:
            self._good_until = min(self._good_until, time.monotonic() + _AFTER_FAILURE_SECONDS)
            if id not in self._complained_of:
                self._complained_of.add(id)
                message = f"Telemetry {destination.name} does not take {signal.lower()}: {error}."[:2000]
                self._note(RuntimeEvent(key=str(id), time=utc_now(), reason="TelemetryFailed", message=message))
            return error.is_final
        return True
