"""Keeps a telemetry's credential in `ess` for exactly as long as the telemetry exists."""

from contextlib import AbstractAsyncContextManager
from uuid import UUID, uuid4

from fnplane_api.doubts import Doubts
from fnplane_api.telemetries.store import AccountTelemetries, TelemetryInDoubt
from fnplane_core.clients.ess import EssClient
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace, bucket_of
from fnplane_core.telemetries import Destination, destination_path


class Credentials:
    def __init__(self, keyspace: Keyspace, ess: EssClient, clock: Clock) -> None:
        self._accounts = keyspace.table(AccountTelemetries)
        self._doubts = Doubts(keyspace.table(TelemetryInDoubt), self._mend, clock)
        self._ess = ess
        self._clock = clock

    async def write(self, account: str, id: UUID, destination: Destination) -> None:
        await self._ess.write(destination_path(account, id), destination.model_dump(mode="json"))

    def following(self, account: str, id: UUID) -> AbstractAsyncContextManager[None]:
        """Return a context manager that deletes the credential if the telemetry does not exist after its block."""
        doubt = TelemetryInDoubt(
            bucket=bucket_of(id), id=uuid4(), account=account, telemetry_id=id, since=self._clock()
        )
        return self._doubts.holding(doubt)

    async def sweep(self) -> None:
        await self._doubts.sweep()

    async def _mend(self, doubt: TelemetryInDoubt) -> None:
        stored = await self._accounts.get(doubt.account)
        if not (stored and any(it.telemetry_id == doubt.telemetry_id for it in stored.telemetries)):
            await self._ess.delete(destination_path(doubt.account, doubt.telemetry_id))
