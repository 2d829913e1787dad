"""Sends OTLP batches to an instance's telemetry endpoints, using their current credentials."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

from fnplane_agent.instances.secrets import TELEMETRY_REFRESH_SECONDS, SecretSource
from fnplane_agent.telemetry.channel import ExportError, OtlpChannel
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.errors import DomainError
from fnplane_contracts.telemetries import Signal, TelemetryDestination
from fnplane_core.clock import utc_now
from fnplane_core.net.egress import EgressGuard

_REFRESH_AFTER_FAILURE_SECONDS = 5


class OtlpSender:
    """Sends one instance's telemetry to its OTLP endpoints, in batches.

    The first time that an endpoint fails, the failure is added to the instance's events, where the user can see it.
    """

    def __init__(
        self,
        assignment: Callable[[], Assignment],
        secrets: SecretSource,
        egress_guard: EgressGuard,
        record_event: Callable[[RuntimeEvent], None],
    ) -> None:
        telemetries = assignment().launch.telemetries
        self._ids = telemetries.ids if telemetries else {}
        self._channels = {signal: OtlpChannel(signal, egress_guard) for signal in self._ids}
        self._assignment = assignment
        self._secrets = secrets
        self._record_event = record_event
        self._destinations: dict[UUID, TelemetryDestination] = {}
        self._revision = -1
        self._refresh_at = 0.0
        self._refreshing = asyncio.Lock()
        self._reported_failures: set[UUID] = set()

    async def aclose(self) -> None:
        for channel in self._channels.values():
            await channel.aclose()

    async def refresh_destinations(self) -> None:
        """Fetch the instance's telemetry endpoints and their credentials, if the cached ones may be stale.

        If the fetch fails, the cached ones are kept.
        """
        async with self._refreshing:  # Other signals wait, so that they are not sent with the old credentials.
            assignment = self._assignment()
            revision = assignment.launch.secrets_revision
            if not self._destinations or revision != self._revision or time.monotonic() > self._refresh_at:
                self._revision, self._refresh_at = revision, time.monotonic() + TELEMETRY_REFRESH_SECONDS
                with suppress(DomainError):
                    self._destinations = await self._secrets.destinations(assignment)

    async def send(self, signal: Signal, body: bytes) -> bool:
        """Send one batch of telemetry to its endpoint, and return whether the caller is done with the batch.

        Return True if the endpoint accepted the batch, or rejected it so that a retry would not help. Return False if
        the caller should retry.
        """
        await self.refresh_destinations()
        telemetry_id = self._ids[signal]
        if (destination := self._destinations.get(telemetry_id)) is None:
            return False
        try:
            await self._channels[signal].send(destination, body)
        except ExportError as error:
            self._refresh_at = min(self._refresh_at, time.monotonic() + _REFRESH_AFTER_FAILURE_SECONDS)
            if telemetry_id not in self._reported_failures:
                self._reported_failures.add(telemetry_id)
                message = f"Telemetry {destination.name} does not take {signal.lower()}: {error}."[:2000]
                self._record_event(
                    RuntimeEvent(key=str(telemetry_id), time=utc_now(), reason="TelemetryFailed", message=message)
                )
            return error.is_permanent
        return True
