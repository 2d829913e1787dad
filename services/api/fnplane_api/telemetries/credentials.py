"""Keeps a telemetry endpoint's credential in `ess`, the secret store, for exactly as long as the endpoint exists."""

from contextlib import AbstractAsyncContextManager
from uuid import UUID, uuid4

from fnplane_api.telemetries.store import AccountTelemetries, TelemetryIntent
from fnplane_api.write_intents import WriteIntentLog
from fnplane_contracts.telemetries import TelemetryDestination, destination_path
from fnplane_core.clients.ess import EssClient
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace, bucket_of


class TelemetryCredentials:
    """Writes telemetry endpoints' credentials to `ess` (the secret store), and deletes those of removed endpoints."""

    def __init__(self, keyspace: Keyspace, ess: EssClient, clock: Clock) -> None:
        self._accounts = keyspace.table(AccountTelemetries)
        self._intents = WriteIntentLog(keyspace.table(TelemetryIntent), self._repair, clock)
        self._ess = ess
        self._clock = clock

    async def write(self, account: str, id: UUID, destination: TelemetryDestination) -> None:
        await self._ess.write(destination_path(account, id), destination.model_dump(mode="json"))

    def syncing(self, account: str, id: UUID) -> AbstractAsyncContextManager[None]:
        """Return a context manager to wrap around the creation, change or deletion of a telemetry endpoint.

        When the `with` block ends, the context manager checks whether the endpoint exists, and deletes the endpoint's
        credential if it does not. After an outage or an unexpected error, a periodic job does this later instead.
        """
        intent = TelemetryIntent(
            bucket=bucket_of(id), id=uuid4(), account=account, telemetry_id=id, since=self._clock()
        )
        return self._intents.recording(intent)

    async def sweep(self) -> None:
        await self._intents.sweep()

    async def _repair(self, intent: TelemetryIntent) -> None:
        stored = await self._accounts.get(intent.account)
        if not (stored and any(telemetry.telemetry_id == intent.telemetry_id for telemetry in stored.telemetries)):
            await self._ess.delete(destination_path(intent.account, intent.telemetry_id))
