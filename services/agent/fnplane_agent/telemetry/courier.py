"""Carrying batches to where an instance's owner wants them, with the credential as it is now."""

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
        """While the plane does not answer, the last credentials serve."""
        assignment = self._assignment()
        revision = assignment.launch.secrets_revision
        if not self._destinations or revision != self._revision or time.monotonic() > self._good_until:
            self._revision, self._good_until = revision, time.monotonic() + TELEMETRY_SECONDS
            with suppress(DomainError):
                self._destinations = await self._secrets.destinations(assignment)

    async def deliver(self, signal: Signal, body: bytes) -> bool:
        """False if it is worth trying again."""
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
